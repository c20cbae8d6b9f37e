"""Running benchrunner the way users do, and reading what it leaves."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
STANDINS = ROOT / "tests/standins"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
SCRIPTED = "tests.scripted:Scripted"
AT_LENGTH = "BENCHRUNNER_SLOW" in os.environ  # whether to run what takes too long for CI
slow = partial(pytest.param, marks=pytest.mark.system)  # a case that the quick tests leave out


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, *phrases):
        assert self.code == 2, self
        assert "Traceback" not in self.err
        assert self.err.count("benchrunner: ") == 1, self.err
        for phrase in phrases:
            assert phrase in self.err, self.err
        return True


def mpirun(ranks):
    return [BIN / "mpirun", "-n", ranks]


class Launched:
    """A command in the background. Every process that it starts carries a mark, so that strays can be found."""

    def __init__(self, command, cwd, env=None):
        self.mark = uuid.uuid4().hex
        self.logs = [Path(cwd) / f"{self.mark}.{name}" for name in ("out", "err")]
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "TEST_MARK": self.mark} | (env or {})
        with self.logs[0].open("w") as out, self.logs[1].open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill(self):
        marked = self.survivors()
        # A process that renames itself, as vLLM's do, overwrites its mark.
        with suppress(psutil.Error):
            marked += psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def wait(self, timeout=240):
        try:
            self.process.wait(timeout)
            until(lambda: not self.survivors(), 10, "the job's processes to end")
        finally:
            self.kill()
        return Result(self.process.returncode, *(log.read_text() for log in self.logs))


def need(*programs, root=False):
    missing = [name for name in programs if not shutil.which(name)] + (["root"] if root and os.geteuid() else [])
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def until(condition, timeout, what):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.05)
    return value


def rows(path):
    path = Path(path)
    if path.suffix != ".jsonl":
        path /= "preds_passkey.jsonl"
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def write_rows(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def manifest(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())
