"""An engine for testing the harness: it answers right exactly when the needle is in the tokens that it sees.

Use it as `--engine tests.scripted:Scripted`. Its --engine-args change what it says. Faults come from SCRIPTED_FAULT
("kind rank call") and latency from SCRIPTED_SECONDS ("seconds [rank:seconds]"), so that they are no part of a run's
identity and a run can resume without them.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar

import numpy as np
from tokenizers import Tokenizer

from benchrunner.engines.protocol import Facts, Launch, Loaded
from benchrunner.models import hub
from benchrunner.types import Completion
from tests import solvers


class Scripted:
    longest: ClassVar[list[int]] = []  # what each load in this process was sized for

    released = threading.Event()  # ends a hang

    def __init__(self, settings):
        self.settings, self.args = settings, settings.args
        self.launch = Launch(self.args.get("launch", Launch.ALL_RANKS))
        self.calls = 0

    def facts(self):
        return Facts(os.environ.get("SCRIPTED_VERSION", "1"), self.args.get("window", 8192), dtype=self.settings.dtype)

    def weights_identity(self):
        return None if self.args.get("anonymous") else "scripted"

    def load(self, group):
        self.group = group
        self.rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK") or 0)
        self.tokenizer = Tokenizer.from_file(str(hub.locate(self.settings.model) / "tokenizer.json"))
        self.note("load")
        self.longest.append(self.settings.longest)
        self.fail()
        return Loaded(max_length=self.args.get("real_window"))

    def generate(self, requests):
        self.calls += 1
        self.note(f"generate {len(requests[0].ids)}")
        self.fail()
        seconds, *others = os.environ.get("SCRIPTED_SECONDS", "0").split()
        time.sleep(float(dict(other.split(":") for other in others).get(str(self.rank), seconds)))
        self.group.all_reduce(np.zeros(1, np.float32))
        return [self.answer(request) for request in requests]

    def answer(self, request):
        ids = request.ids[-self.args.get("sees", len(request.ids)) :]
        if self.args.get("echo"):
            return Completion(tuple(request.ids))
        if self.args.get("error") or self.fault() == "error":
            return Completion(error="the backend said no")
        if len(request.ids) > self.args.get("junk_above", sys.maxsize):
            return Completion((self.tokenizer.token_to_id("h"),) * request.max_new_tokens, "length")
        text = self.args["reply"] if "reply" in self.args else solvers.reply(self.tokenizer.decode(ids)) or "0."
        if self.args.get("drift"):
            text += f" {self.rank}"
        output = self.tokenizer.encode(text, add_special_tokens=False).ids
        return Completion(
            ids=tuple(output[: request.max_new_tokens]),
            finish="length" if len(output) > request.max_new_tokens else "stop",
            logprobs=(self.args["logprob"],) * len(output[: request.max_new_tokens])
            if "logprob" in self.args
            else None,
            prompt_tokens=len(ids) if self.args.get("counts") else None,
        )

    def close(self):
        self.note("close")
        if self.args.get("close_fails"):
            raise OSError("planted fault")

    def note(self, event):
        if path := os.environ.get("SCRIPTED_LOG"):
            with Path(path).open("a") as file:
                file.write(f"{self.rank} {os.getpid()} {event}\n")

    def fault(self):
        kind, rank, call = os.environ.get("SCRIPTED_FAULT", "none 0 0").split()
        return kind if rank in (str(self.rank), "all") and int(call) == self.calls else None

    def fail(self):
        match self.fault():
            case "raise":
                raise ValueError("planted fault")
            case "exit":
                sys.exit(1)
            case "memory":
                raise MemoryError
            case "kill" | "freeze" if "pytest" in sys.modules:
                raise AssertionError("this fault would end the test's own process: launch the command")
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "hang":
                released = self.released
                while not released.is_set():
                    time.sleep(0.05)
            case "print":
                print("engine noise")
                os.write(1, b"noise from C\n")


class Broken(Scripted):
    def facts(self):
        raise OSError("planted fault")
