"""Whether this environment can import TensorRT-LLM."""

import os
from dataclasses import replace
from importlib import metadata

from benchrunner.engines.checkpoint import library_facts
from benchrunner.engines.protocol import EngineSettings, Facts


def tensorrt_facts(settings: EngineSettings) -> Facts:
    """Its import splits MPI's world in a way that only Open MPI knows, and mpi4py 4 prefers the mpich package."""
    facts = library_facts("tensorrt-llm", settings)
    try:
        versions = {name: metadata.version(name) for name in ("tensorrt-llm", "mpich", "mpi4py")}
    except metadata.PackageNotFoundError:
        return facts
    if versions["mpi4py"].startswith("3.") or "MPI4PY_LIBMPI" in os.environ:
        return facts
    return replace(facts, missing="TensorRT-LLM needs Open MPI, which the mpich package hides. `pip uninstall mpich`.")
