"""Our ranges against the engines' own, as their published metadata states them."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

# For each package that both name: a version that the engine's requirement admits, or the one that it pins.
ENGINES = {
    "tensorrt-llm 1.1.0": {"torch": "2.9.0a0", "transformers": "4.56.0", "numpy": "1.26.4", "pydantic": "2.9.1"},
    "tensorrt-llm 1.2.1": {"torch": "2.9.1", "transformers": "4.57.3", "numpy": "1.26.4", "huggingface-hub": "0.36.0"},
    "tensorrt-llm 1.4.0rc1": {"torch": "2.14.0", "transformers": "5.5.4", "numpy": "2.0.0", "safetensors": "0.8.0"},
    "NVIDIA's TensorRT-LLM images": {"mpi4py": "3.1.5", "torch": "2.10.0a0", "jsonlines": "4.0.0"},
    "vllm 0.35.0": {"torch": "2.14.0", "transformers": "5.16.1", "huggingface-hub": "2.0.0", "pydantic": "2.12.0"},
    "lmdeploy 0.18.0": {"torch": "2.12.1", "transformers": "4.56.0"},
}


@pytest.mark.parametrize("engine", ENGINES)
def test_installing_beside_an_engine_changes_none_of_its_packages(engine):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ours = {requirement.name: requirement.specifier for requirement in map(Requirement, listed)}
    assert {name: pin for name, pin in ENGINES[engine].items() if not ours[name].contains(pin, prereleases=True)} == {}
