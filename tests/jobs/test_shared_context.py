from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchrunner.engines.protocol import Facts
from benchrunner.gates import judging
from benchrunner.gates.accuracy import intervals
from benchrunner.gates.accuracy.references import Entry
from benchrunner.gates.findings import Levels
from benchrunner.tasks.planning.batches import at_once, context_batches, most_held
from benchrunner.tasks.planning.items import Item
from benchrunner.types import Outcome, Record
from tests import tiny
from tests.support import mpirun, rows, summary, write_rows

GRID = ("--shared-context", "--lengths", 1000, "--depth-steps", 4, "--samples", 2)


@pytest.mark.parametrize("task", ["kv_retrieval", "niah_multikey_1", "niah_multikey_2", "niah_multikey_3"])
def test_the_depths_of_a_sample_ask_other_questions_of_one_context(cli, scripted, smol, task):
    Path("prose.txt").write_text("The tide comes in. The gulls circle. " * 200)
    flags = (*GRID, "--model", smol, *(["--haystack", "prose.txt"] if task.endswith("1") else []))
    assert cli("prepare", task, *flags, "--out", "p.jsonl").code == 0
    prompts = rows("p.jsonl")
    assert len({str(row["answer"]) for row in prompts}) == len(prompts) == 8
    for sample in (prompts[:4], prompts[4:]):
        assert len({tuple(row["input_ids"][: row["context_span"][1] - 1]) for row in sample}) == 1
        assert [row["needle_depth"] for row in sorted(sample, key=lambda row: row["depth"])] == sorted(
            row["needle_depth"] for row in sample
        )
    assert all(800 < len(row["input_ids"]) + row["max_new_tokens"] <= 1000 for row in prompts)
    assert prompts[0]["input_ids"][:200] != prompts[4]["input_ids"][:200]
    assert scripted(*flags, "--threshold", 100, task=task).code == 0
    assert [row["context"] for row in rows(f"run/preds_{task}.jsonl")] == [0] * 4 + [1] * 4


def test_a_task_that_cannot_share_says_which_can(scripted):
    assert scripted("--shared-context").refused(
        "passkey", "kv_retrieval, niah_multikey_1, niah_multikey_2, niah_multikey_3"
    )


def test_the_built_in_engine_reads_a_context_once_and_gives_plain_generates_tokens(cli, tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=4096)
    flags = ("kv_retrieval", "--shared-context", "--lengths", 3000, "--samples", 1, "--model", model)
    cli("prepare", *flags, "--out", "p.jsonl")
    tokens = cli(*flags, "--dtype", "float32", "--out", "run", "--json").json["tasks"]["kv_retrieval"]["tokens"]
    assert tokens["computed"] < 0.15 * tokens["prompt"]
    asked = [row["input_ids"] for row in rows("p.jsonl")[:3]]
    for record, (ids, logprobs) in zip(
        rows("run/preds_kv_retrieval.jsonl"), tiny.plain_generate(model, asked, 12), strict=False
    ):
        assert record["output_ids"][:12] == ids and record["output_logprobs"][:12] == pytest.approx(logprobs, abs=1e-3)


def test_gates_count_contexts(scripted, cli, smol):
    flags = ("--shared-context", "--lengths", 700, "--depth-steps", 5, "--samples", 6, "--model", smol)
    result = scripted(*flags, "--threshold", 90, "--confidence", 0.95, task="kv_retrieval")
    # 30 of 30 independent examples would prove 90%.
    assert result.code == 4 and "29 contexts" in result.out
    assert summary("run")["tasks"]["kv_retrieval"]["interval"][0] == pytest.approx(100 * 0.025 ** (1 / 6))
    scripted(*flags, "--out", "base", task="kv_retrieval")
    assert "on 6 contexts" in cli("compare", "base", "run", "--margin", 15, "--json").json["reasons"][0]


@pytest.mark.system
@pytest.mark.parametrize("spread", [0.01, 1, 100])
def test_bounds_hold_however_alike_the_answers_on_one_context_are(spread):
    """True accuracy is 85%. A context's own is drawn around that: at the least spread it is all right or all wrong."""
    rng, rounds, passes, covered, naive = np.random.default_rng(0), 300, 0, 0, 0
    groups = [list(range(10 * n, 10 * n + 10)) for n in range(12)]
    planned = SimpleNamespace(by_length={1: 120}, contexts={1: groups})
    for _ in range(rounds):
        scores = (rng.random((12, 10)) < rng.beta(0.85 * spread, 0.15 * spread, (12, 1))).ravel().astype(float)
        records = [
            Record(n, "", "", [], s, 1, None, "", [], Outcome.of(s), context=n // 10) for n, s in enumerate(scores)
        ]
        units = judging.Evidence("", planned, 1, records).independent_scores
        passes += judging.threshold_gate("", list(scores), 85, Levels(0.95), "", units).verdict == "pass"
        naive += judging.threshold_gate("", list(scores), 85, Levels(0.95)).verdict == "pass"
        low, high = intervals.score_of(records).interval
        covered += low <= 85 <= high
    print(spread, passes / rounds, naive / rounds, covered / rounds)
    assert passes <= 0.05 * rounds and covered >= 0.95 * rounds
    assert spread > 0.01 or naive > 0.2 * rounds


def test_the_first_question_goes_alone_unless_a_batch_can_share():
    assert context_batches(6, 4, False) == [slice(0, 1), slice(1, 5), slice(5, 6)]
    assert context_batches(6, 4, True) == [slice(0, 4), slice(4, 6)] and context_batches(1, 4, False) == [slice(0, 1)]


def test_a_replica_keeps_a_contexts_questions(launch, script_flags, smol):
    flags = (*script_flags, "--model", smol, "--tp", 1, "--engine-arg", "drift=true", "--max-new-tokens", 60)
    assert launch(mpirun(2), "kv_retrieval", *GRID, *flags, "--out", "run").wait(120).code == 0
    answered = {(row["context"], row["prediction"][-1]) for row in rows("run/preds_kv_retrieval.jsonl")}
    assert len(answered) == 2


def test_a_prepared_file_keeps_its_contexts(cli, script_flags, smol):
    cli("prepare", "kv_retrieval", *GRID, "--model", smol, "--out", "p.jsonl")
    flags = ("kv_retrieval", *script_flags, "--model", smol, "--data", "p.jsonl", "--threshold", 90)
    assert "of 8 on 2 contexts" in cli(*flags, "--json").json["reasons"][0]
    write_rows(Path("p.jsonl"), [rows("p.jsonl")[0] | {"shared_context": None}, *rows("p.jsonl")[1:]])
    assert cli(*flags).refused("Only some rows")


@pytest.mark.parametrize(("right", "verdict"), [(95, "pass"), (80, "inconclusive"), (50, "fail")])
def test_sharing_contexts_does_not_ease_a_reference(right, verdict):
    scores, entry = [1.0] * right + [0.0] * (100 - right), Entry(accuracy=100).model_dump()
    assert judging.reference_gate("", scores, entry, Levels(), contexts=10).verdict == verdict


def test_questions_that_cannot_share_a_cache_go_one_at_a_time():
    items = [Item(n, 131072, 131072, 131000, 50, 130950 if n else 0, None, context=0) for n in range(10)]
    reusing = Facts("", None, prefix_reuse=True, batch_tokens=32768)
    assert most_held(items, None, reusing, 1) == 131050 + 9 * 100
    assert most_held(items, None, replace(reusing, prefix_reuse=False), 1) == 131050
    assert at_once(items[0], 20, None, reusing) == 1 and most_held(items, 3, Facts("", None), 1) > 131050


def test_a_contexts_answers_are_kept_one_by_one(scripted, smol, monkeypatch):
    monkeypatch.setenv("SCRIPTED_FAULT", "raise 0 10")
    flags = ("--model", smol, "--lengths", "2k", "--samples", 1, "--shared-context")
    assert scripted(*flags, task="kv_retrieval").code == 3 and len(rows("run/preds_kv_retrieval.jsonl")) == 9
