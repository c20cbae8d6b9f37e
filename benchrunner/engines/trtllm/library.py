"""Which of TensorRT-LLM's two interfaces runs a model, and whether this environment can import the library."""

import os
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from benchrunner.engines.checkpoint import library_facts
from benchrunner.engines.protocol import Engine, EngineSettings, Facts
from benchrunner.engines.trtllm import built


def create(settings: EngineSettings) -> Engine:
    # Both adapters import this module.
    from benchrunner.engines.trtllm.llm_api import LlmApiEngine
    from benchrunner.engines.trtllm.runner import RunnerEngine

    description = built.describe(Path(settings.model))
    return RunnerEngine(settings, description) if description else LlmApiEngine(settings)


def tensorrt_facts(settings: EngineSettings) -> Facts:
    """TensorRT-LLM splits MPI's world in a way that only Open MPI knows, and mpi4py 4 prefers the mpich package."""
    facts = library_facts("tensorrt-llm", settings)
    try:
        versions = {name: metadata.version(name) for name in ("tensorrt-llm", "mpich", "mpi4py")}
    except metadata.PackageNotFoundError:
        return facts
    if versions["mpi4py"].startswith("3.") or "MPI4PY_LIBMPI" in os.environ:
        return facts
    return replace(facts, missing="TensorRT-LLM needs Open MPI, which the mpich package hides. `pip uninstall mpich`.")
