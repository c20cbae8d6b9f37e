"""Kills a random rank at a random moment, over and over, resuming each time with a random replica count.

Afterwards the records must equal those of an unbroken run, and no process may be left. Run it after ./scripts/test:

    .venv/bin/python -m scripts.chaos --kills 50 --seed 0
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import BIN, SCRIPTED, Launched, mpirun, rows, until

TP = 2
SAMPLES_PER_KILL = 6  # more than an attempt can finish, so that every kill finds work under way


def start(folder: Path, out: str, replicas: int, samples: int, seconds: float) -> Launched:
    flags = ["--engine", SCRIPTED, "--tp", TP, "--lengths", 256, "--samples", samples, "--out", out]
    command = [*mpirun(TP * replicas), BIN / "benchrunner", "passkey", *flags]
    return Launched(command, folder, {"SCRIPTED_SECONDS": str(seconds)})


def ranks_of(job: Launched) -> dict[int, psutil.Process]:
    found = {}
    for process in job.survivors():
        with suppress(psutil.Error, KeyError):
            found[int(process.environ()["PMI_RANK"])] = process
    return found


def kill_once(folder: Path, samples: int, rng: random.Random) -> str:
    replicas = rng.randint(1, 3)
    victim, early = rng.randrange(TP * replicas), rng.random() < 0.25
    job = start(folder, "chaos", replicas, samples, 0.04)
    target = until(lambda: ranks_of(job).get(victim), 60, "the ranks to start")
    if not early:
        until(lambda: "engine is ready" in job.logs[0].read_text(), 120, "the engine")
    time.sleep(rng.uniform(0, 4 if early else 0.6))
    target.send_signal(signal.SIGKILL)
    code = job.wait(30).code  # raises if the job, or any of its processes, is left
    if code in (0, 1):
        sys.exit(f"a killed job exited {code}")
    return f"rank {victim} of {TP * replicas} killed while {'starting' if early else 'generating'}, exit {code}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, samples = random.Random(args.seed), SAMPLES_PER_KILL * args.kills
    with tempfile.TemporaryDirectory() as name:
        folder, before = Path(name), {}
        for number in range(1, args.kills + 1):
            what = kill_once(folder, samples, rng)
            stored = rows(folder / "chaos")
            now = {row["id"]: row for row in stored}
            if len(now) < len(stored) or any(now.get(key) != row for key, row in before.items()):
                sys.exit(f"kill {number} doubled, lost or changed an example")
            before = now
            print(f"{number:3}: {what}; {len(now)} records", flush=True)
        codes = [start(folder, out, 2, samples, 0).wait(600).code for out in ("chaos", "unbroken")]
        if any(codes) or rows(folder / "chaos") != rows(folder / "unbroken"):
            sys.exit(f"the resumed run differs from an unbroken one (exit codes {codes})")
        print(f"{args.kills} kills: all {10 * samples} records equal those of an unbroken run, and no process was left")


if __name__ == "__main__":
    main()
