"""The entry point. Only rank 0 reads the command line, so every message is printed once."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from benchrunner.cli import destination
from benchrunner.errors import explain
from benchrunner.files import secrets
from benchrunner.runs.crew import Crew
from benchrunner.runs.folder import retire_verdict
from benchrunner.runs.job import report, run_job


def main(argv: Sequence[str]) -> int:
    def command(crew: Crew) -> int:
        from benchrunner.cli.app import dispatch
        from benchrunner.cli.context import Job

        words = secrets.filled_from_environment(argv)
        secrets.hidden_in_command(words)  # from here on, no message shows them
        return dispatch(Job(crew, tuple(words)))

    def retire_verdicts(ranks: int) -> None:
        for folder in destination.folders(argv, ranks):
            retire_verdict(folder)

    try:
        return run_job(command, retire_verdicts)
    except Exception as error:  # Python would exit 1, which means a failed gate
        return report(explain(error))


def console() -> NoReturn:
    sys.exit(main(sys.argv[1:]))
