import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from benchrunner.cli.main import main
from benchrunner.files import hub
from benchrunner.prompts.tokenizer import Tokenizer
from benchrunner.reports import console
from tests import tiny
from tests.support import BIN, GPT2, SCRIPTED, SMOL, Launched, Result

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared():
    if "BENCHRUNNER_SHARED" not in os.environ:
        pytest.skip("BENCHRUNNER_SHARED does not name the folder of real benchmark files")
    return Path(os.environ["BENCHRUNNER_SHARED"])


@pytest.fixture(scope="session")
def smol():
    return hub.locate(SMOL, weights=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tokenizers(tiny_model):
    return {
        name: Tokenizer.load(str(source)) for name, source in (("smol", SMOL), ("gpt2", GPT2), ("tiny", tiny_model))
    }


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, as a world of one."""

    def run(*args):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", sys.stdout)
            patch.setattr(console, "_results", None)
            code = main([str(arg) for arg in args])
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def script_flags(tiny_model):
    return ["--engine", SCRIPTED, "--model", tiny_model]


@pytest.fixture
def scripted(cli, script_flags):
    """Runs passkey on the scripted engine, into ./run. Keywords are its --engine-args."""

    def run(*args, task="passkey", **engine_args):
        lengths = [] if {"--lengths", "--data"} & set(args) else ["--lengths", "256,512"]
        extra = [f"--engine-arg={name}={value}" for name, value in engine_args.items()]
        return cli(task, *script_flags, "--out", "run", *lengths, *args, *extra)

    return run


@pytest.fixture
def launch(tmp_path):
    """Starts benchrunner under a launcher, in the background."""
    started = []

    def start(launcher, *args, env=None):
        started.append(Launched([*launcher, BIN / "benchrunner", *args], tmp_path, env))
        return started[-1]

    yield start
    for job in started:
        job.kill()
