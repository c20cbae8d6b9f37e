"""The entry point. Only rank 0 reads the command line, so every message is printed once."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from benchrunner.cli import process
from benchrunner.files import secrets
from benchrunner.runtime.ranks import Ranks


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
    sys.exit(main(sys.argv[1:]))
