import json
import os
import re
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest

import benchrunner
from benchrunner.settings import values
from benchrunner.settings.engine import EngineSettings
from benchrunner.settings.fields import in_identity, needing_support, read, setting
from tests.support import ROOT, SCRIPTED, SMOL, Launched, manifest, rows, summary, until, write_rows


@pytest.fixture
def run(tiny_model):
    def call(*tasks, **flags):
        defaults = {"model": tiny_model, "engine": SCRIPTED, "lengths": [256, "0.5k"], "depth_steps": 5}
        return benchrunner.run(*tasks or ["passkey"], **defaults | flags)

    return call


def test_a_run_returns_its_summary_typed_and_is_the_same_run_as_the_commands(run, cli):
    result = run(engine_arg={"sees": 300}, prefix_reuse=False, stop_string=["!"])
    task = result.tasks["passkey"]
    assert (result.verdict, task.n, task.by_length[256].score) == ("fail", 20, 100) and task.score < 100
    assert result.as_json() == summary(result.folder) and benchrunner.load(result.folder) == result
    again = cli(*manifest(result.folder)["command"][1:], "--json").json
    assert again["examples"] == {"generated": 0, "resumed": 20}


def test_a_threshold_of_none_only_measures(run):
    assert [run(**flags).verdict for flags in ({}, {"threshold": None}, {"threshold": 50})] == [
        "pass",
        "measured",
        "pass",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"treshold": 99}, "Did you mean threshold?"),
        ({"threshold": 0.99}, "ambiguous"),
        ({"lengths": "1m"}, "does not fit"),
        ({"samples": 1.5}, "whole number"),
        ({"fail_fast": "yes"}, "true or false"),
        ({"model": None}, "--model is empty"),
        ({"ranks": 0}, "at least 1"),
        ({"tp": 2}, "2 ranks"),
    ],
)
def test_bad_usage_raises_and_leaves_no_old_pass(run, flags, message):
    run(out="run")
    with pytest.raises(benchrunner.UsageError, match=re.escape(message)):
        run(out="run", **flags)
    assert benchrunner.load("run").verdict == "invalid"


def test_compare_score_and_load_take_results_or_folders(run):
    first, second = (run(out=out, engine_arg={"logprob": -0.01}) for out in ("a", "b"))
    assert benchrunner.compare(first, "b", same=True).tasks["passkey"].drift == 0
    assert benchrunner.compare(first, second).verdict == "inconclusive"
    assert benchrunner.score(second, threshold=None).tasks["passkey"].scores == [1] * 20
    write_rows(Path("b/preds_passkey.jsonl"), rows("b")[1:])
    assert benchrunner.load(second).verdict == "invalid"
    stored = summary(ROOT / "tests/fixtures/format-1")
    stored["gates"] = [{"value": "", "limit": ""} | gate for gate in stored["gates"]]  # its gates had no figures
    assert benchrunner.load(ROOT / "tests/fixtures/format-1").as_json() == stored
    with pytest.raises(benchrunner.UsageError, match="not a run folder"):
        benchrunner.load("nowhere")


def test_checks_and_dry_runs(run, tiny_model):
    result = benchrunner.check("parity", model=tiny_model, dtype="float32", lengths=[100])
    assert (result.verdict, list(result.checks)) == ("pass", ["parity"])
    assert run(dry_run=True).tasks["passkey"].examples == 20 and not Path("results").exists()


@pytest.mark.system
def test_it_leaves_the_callers_process_alone_even_when_the_engine_hangs(run, monkeypatch, capfd):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        return handlers, sys.stdout, sys.stderr, os.fstat(1).st_ino, psutil.Process().num_fds()

    run(out="warm")
    with subprocess.Popen(["sleep", "60"]) as child:
        before, threads, results = state(), threading.active_count(), []
        elsewhere = threading.Thread(target=lambda: results.append(run(out="a")))
        elsewhere.start(), elsewhere.join()
        until(lambda: threading.active_count() <= threads, 5, "its threads to end")
        monkeypatch.setenv("SCRIPTED_FAULT", "hang 0 3")
        stalled = run(out="b", stall_timeout=1)
        assert (results[0].verdict, stalled.verdict) == ("pass", "invalid") and "is in fail" in stalled.reasons[0]
        assert (state(), child.poll(), capfd.readouterr().out) == (before, None, "")
        child.kill()
    monkeypatch.delenv("SCRIPTED_FAULT")
    assert run(out="b").examples.resumed == 2


@pytest.mark.system
def test_a_keyboard_interrupt_is_passed_on_once_the_summary_is_written(tiny_model, tmp_path):
    code = (
        "import signal, sys, benchrunner; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"try: benchrunner.run('passkey', engine='{SCRIPTED}', model='{tiny_model}', lengths=[256], out='run')\n"
        "except KeyboardInterrupt: sys.exit(42)"
    )
    job = Launched([sys.executable, "-c", code], tmp_path, {"SCRIPTED_SECONDS": "1"})
    try:
        until(lambda: rows("run"), 120, "a record")
        job.process.send_signal(signal.SIGINT)
        assert (job.wait().code, summary("run")["verdict"]) == (42, "interrupted")
    finally:
        job.kill()


@pytest.mark.system
@pytest.mark.timeout(200)
def test_ranks_are_launched_and_their_faults_are_results(run, monkeypatch):
    result = run(ranks=2, tp=1, engine_arg={"api_key": "SECRET"})
    assert (result.verdict, result.layout.dp) == ("pass", 2) and "SECRET" not in json.dumps(manifest(result.folder))
    with pytest.raises(benchrunner.UsageError, match="multiple of 3"):
        run(ranks=2, tp=3)
    monkeypatch.setenv("SCRIPTED_FAULT", "kill 1 2")
    assert run(ranks=2).verdict == "invalid"


@pytest.mark.system
def test_the_release_test_in_the_docs_passes(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    assert SMOL in code
    Path("test_release.py").write_text(code)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout


def test_a_new_setting_is_part_of_the_identity_and_needs_support_unless_it_opts_out():
    @dataclass(frozen=True)
    class WithFlag(EngineSettings):
        kv_bits: int = setting(16, values.whole(1), "A flag that no list knows of.")

    changed = read(WithFlag, {"kv_bits": "8", "dtype": "float16"})
    assert (in_identity(changed), needing_support(changed)) == ({"kv_bits": 8}, ["kv_bits"])
    assert not in_identity(read(WithFlag, {"kv_bits": 16}))


def test_an_iterator_is_read_whole_and_numpys_numbers_stay_numbers(run):
    result = run(lengths=iter([256, 512]), stop_string=(text for text in ["!"]), engine_arg={"sees": np.int64(300)})
    identity = manifest(result.folder)["identity"]
    assert (result.verdict, identity["stop_strings"], identity["engine_args"]) == ("fail", ["!"], {"sees": 300})
    assert run(engine_arg=iter(["sees=300"])).verdict == "fail"


def test_a_pass_does_not_stand_without_its_manifest(run):
    assert run(out="run", reference_spec={}).verdict == "pass"
    Path("run/manifest.json").unlink()
    assert benchrunner.load("run").verdict == "invalid"


@pytest.mark.parametrize(
    "call",
    [
        lambda run: benchrunner.compare(None, "b"),
        lambda run: benchrunner.check(["parity"]),
        lambda run: run(dry_run="no"),
        lambda run: run(out=["a", "b"]),
        lambda run: run(ranks=2, engine_arg={"notes": "x" * 100_000}),
    ],
)
def test_an_argument_of_the_wrong_kind_is_bad_usage(run, call):
    with pytest.raises(benchrunner.UsageError):
        call(run)
