"""Real ranks that raise, die, hang and get signals."""

import errno
import os
import signal
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from benchrunner.runtime import ranks
from benchrunner.runtime.mpi.messages import Here
from benchrunner.store import records
from tests.support import mpirun, rows, slow, summary, until

GRID = ("passkey", "--lengths", 256, "--out", "run")


def events():
    log = Path("engine.log")
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


@pytest.fixture
def job(launch, script_flags):
    def start(ranks, *flags, fault="none 0 0", seconds="0.05"):
        env = {"SCRIPTED_FAULT": fault, "SCRIPTED_SECONDS": seconds, "SCRIPTED_LOG": "engine.log"}
        return launch(mpirun(ranks) if ranks > 1 else [], *GRID, *script_flags, *flags, env=env)

    return start


@pytest.mark.parametrize(
    ("fault", "tp", "cause"),
    [
        ("raise 2 2", 4, "ValueError: planted fault"),
        slow("exit 0 2", 2, "SystemExit"),
        slow("memory 3 2", 1, "out of memory"),
        ("hang 2 2", 4, "rank 2 is in fail"),
        slow("freeze 1 2", 2, "rank 1 does not answer"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job_with_one_cause(job, fault, tp, cause):
    running = job(4, "--tp", tp, "--stall-timeout", 3, fault=fault, seconds="0.2")
    until(lambda: rows("run"), 100, "a record")
    result = running.wait(30)
    assert result.code == 3, result.err
    assert (result.out + result.err).count(cause) == 1
    reason = summary("run")["reasons"][0]
    assert summary("run")["verdict"] == "invalid"
    assert cause in reason and f"rank {fault.split()[1]}" in reason and "passkey example" in reason
    assert cause in Path("run/error.log").read_text()
    assert rows("run") and {record["outcome"] for record in rows("run")} == {"right"}


def test_a_fault_on_every_rank_while_loading_is_reported_once(job):
    result = job(3, fault="raise all 0").wait()
    assert (result.code, result.err.count("planted fault")) == (3, 1)
    assert "Abort" not in result.err


@pytest.mark.system
def test_a_frozen_rank_0_does_not_hang_the_job(job):
    running = job(2, "--stall-timeout", 2, "--samples", 4, fault="freeze 0 30", seconds="0.1")
    result = running.wait(100)
    assert result.code == 3 and "rank 0 is frozen" in result.err


def test_ranks_that_disagree_invalidate_the_run(job):
    result = job(2, "--engine-arg", "drift=true").wait()
    assert result.code == 3 and "generated different tokens" in result.err


@pytest.mark.system
def test_a_killed_run_resumes_on_other_replicas_but_not_at_another_tp(job, scripted):
    scripted("--lengths", 256, "--out", "unbroken")
    Path("run").mkdir()
    Path("run/summary.json").write_text('{"verdict": "pass"}')
    assert job(4, "--tp", 1, fault="kill 2 3").wait().code not in (0, 1)
    assert not Path("run/summary.json").exists() or summary("run")["verdict"] == "invalid"
    kept = len(rows("run"))
    assert job(2, "--tp", 2).wait().refused("tp (1 -> 2)")
    result = job(2, "--tp", 1).wait()
    assert result.code == 0 and 0 < kept < 20
    assert summary("run")["examples"] == {"generated": 20 - kept, "resumed": kept}
    assert rows("run") == rows("unbroken")


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 2), slow(signal.SIGUSR1, 2), slow(signal.SIGINT, 1)])
def test_a_signal_interrupts_and_keeps_the_running_example(job, number, ranks):
    running = job(ranks, seconds="0.5")
    until(lambda: len(rows("run")) >= 2, 100, "two records")
    running.process.send_signal(number)
    result = running.wait(30)
    assert (result.code, summary("run")["verdict"]) == (75, "interrupted"), result.err
    assert len(rows("run")) == sum(event[0] == "0" and event[2] == "generate" for event in events()) < 20


@pytest.mark.system
def test_a_signal_does_not_wait_for_a_long_example(job):
    running = job(2, fault="hang 1 2")
    until(lambda: sum(event[2] == "generate" for event in events()) == 4, 100, "the second example")
    running.process.terminate()
    assert (running.wait(30).code, summary("run")["verdict"], len(rows("run"))) == (75, "interrupted", 1)


def test_a_full_disk_is_invalid_and_keeps_what_was_written(scripted, monkeypatch):
    append = records.append

    def append_five(path, record):
        if len(rows("run")) == 5:
            with path.open("a") as file:
                file.write('{"id": ')
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(path, record)

    with monkeypatch.context() as patch:
        patch.setattr(records, "append", append_five)
        result = scripted()
    assert result.code == 3 and "No space left on device" in result.err
    assert scripted("--json").json["examples"] == {"generated": 35, "resumed": 5}


@pytest.mark.system
@pytest.mark.parametrize("straggler", [0, 2])
def test_a_slow_replica_takes_less_and_holds_up_no_other(job, straggler):
    assert job(3, "--tp", 1, seconds=f"0.02 {straggler}:4").wait().code == 0
    taken = Counter(int(event[0]) for event in events() if event[2] == "generate")
    assert taken[straggler] == 1 and taken.total() == 20


@pytest.mark.system
def test_spare_replicas_sleep_and_a_second_run_is_kept_out(job, scripted):
    running = job(3, "--tp", 1, "--stop", 1, seconds="8")
    until(lambda: any(event[2] == "generate" for event in events()), 100, "the example")
    idle = psutil.Process(next(int(event[1]) for event in events() if event[0] == "2"))
    before = sum(idle.cpu_times()[:2])
    time.sleep(2)
    assert sum(idle.cpu_times()[:2]) - before < 0.4  # spinning would take 2
    assert scripted("--lengths", 256, "--fresh").refused("Another run (process")
    assert running.wait().code == 0 and len(rows("run")) == 1


@pytest.mark.system
def test_json_stays_clean_when_engines_print(job):
    result = job(2, "--json", fault="print all 1").wait()
    assert result.json["verdict"] == "pass" and result.err.count("noise from C") == 2


def test_usage_errors_are_printed_once(job):
    assert job(3, "--tp", 2).wait().refused("mpirun -n 2")
    assert job(3, "--no-such-flag").wait().refused("--no-such-flag")


def test_under_nccl_the_rank_that_queued_the_fewest_collectives_is_blamed():
    def blamed(*counts):
        answers = {rank: Here(rank, ["generate (decoding.py:67)"], count) for rank, count in enumerate(counts)}
        return str(ranks.stall_error("passkey", 5, range(len(counts)), answers))

    assert "rank 2 is in" in blamed(74, 74, 31, 74) and "for their devices" in blamed(74, 74)


def test_without_counts_the_rank_that_stands_out_is_blamed_and_else_none_alone():
    def blamed(*places):
        answers = {rank: Here(rank, [place], 0) for rank, place in enumerate(places)}
        return str(ranks.stall_error("passkey", 5, range(len(places)), answers))

    assert ": rank 2 is in read." in blamed("wait", "wait", "read", "wait")
    assert "rank 0 is in wait, and rank 1 is in read" in blamed("wait", "read")
