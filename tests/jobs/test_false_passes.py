"""Ways to a pass without the evidence, through the real commands."""

import json
import math
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from benchrunner.gates import judging
from benchrunner.types import Completion
from tests.scripted import Scripted
from tests.support import ROOT, SCRIPTED, manifest, rows, summary, write_rows

SURE, JUNK = -0.01, -10.8
PREDS = "preds_passkey.jsonl"


@pytest.fixture
def passkey(scripted, monkeypatch):
    """Twenty passkeys. `change(engine, request, completion)` gives the engine's reply instead."""

    def run(out, *flags, change=None):
        answer = Scripted.answer
        with monkeypatch.context() as patch:
            if change:
                patch.setattr(Scripted, "answer", lambda self, request: change(self, request, answer(self, request)))
            return scripted("--lengths", 256, "--out", out, *flags, logprob=SURE)

    return run


def saying(engine, text, logprob=SURE, finish="stop"):
    ids = tuple(engine.tokenizer.encode(text, add_special_tokens=False).ids)
    return Completion(ids, finish, logprobs=(logprob,) * len(ids))


def seventh(change):
    return lambda engine, request, done: change(engine, request, done) if engine.calls == 7 else done


def flipped(engine, request, done):
    return replace(done, ids=(*done.ids[:-1], engine.tokenizer.token_to_id("z")))


@pytest.mark.parametrize(
    ("change", "code", "said"),
    [
        (lambda engine, request, done: replace(done, ids=done.ids[:1], logprobs=(SURE,)), 1, "no near tie"),
        (
            lambda engine, request, done: replace(done, ids=(*done.ids, 9), logprobs=(*done.logprobs, SURE)),
            1,
            "near tie",
        ),
        (flipped, 1, "'z' = token"),
        (lambda engine, request, done: replace(done, logprobs=(*done.logprobs[:-1], JUNK)), 1, "probability 2.03"),
        (lambda engine, request, done: replace(done, logprobs=None), 3, "has no log-probabilities"),
        (lambda engine, request, done: replace(done, logprobs=done.logprobs[:1]), 3, "some of its tokens"),
        (lambda engine, request, done: replace(done, logprobs=(0.0,) * len(done.ids)), 3, "all zero"),
        (lambda engine, request, done: Completion(), 3, "is empty"),
    ],
)
def test_one_broken_reply_among_twenty_is_not_the_same_model(passkey, cli, change, code, said):
    passkey("trusted"), passkey("new", change=seventh(change))
    result = cli("compare", "trusted", "new", "--same", "--json")
    task = result.json["tasks"]["passkey"]
    assert result.code == code and said in result.json["reasons"][0], result.err
    assert [example["id"] for example in task["examples"] if example["fault"]] == [task["worst"]["id"]]
    assert len(task["examples"]) == 20 and f"Worst: example {task['worst']['id']}" in result.err
    assert cli("export", "new", "--baseline", "trusted").code == 0
    assert rows("request.jsonl")[0]["id"] == task["worst"]["id"]
    assert (
        passkey("gated", "--baseline", "trusted", "--same", "--threshold", "none", change=seventh(change)).code == code
    )
    assert cli("export", "gated").code == 0 and rows("request.jsonl")[0]["id"] == task["worst"]["id"]


def test_a_candidate_without_log_probabilities_is_stopped_at_its_first_reply(passkey):
    passkey("trusted")
    result = passkey("new", "--baseline", "trusted", "--same", change=lambda _, __, done: replace(done, logprobs=None))
    assert (result.code, summary("new")["verdict"], len(rows("new"))) == (3, "invalid", 1)


def test_a_server_that_gives_only_text_is_held_to_the_same(cli, stub, tiny_model):
    def run(out, change=lambda reply: None):
        server = stub(logprob=SURE, always=change)
        engine = ("--engine", "openai", "--base-url", server.url, "--model", tiny_model)
        return cli("passkey", *engine, "--lengths", 256, "--out", out).code

    def stop_early(reply):
        choice = reply["choices"][0]
        choice["logprobs"] = {name: values[:1] for name, values in choice["logprobs"].items()}
        choice["text"], reply["usage"]["completion_tokens"] = choice["logprobs"]["tokens"][0], 1

    def other_tokens(reply):
        reply["choices"][0]["logprobs"]["tokens"][0] = "x"
        reply["usage"]["completion_tokens"] += 1  # for an end token that is not listed

    assert [run("trusted"), run("again"), run("early", stop_early), run("other", other_tokens)] == [0, 0, 1, 3]
    assert [cli("compare", "trusted", new, "--same").code for new in ("again", "early")] == [0, 1]


def test_a_run_is_no_yardstick_for_itself_under_any_name(passkey, cli):
    passkey("run"), passkey("other")
    Path("link").symlink_to("run")
    shutil.copytree("run", "copy")
    for name in ("./run/", "link", "copy"):
        assert cli("compare", "run", name, "--same").refused("its own baseline")
        assert cli("compare", "other", "run", "--same", "--noise-floor", name).refused("its own noise floor")
        assert cli("compare", "run", "other", "--same", "--noise-floor", name).refused("the baseline itself")
    assert passkey("copy", "--baseline", "run", "--same").refused("its own baseline")
    assert passkey("copy", "--baseline", "run", "--same", "--fresh").code == 0


@pytest.mark.parametrize("baseline", ["out/passkey", "out/second"])
def test_a_plan_cannot_be_its_own_baseline(cli, tiny_model, baseline):
    run = '[[run]]\ntasks = ["passkey"]\nlengths = [256]\n'
    plan = f'model = "{tiny_model}"\nengine = "{SCRIPTED}"\n{run}name = "second"\n{run}'
    Path("plan.toml").write_text(plan)
    assert cli("signoff", "plan.toml", "--out", "out").code == 0
    Path("plan.toml").write_text(f'{plan}baseline = "{baseline}"\nmargin = 50')
    assert cli("signoff", "plan.toml", "--out", "out").refused("its own baseline")


@pytest.mark.parametrize(
    "change",
    [seventh(flipped), lambda engine, request, done: replace(done, logprobs=(-0.03,) * len(done.ids))],
    ids=["one flip", "a large drift"],
)
def test_a_noise_floor_that_is_itself_broken_is_refused(passkey, cli, change):
    passkey("trusted"), passkey("new", change=change), passkey("floor", change=change)
    assert cli("compare", "trusted", "new", "--same", "--noise-floor", "floor").refused("more than noise")


def test_score_finds_its_baseline_from_anywhere_and_refuses_one_that_has_changed(passkey, cli, monkeypatch):
    passkey("runs/trusted"), passkey("runs/new", "--baseline", "runs/trusted", "--same", change=seventh(flipped))
    shutil.move("runs", "moved")
    Path("elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        assert cli("score", "../moved/new", "--threshold", "none").code == 1
    passkey("moved/trusted", "--fresh", change=seventh(flipped))
    assert cli("score", "moved/new", "--threshold", "none").refused("has changed since it was used")


def test_a_format_1_run_still_serves_as_a_baseline(cli):
    fixture = ROOT / "tests/fixtures/format-1"
    result = cli(*manifest(fixture)["command"][1:], "--baseline", fixture, "--threshold", "none", "--margin", 90)
    assert result.code == 0 and cli("score", "run").code == 0


def echo_of(part, as_text):
    def change(engine, request, done):
        ids = request.ids[part]
        return Completion(text=engine.tokenizer.decode(ids)) if as_text else Completion(tuple(ids))

    return change


@pytest.mark.parametrize(
    ("depth", "change"),
    [
        (50, echo_of(slice(None), as_text=True)),
        (0, echo_of(slice(None, 200), as_text=False)),
        (100, echo_of(slice(-200, None), as_text=False)),
        (100, echo_of(slice(-200, None), as_text=True)),
    ],
)
def test_an_echo_of_the_prompt_is_no_answer_even_within_the_budget(passkey, depth, change):
    result = passkey("run", "--lengths", 600, "--max-new-tokens", 250, "--depths", depth, change=change)
    assert result.code == 3 and "echoes" in result.err


def test_a_model_may_quote_the_needle(passkey):
    def quoting(engine, request, done):
        key = engine.tokenizer.decode(done.ids)
        return saying(engine, key + engine.tokenizer.decode(request.ids[-150:]))

    assert passkey("run", "--lengths", 600, "--max-new-tokens", 250, "--depths", 100, change=quoting).code == 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda engine, _, done: replace(saying(engine, "no"), text=engine.tokenizer.decode(done.ids)), "disagrees"),
        (lambda engine, _, done: replace(done, logprobs=(0.5,) * len(done.ids)), "above zero"),
        (lambda engine, _, done: replace(done, logprobs=(-9999.0,) * len(done.ids)), "minus infinity"),
        (lambda engine, _, done: Completion(text="12\ud83d"), "not valid Unicode"),
    ],
)
def test_an_impossible_reply_ends_with_a_summary_and_one_cause(passkey, change, said):
    result = passkey("run", change=seventh(change))
    assert (result.code, result.err.count(said)) == (3, 1) and said in summary("run")["reasons"][0]


def test_text_may_leave_out_the_end_token_and_differ_in_spaces(passkey):
    def change(engine, request, done):
        return Completion((*done.ids, 2), text=f" {engine.tokenizer.decode(done.ids)}\n")

    assert passkey("run", change=change).code == 0


@pytest.mark.parametrize(("tail", "code"), [("!", 4), (".", 4), (" !", 4), ("\n", 0), (" and so on", 0)])
def test_a_right_key_and_then_a_loop_keeps_its_score_but_a_collapse_is_no_pass(passkey, tail, code):
    def looping(engine, request, done):
        ids = saying(engine, engine.tokenizer.decode(done.ids) + tail * 99).ids[: request.max_new_tokens]
        return Completion(ids, "length")

    result = passkey("run", "--max-new-tokens", 64, change=seventh(looping))
    assert (result.code, summary("run")["tasks"]["passkey"]["looping"]) == (code, 1)


@pytest.mark.parametrize("token", ["!", "<unk>"])
def test_a_collapse_is_seen_within_the_default_budget(passkey, token):
    def collapsing(engine, request, done):
        key = saying(engine, engine.tokenizer.decode(done.ids).rstrip(".")).ids
        return Completion(
            (*key, *[engine.tokenizer.token_to_id(token)] * (request.max_new_tokens - len(key))), "length"
        )

    assert passkey("run", change=seventh(collapsing)).code == 4


def test_a_budget_cannot_stand_in_for_the_length(passkey, scripted, cli, tiny_model):
    assert passkey("run", "--lengths", "1k", "--max-new-tokens", 850).refused("at most 174", "--max-new-tokens")
    cli("prepare", "passkey", "--model", tiny_model, "--lengths", 200, "--out", "short.jsonl")
    write_rows(Path("claimed.jsonl"), [row | {"length": 1024, "max_new_tokens": 850} for row in rows("short.jsonl")])
    assert scripted("--data", "claimed.jsonl").refused("says 1024")
    write_rows(Path("silent.jsonl"), [row | {"length": None} for row in rows("short.jsonl")])
    assert "tokens have at most" in scripted("--data", "silent.jsonl", "--max-new-tokens", 850).out


def without(records, at, _):
    return records[:at] + records[at + 1 :]


def changed(**fields):
    return lambda records, at, _: [row | fields if row is records[at] else row for row in records]


def in_reply(change):
    def damage(records, at, _):
        return [row | change(row) if row is records[at] else row for row in records]

    return damage


OF_RECORDS = {
    "missing": without,
    "repeated": lambda records, at, _: [*records, records[at]],
    "repeated in another's place": lambda records, at, _: [*without(records, at, _), records[at - 1]],
    "renumbered into another's place": lambda rs, at, _: [*without(rs, at, _), rs[at - 1] | {"id": rs[at]["id"]}],
    "from another run": lambda records, at, others: [*without(records, at, others), others[at]],
    "one too many": lambda records, at, _: [*records, records[at] | {"id": 40}],
    "cut off from there on": lambda records, at, _: records[:at],
    "filed under the other length": in_reply(lambda row: {"length": 256 + 512 - row["length"]}),
    "failed": changed(outcome="error"),
    "needle lost": changed(outcome="evidence_lost"),
    "not a number": changed(output_logprobs=[math.nan]),
}
OF_REPLIES = {
    "no log-probabilities": changed(output_logprobs=None),
    "empty": changed(prediction="", output_ids=[], output_logprobs=[], output_ends=None),
    "positive": in_reply(lambda row: {"output_logprobs": [0.3] * len(row["output_ids"])}),
    "minus infinity": in_reply(lambda row: {"output_logprobs": [-9999, *row["output_logprobs"][1:]]}),
    "junk at the end": in_reply(lambda row: {"output_logprobs": [*row["output_logprobs"][:-1], JUNK]}),
    "another token": in_reply(lambda row: {"output_ids": [*row["output_ids"][:-1], 9]}),
    "stops early": in_reply(
        lambda row: (
            {"prediction": row["prediction"][: row["output_ends"][0]]}
            | {name: row[name][:1] for name in ("output_ids", "output_logprobs", "output_ends")}
        )
    ),
    "runs on": in_reply(
        lambda row: (
            {"prediction": row["prediction"] + "!", "output_ends": None}
            | {"output_ids": [*row["output_ids"], 9], "output_logprobs": [*row["output_logprobs"], SURE]}
        )
    ),
}


def test_no_damage_to_any_one_example_leaves_a_pass(scripted, cli):
    for out, seed in (("trusted", 0), ("run", 0), ("other", 1)):
        scripted("--out", out, "--seed", seed, logprob=SURE)
    comparisons = [("compare", "trusted", "run", "--same"), ("compare", "run", "trusted", "--same")]
    others = [("compare", "trusted", "run", "--margin", 50), ("score", "run"), ("record-reference", "run")]
    assert [cli(*command).code for command in comparisons + others] == [0] * 5
    records, rng = rows("run"), random.Random(0)
    for kind, damage in (OF_RECORDS | OF_REPLIES).items():
        for at in (rng.choice([0, 39]), *rng.sample(range(1, 39), 2)):
            write_rows(Path("run", PREDS), damage(records, at, rows("other")))
            for command in comparisons + others if kind in OF_RECORDS else comparisons:
                result = cli(*command)
                assert result.code in (1, 2, 3) and "Traceback" not in result.err, (kind, at, command, result)
        if kind in OF_RECORDS:
            assert cli("report", "run", "--out", "junit.xml").code == 0 and "<error" in Path("junit.xml").read_text()


def test_resuming_takes_no_record_of_another_prompt_and_runs_a_disputed_one_again(scripted):
    scripted(), scripted("--out", "other", "--seed", 1)
    records = rows("run")
    write_rows(Path("run", PREDS), [*records, records[3], records[5] | {"score": 0.0}])
    assert scripted("--json").json["examples"] == {"generated": 1, "resumed": 39} and rows("run") == records
    write_rows(Path("run", PREDS), [*records[:-1], rows("other")[-1]])
    assert scripted().refused("example 39 had another prompt")
    killed = manifest("run")
    killed["tasks"]["passkey"]["prompt_hashes"] = {}
    Path("run/manifest.json").write_text(json.dumps(killed))
    assert scripted().refused("example 39 had another prompt")


def test_compare_does_not_pass_a_length_without_examples(scripted, cli):
    for out in ("trusted", "run"):
        scripted("--out", out, "--stop", 1)
    assert cli("compare", "trusted", "run", "--margin", 99).code == 4


def numbered(ids):
    return [{"id": number, "prediction": str(10000 + number), "ground_truth": str(10000 + number)} for number in ids]


def of_ruler(ids):
    return [{"index": 7, "input": f"prompt {number}", "pred": "a", "outputs": ["a"]} for number in ids]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"preds_passkey_0-2": numbered([0, 1]), "preds_passkey_4-6": numbered([4, 5])}, "rows 2 to 3"),
        ({"preds_passkey_2-4": numbered([2, 3])}, "rows 0 to 1"),
        ({"preds_passkey_0-4": numbered([0, 1, 0, 1])}, "repeats"),
        ({"preds_passkey_0-2": numbered([0, 1, 2])}, "has 3 rows"),
        ({"preds_passkey_0-2": numbered([0, 1]), "preds_passkey_2-4": numbered([0, 1])}, "repeats"),
        ({"preds_passkey_0-2": numbered([0, 1]), "preds_passkey_2-4": numbered([1, 2])}, "repeats"),
        ({"4096/pred/vt": of_ruler([0]), "8192/pred/vt": of_ruler([0])}, "repeats"),
        ({"preds_passkey": numbered([0, 1, 1])}, "repeats"),
        ({"4096/pred/vt-0": of_ruler([0]), "4096/pred/vt-2": of_ruler([2])}, "chunk 1"),
        ({"4096/pred/vt-0": of_ruler([0, 1]), "4096/pred/vt-1": of_ruler([1, 2])}, "repeats"),
    ],
)
def test_other_tools_files_with_missing_or_repeated_rows_are_measured_but_never_pass(cli, files, said):
    for name, content in files.items():
        Path("all", name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(Path("all", f"{name}.jsonl"), content)
    gated, measured = cli("score", "all", "--threshold", 99), cli("score", "all")
    assert (gated.code, measured.code) == (3, 0) and said in gated.out and said in measured.out


def test_a_named_slice_and_published_files_that_skip_ids_do_pass(cli):
    assert cli("score", write_rows(Path("preds_passkey_2-4.jsonl"), numbered([2, 3])), "--threshold", 99).code == 0
    assert cli("score", write_rows(Path("preds_passkey.jsonl"), numbered([0, 5, 9])), "--threshold", 99).code == 0


@pytest.mark.parametrize("threshold", [0.99, 1, 0, -5])
def test_a_reference_threshold_that_cannot_fail_is_refused(scripted, tiny_model, threshold):
    Path("reference.yaml").write_text(yaml.safe_dump({str(tiny_model): [{"accuracy": 100, "threshold": threshold}]}))
    assert scripted("--reference", "reference.yaml").refused("threshold", "0 to 100")


@pytest.mark.parametrize("stored", [{}, {"sigma": 0.0}], ids=["recorded now", "recorded without spread"])
def test_a_reference_of_20_of_20_allows_one_miss_but_not_many(passkey, cli, stored):
    passkey("trusted"), cli("record-reference", "trusted", "--out", "reference.yaml")
    ((model, (entry,)),) = yaml.safe_load(Path("reference.yaml").read_text()).items()
    Path("reference.yaml").write_text(yaml.safe_dump({model: [entry | stored]}))
    gate = ("--threshold", "none", "--reference", "reference.yaml")
    assert passkey("one", *gate, change=seventh(flipped)).code == 0
    assert passkey("five", *gate, change=lambda *args: flipped(*args) if args[0].calls <= 5 else args[2]).code == 1


def test_a_huge_grid_costs_only_its_slice_and_an_absurd_one_is_refused(scripted, little_memory):
    assert scripted("--samples", 10**9, "--stop", 5).code == 0
    assert scripted("--samples", 10**9).refused("20,000,000,000 examples")


def test_fail_fast_judges_a_large_run_a_bounded_number_of_times(scripted, monkeypatch):
    judged = []
    monkeypatch.setattr(
        "benchrunner.jobs.run.certain_failures", lambda *args: judged.append(1) or judging.certain_failures(*args)
    )
    monkeypatch.setattr("benchrunner.jobs.run.MOST_JUDGEMENTS", 10)
    assert scripted("--lengths", 256, "--samples", 20, "--fail-fast", "--threshold", 15, reply="no").code == 1
    assert len(judged) <= 11 and len(rows("run")) < 200


def test_a_resumed_run_sizes_the_engine_as_its_first_attempt_did(scripted, monkeypatch):
    scripted()
    write_rows(Path("run", PREDS), [row for row in rows("run") if row["length"] == 512])
    assert scripted().code == 0 and Scripted.longest[-2:] == [512, 512]


def test_an_engine_that_cannot_close_is_reported(scripted):
    result = scripted(close_fails=True)
    assert result.code == 0 and "did not close: OSError: planted fault" in result.err


def test_a_server_that_hangs_in_the_probe_or_withdraws_its_key_leaves_a_summary(cli, stub, tiny_model):
    def run(server):
        engine = ("--engine", "openai", "--base-url", server.url, "--model", tiny_model)
        result = cli("passkey", *engine, "--lengths", 256, "--stall-timeout", 2, "--out", "run", "--fresh")
        assert (result.code, result.err.count("benchrunner: ")) == (3, 1)
        return summary("run")["reasons"][0]

    assert "--stall-timeout" in run(stub(listing_seconds=4))
    server = stub()
    server.script = [lambda reply: None, 401]
    assert "HTTP 401" in run(server) and len(rows("run")) == 1
