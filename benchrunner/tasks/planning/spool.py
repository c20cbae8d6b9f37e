"""Prompts spooled on disk between the pass that checks a data file and their turn to run."""

import os
import pickle
import tempfile
import weakref
from array import array
from dataclasses import dataclass, replace

import numpy as np

from benchrunner.types import Prompt

BLOCK_TOKENS = 1 << 14


@dataclass(frozen=True)
class Ticket:
    offset: int
    tokens: int
    extra_bytes: int


class Spool:
    """A nameless file in TMPDIR, which vanishes with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the spool)
        weakref.finalize(self, self._file.close)

    def put(self, prompt: Prompt) -> Ticket:
        extra = pickle.dumps(replace(prompt, ids=array("I")))
        ticket = Ticket(self._file.tell(), len(prompt.ids), len(extra))
        self._file.write(prompt.ids.tobytes() + extra)
        self._file.flush()
        return ticket

    def get(self, ticket: Ticket) -> Prompt:
        extra = os.pread(self._file.fileno(), ticket.extra_bytes, ticket.offset + 4 * ticket.tokens)
        return replace(pickle.loads(extra), ids=array("I", self._read(ticket, 0, ticket.tokens)))

    def shared(self, first: Ticket, second: Ticket) -> int:
        """How many tokens two prompts start with in common."""
        size = min(first.tokens, second.tokens)
        for start in range(0, size, BLOCK_TOKENS):
            left, right = (self._read(ticket, start, min(BLOCK_TOKENS, size - start)) for ticket in (first, second))
            if left != right:
                return start + int(np.argmax(np.frombuffer(left, np.uint32) != np.frombuffer(right, np.uint32)))
        return size

    def compare(self, first: Ticket, second: Ticket) -> int:
        """Compares two prompts in dictionary order, in which each shares the most with its neighbours."""
        at = self.shared(first, second)
        left, right = (self._read(ticket, at, min(1, ticket.tokens - at)) for ticket in (first, second))
        if left == right:
            return 0
        return -1 if left < right else 1

    def _read(self, ticket: Ticket, start: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), 4 * count, ticket.offset + 4 * start)
