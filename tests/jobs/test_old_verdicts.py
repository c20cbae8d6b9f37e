"""A summary that says pass must not outlive a later command that would have written its folder."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchrunner.store import lock
from tests.support import BIN, SCRIPTED, Launched, rows, summary, until

OLD = Path("run/summary.json")


@pytest.mark.parametrize(
    "flags",
    [["--threshold", 0.99], ["--treshold", 99], ["--margin", "x"], ["--fresh", "--resume"], ["--baseline", "run"]],
)
def test_a_refused_command_sets_it_aside_and_keeps_the_records(scripted, cli, script_flags, flags):
    scripted()
    assert scripted(*flags).code == 2
    assert not OLD.exists() and not Path("run/report.html").exists() and len(rows("run")) == 40
    assert Path("run/previous-summary.json").exists()
    unnamed = ("passkey", *script_flags, "--lengths", 256)
    assert cli(*unnamed).code == 0 and cli(*unnamed, *flags).code == 2
    assert not list(Path("results").glob("*/summary.json"))


def test_the_default_folder_is_found_whatever_the_order_of_the_words(cli, script_flags):
    flags = (*script_flags, "--lengths", 256, "--stop", 2)
    for refused in (["--threshold", 200], ["-x", "--json"], ["--concurrency", 0]):
        assert cli("passkey", *flags).code == cli("passkey", *flags, "--json", "number_string").code == 0
        assert cli("run", *refused, "passkey", *flags, "--json", "number_string").code == 2
        assert ["+" in str(path) for path in Path("results").glob("*/summary.json")] == [False]


def test_so_does_a_refused_launcher_a_full_disk_and_a_job_that_was_never_queued(scripted, cli, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    scripted()
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_STEP_NUM_TASKS", "2")
        assert scripted().code == 2 and not OLD.exists()
    scripted()
    with monkeypatch.context() as patch:
        patch.setattr(lock.Lock, "_write", no_room)
        patch.setattr(Path, "replace", no_room)
        assert scripted().code == 3 and not OLD.exists()
    scripted()
    assert cli("slurm", "--wait", "--time", "soon", "--", "passkey", "--out=run").code == 2 and not OLD.exists()


def test_so_does_a_signal_during_start_up(scripted, tmp_path):
    scripted()
    job = Launched([BIN / "benchrunner", "passkey", "--out", "run"], tmp_path)
    until(lambda: not OLD.exists(), 30, "the summary to be set aside")
    job.process.send_signal(signal.SIGTERM)
    assert job.wait(60).code == 75 and (not OLD.exists() or summary("run")["verdict"] == "interrupted")


def test_a_plan_that_cannot_be_read_takes_its_runs_verdicts_too(cli, tiny_model):
    plan = f'model = "{tiny_model}"\nengine = "{SCRIPTED}"\n[[run]]\ntasks = ["passkey"]\nlengths = [256]\n'
    for out in (["--out", "out"], []):
        Path("plan.toml").write_text(plan)
        assert cli("signoff", "plan.toml", *out).code == 0
        Path("plan.toml").write_text(plan + "treshold = 5")
        assert cli("signoff", "plan.toml", *out).code == 2 and not list(Path().rglob("summary.json"))


def test_commands_that_would_not_write_there_leave_it_alone(scripted, cli):
    scripted()
    scripted("--dry-run"), scripted("--dry-run", "--threshold", 0.99), scripted("--help")
    cli("score", "run", "--threshold", 0.99), cli("report", "run", "--out", "run"), cli("compare", "run", "none")
    cli("slurm", "--", "passkey", "--out", "run")
    holder = "from benchrunner.store.lock import *; lock = Lock(Path('run/.lock')); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert scripted().refused("Another run") and scripted("--threshold", 0.99).code == 2
        other.communicate(b"\n")
    assert summary("run")["verdict"] == "pass"


def test_a_summary_says_when_by_which_command_and_in_which_job(scripted, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    for flags in ([], ["--engine", "tests.scripted:Broken"]):
        scripted(*flags)
        found = summary("run")
        assert (found["job"], found["command"][:2]) == ("4711", ["benchrunner", "passkey"]) and found["started"]
    assert found["verdict"] == "invalid"
