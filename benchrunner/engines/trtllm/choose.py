from pathlib import Path

from benchrunner.engines.protocol import Engine, EngineSettings
from benchrunner.engines.trtllm import built
from benchrunner.engines.trtllm.llm_api import LlmApiEngine
from benchrunner.engines.trtllm.runner import RunnerEngine


def choose(settings: EngineSettings) -> Engine:
    description = built.describe(Path(settings.model))
    return RunnerEngine(settings, description) if description else LlmApiEngine(settings)
