"""What each rank runs when the API starts mpirun. Rank 0 reads the work, and writes its outcome to the file named."""

import pickle
import sys
from pathlib import Path

from benchrunner.cli import process
from benchrunner.errors import BenchrunnerError
from benchrunner.runtime.ranks import Ranks


def command(ranks: Ranks) -> int:
    work, words = pickle.load(sys.stdin.buffer)
    try:
        outcome = work(process.session(ranks, words))
    except BenchrunnerError as error:
        outcome = error
    Path(sys.argv[1]).write_bytes(pickle.dumps(outcome))
    return 0


if __name__ == "__main__":
    sys.exit(process.run(command))
