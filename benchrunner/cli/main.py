"""The entry point. Only rank 0 reads the command line, so every message is printed once."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from benchrunner.errors import explain
from benchrunner.runs.crew import Crew
from benchrunner.runs.job import report, run_job


def main(argv: Sequence[str]) -> int:
    def command(crew: Crew) -> int:
        from benchrunner.cli.app import dispatch
        from benchrunner.cli.context import Job

        return dispatch(Job(crew, tuple(argv)))

    try:
        return run_job(command)
    except Exception as error:  # Python would exit 1, which means a failed gate
        return report(explain(error))


def console() -> NoReturn:
    sys.exit(main(sys.argv[1:]))
