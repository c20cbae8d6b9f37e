"""Audits of the paged engine in tests/paged, with and without the bugs that were reported against real engines."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

import benchrunner
from benchrunner.errors import Interrupted, UsageError
from benchrunner.files.atomic import write_rows
from benchrunner.store.audit import StoredAudit
from tests.paged import models
from tests.paged.bugs import FAULTS
from tests.paged.server import PagedServer, Sizes
from tests.support import manifest, rows, summary

SIZES, THRESHOLD, LENGTH = Sizes(block=32, chunk=128, cache=4096, host=8192), 200, 512
IN_OTHER_TESTS = (
    "torn_offload", "partial_block_not_copied", "window_ignored", "longrope_stale_keys", "indexer_layout",
    "padded_row_state", "batch_state_misplaced", "lse_in_base_2",
)  # fmt: skip


@pytest.fixture(scope="module")
def paged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paged")

    def server(fault=None, kind="dense", **options):
        kind = FAULTS[fault].kind if fault else kind
        if not (folder / kind).exists():
            models.save(folder / kind, kind, THRESHOLD)
        return PagedServer(folder / kind, fault, **{"sizes": SIZES} | options)

    return server


@pytest.fixture(scope="module")
def sound(paged, tmp_path_factory):
    """A server that goes on running, the flags of its audit, and what the server counted during that audit."""
    with (server := paged()).serving() as pointing:
        flags = pointing | {"lengths": [LENGTH], "out": tmp_path_factory.mktemp("sound") / "run"}
        benchrunner.audit(**flags)
        yield server, flags, server.engine.counts.copy()


def audit(pointing, **flags):
    return benchrunner.audit(**pointing, **{"lengths": [LENGTH], "out": "run"} | flags)


def states(result):
    return {row.path: row.state for row in result.audit.coverage}


def reproduced(url):
    """Without site packages, and with nothing of ours on the path."""
    return subprocess.run([sys.executable, "-I", "-S", "run/reproduce.py", url], capture_output=True, text=True)


def test_a_sound_server_passes_with_every_path_reached(sound):
    _, flags, counts = sound
    result = benchrunner.load(flags["out"])
    assert result.verdict == "pass", result.reasons
    assert min(counts["evicted"], counts["restored"], counts["preempted"]) > 0
    unproven = {path: state for path, state in states(result).items() if state != "proven"}
    assert unproven == dict.fromkeys(
        ["prompt lengths", "the ends of prefill chunks", "a long reply", "batches"], "sent"
    )
    page = (flags["out"] / "report.html").read_text()
    assert "at 32 of 32 offsets" in page and "of 2 to 8, 17 requests" in page


def test_a_turn_holds_the_reply_before_it(sound):
    stored = StoredAudit.read(sound[1]["out"])
    turns = [probe for probe in stored.answered if probe.role == "turn"]
    assert len(turns) > SIZES.block
    for turn in turns:
        before = stored.manifest.probes[turn.continues]
        held = stored.prompt(before) + stored.replies[before.id].ids
        assert stored.prompt(turn)[: len(held)] == held


def test_an_audit_that_stopped_in_a_fill_fills_the_cache_again(sound):
    server, flags, _ = sound
    replies = shutil.copytree(flags["out"], Path("run")) / "replies.jsonl"
    filled = [probe["id"] for probe in manifest("run")["probes"] if probe.get("filled") is not None]
    kept = [row["id"] for row in rows(replies)].index(filled[5])
    replies.write_text("".join(replies.read_text().splitlines(keepends=True)[:kept]))
    restored = server.engine.counts["restored"]
    result = benchrunner.audit(**flags | {"out": "run"}, resume=True)
    assert (result.verdict, result.examples.generated) == ("pass", len(filled) + 2)
    assert server.engine.counts["restored"] > restored


@pytest.mark.system
def test_a_resumed_audit_still_hits_what_a_batch_prefilled(paged):
    with paged("batch_state_misplaced").serving() as pointing:
        audit(pointing, fill=0, record_only=True)
        first = next(probe["id"] for probe in manifest("run")["probes"] if probe["role"] == "shared prefill")
        write_rows(Path("run/replies.jsonl"), [row for row in rows(Path("run/replies.jsonl")) if row["id"] < first])
        assert audit(pointing, fill=0, resume=True).verdict == "fail"


def test_a_quick_audit_says_what_it_left_out(sound):
    _, flags, _ = sound
    result = benchrunner.audit(**flags | {"out": "run"}, quick=True)
    assert result.verdict == "pass" and "quick" in result.scope[0]
    assert states(result)["a return after eviction"] == states(result)["a long reply"] == "not reached"


@pytest.mark.system
@pytest.mark.parametrize(("fill", "detail"), [(0, "--fill 0"), (1000, "holds 4,096 tokens. Allow that with --fill")])
def test_a_cache_beyond_the_limit_is_not_filled(paged, fill, detail):
    with (server := paged()).serving() as pointing:
        result = audit(pointing, fill=fill, concurrency=2)
    (row,) = (row for row in result.audit.coverage if row.path == "a return after eviction")
    assert (result.verdict, row.state) == ("pass", "not reached") and detail in row.detail
    assert states(result)["a wide batch on one prefix"] == "not reached"
    assert not any("-fill-" in request.get("cache_salt", "") for request in server.requests)


@pytest.mark.system
def test_a_reply_that_ends_before_a_threshold_is_tried_again_nearer_to_it(paged):
    with (server := paged("longrope_stale_keys")).serving() as pointing:
        complete = server.complete

        def ending_early(body):
            status, reply = complete(body | {"max_tokens": 2} if len(body["prompt"]) == THRESHOLD - 8 else body)
            if len(body["prompt"]) == THRESHOLD - 8:
                reply["choices"][0]["finish_reason"] = "stop"
            return status, reply

        server.complete = ending_early
        result = audit(pointing, fill=0, concurrency=1, keep_going=True)
    spares = {probe["id"] for probe in manifest("run")["probes"] if probe.get("spare_for")}
    assert spares and spares <= {row["id"] for row in rows(Path("run/replies.jsonl"))}
    assert states(result)["a reply across the switch of RoPE"] == "sent"


@pytest.mark.system
def test_a_fault_in_every_group_cannot_pose_as_bfloat16(paged):
    with paged("lse_in_base_2", sizes=Sizes(block=8, chunk=64)).serving() as pointing:
        assert audit(pointing, fill=0).verdict == "fail"


@pytest.mark.system
def test_a_cache_of_long_blocks_is_filled_to_its_last(paged):
    with paged("torn_offload", sizes=replace(SIZES, block=128)).serving() as pointing:
        assert audit(pointing, concurrency=1).verdict == "fail"


@pytest.mark.system
@pytest.mark.parametrize(("name", "host"), [("resume_loses_output", 32), ("torn_offload", 8192)])
def test_a_cache_whose_size_is_not_stated_is_filled_by_trial(paged, name, host):
    with paged(name, has_metrics=False, sizes=replace(SIZES, host=host)).serving() as pointing:
        assert audit(pointing).verdict == "fail"


@pytest.mark.system
@pytest.mark.parametrize("name", [name for name in FAULTS if name not in IN_OTHER_TESTS])
def test_a_reported_bug_is_caught(paged, name):
    with paged(name).serving() as pointing:
        assert audit(pointing, fill=SIZES.cache if name == "resume_loses_output" else 0).verdict == "fail"


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "cause", "shrunk"),
    [
        ("padded_row_state", "concurrency", "requests together"),
        ("indexer_layout", "context_length", "one request"),
        ("window_ignored", "window", "one request"),
        ("longrope_stale_keys", "rope_scale", "one request"),
    ],
)
def test_a_live_explain_names_and_shrinks_it(paged, name, cause, shrunk):
    with paged(name).serving() as pointing:
        audit(pointing, fill=0)
        result = benchrunner.explain("run", base_url=pointing["base_url"])
    assert result.cause.kind == cause and shrunk in result.explanation.shrunk
    if cause == "context_length":
        assert THRESHOLD < result.cause.value <= THRESHOLD + 4


def test_the_script_shows_the_fault_on_a_new_server_and_holds_no_secret(paged, sound, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-a-bug-report")
    with paged("partial_block_not_copied").serving() as pointing:
        audit(pointing, quick=True)
        replies = Path("run/replies.jsonl").read_bytes()
        with pytest.raises(UsageError, match="Give --base-url"):
            benchrunner.explain("run", engine="transformers")
        result = benchrunner.explain("run", base_url=pointing["base_url"])
    assert (result.verdict, result.cause.kind) == ("fail", "prefix_cache")
    assert "1 earlier request, and then one request" in result.explanation.shrunk
    assert Path("run/replies.jsonl").read_bytes() == replies
    script = Path(result.explanation.reproducer).read_text()
    assert "sk-not" not in script and "127.0.0.1" not in script
    with paged("partial_block_not_copied").serving() as new:
        shown = reproduced(new["base_url"])
        assert reproduced(new["base_url"] + "/nowhere").returncode == 2
    assert shown.returncode == 1 and "The fault shows" in shown.stdout and len(shown.stdout.splitlines()) < 10
    assert reproduced(sound[1]["base_url"]).returncode == 0


@pytest.mark.system
def test_a_stopped_explain_keeps_what_it_found_and_one_suspect_can_be_tried(paged, monkeypatch):
    with paged("window_ignored").serving() as pointing:
        audit(pointing, quick=True)
        with monkeypatch.context() as patch:
            patch.setattr("benchrunner.audits.explain.fitting.Fitter.fit", Mock(side_effect=Interrupted("stopped")))
            assert benchrunner.explain("run", base_url=pointing["base_url"]).verdict == "interrupted"
    kept = summary("run")
    assert (kept["verdict"], kept["cause"]["kind"]) == ("fail", "context_length")
    assert Path(kept["explanation"]["reproducer"]).exists()
    result = benchrunner.explain("run", suspect="window")
    assert result.cause.kind == "window" and {row.kind for row in result.explanation.suspects} == {"window"}


@pytest.mark.system
def test_a_plain_failure_ends_the_audit_until_it_is_told_to_keep_going(paged):
    with (server := paged()).serving() as pointing:
        server.engine.model.model.rotary_emb.inv_freq *= 2
        early = audit(pointing, fill=0, concurrency=1)
        sent = len(server.requests)
        whole = audit(pointing, fill=0, concurrency=1, keep_going=True, resume=True)
    assert (early.verdict, early.audit.stopped_early) == ("fail", True)
    assert (whole.verdict, whole.audit.stopped_early) == ("fail", False)
    assert sent < len(server.requests) / 4
