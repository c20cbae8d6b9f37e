"""The entry point. Only rank 0 reads the command line, so every message is printed once."""

import gc
import sys
from collections.abc import Sequence
from typing import NoReturn

from benchrunner.cli import process
from benchrunner.files import secrets
from benchrunner.runtime.ranks import Ranks

FULL_COLLECTION_EVERY = 1000  # collections of the middle generation. Python's default is 10


def main(argv: Sequence[str]) -> int:
    def retire_verdicts(ranks: int) -> None:
        from benchrunner.cli import destination

        destination.retire_verdicts(argv, ranks)

    def command(ranks: Ranks) -> int:
        from benchrunner.cli import app

        words = secrets.filled_from_environment(argv)
        session = process.session(ranks, words)  # it learns the command's secrets, so that no message shows them
        return app.execute(app.parse(words), session)

    return process.run(command, retire_verdicts)


def console() -> NoReturn:
    """Each full garbage collection walks through all of torch and transformers, so most of them are left out."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, FULL_COLLECTION_EVERY)
    code = main(sys.argv[1:])
    gc.freeze()  # or Python would make several more as it exits
    sys.exit(code)
