"""Audits of a tiny random model, with the faults of scripts/audit_faults.py planted in its engine."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from safetensors.torch import load_file, save_file

import benchrunner
from benchrunner import log
from benchrunner.audits.probes import short_prompts
from benchrunner.audits.reading import Reader
from benchrunner.errors import Interrupted, RunError
from benchrunner.models.configs import load_config
from benchrunner.settings.engine import EngineSettings
from benchrunner.types import Completion
from scripts.audit_faults import FAULTS
from tests import tiny, zoo
from tests.support import manifest, mpirun, rows, slow, summary

FAULTY = ("--engine", "scripts.audit_faults:Faulty")
QUICK = ["RoPE base halved"]
SLOW = [
    "the last cached block is lost on a cache hit",
    "RoPE scaled by 1.25 unasked",
    "attention scale for heads of 128",
    "a 300-token window",
    "fp8 (e5m2) KV cache",
    "positions off by one, only in decode",
    "positions are padded if the prompt's length is 37 modulo 128",
    "positions are padded in a batch",
    "one stale cache block",
    "one reply stops early",
]


@pytest.fixture
def audit(cli, tiny_model):
    return lambda *flags, model=tiny_model: cli("audit", "--model", model, "--lengths", 512, "--out", "run", *flags)


@pytest.fixture(scope="module")
def recorded(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("audit") / "run"
    result = benchrunner.audit(model=tiny_model, lengths=[512], dtype="bfloat16", record_only=True, out=out)
    assert result.verdict == "measured"
    return out


@pytest.fixture
def copy(recorded):
    return shutil.copytree(recorded, Path("run"))


def test_a_length_is_audited_for_about_three_prefills(recorded):
    replies = {row["id"]: row for row in rows(recorded / "replies.jsonl")}
    long = [probe["id"] for probe in manifest(recorded)["probes"] if probe["length"] == 512]
    assert max(len(reply["ids"]) for reply in replies.values()) == 256
    assert 512 < sum(replies[number]["computed_tokens"] for number in long if number in replies) < 4 * 512


def test_a_recording_is_judged_elsewhere_and_reported_in_every_format(cli, copy):
    result = cli("audit", copy, "--json")
    assert (result.code, result.json["audit"]["dtype"]) == (0, "bfloat16"), result.err
    found = result.json["audit"]["by_length"]["512"]
    assert 0 < found["drift"] < found["tolerance"] and found["kl"]["interval"][0] < found["kl"]["value"]
    assert cli("explain", copy, "--json").json["cause"] == {"kind": "unknown", "value": None, "layer": None}
    assert cli("report", copy, "--out", "a.html", "--out", "a.md", "--out", "a.xml").code == 0
    assert "drift by position" in Path("a.html").read_text() and "Reference model" in Path("a.md").read_text()
    assert len(ElementTree.parse("a.xml").findall("*/testcase")) >= 2
    original = ("--reference-model", manifest(copy)["engine"]["model"])
    assert [cli("audit", copy, *original, "--max-kl", limit).code for limit in (1e-7, 1)] == [1, 4]
    assert cli("audit", copy).code == 0

    replies = Path("run/replies.jsonl")
    replies.write_text("".join(replies.read_text().splitlines(keepends=True)[:-1]))
    assert benchrunner.load(copy).verdict == "invalid" and cli("audit", copy).code == 3


def test_it_resumes_after_a_torn_line_and_refuses_other_settings(audit, copy):
    replies = Path("run/replies.jsonl")
    whole = rows(replies)
    replies.write_bytes(replies.read_bytes()[:-2000])
    result = audit("--dtype", "bfloat16", "--record-only", "--json")
    assert 0 < result.json["examples"]["generated"] <= 16
    assert {row["id"] for row in rows(replies)} == {row["id"] for row in whole}
    assert audit("--dtype", "bfloat16", "--seed", 1).refused("seed")


@pytest.mark.parametrize("name", [*QUICK, *(slow(name) for name in SLOW)])
def test_a_fault_is_caught_and_named(cli, audit, monkeypatch, name):
    monkeypatch.setenv("PLANTED", name)
    assert audit(*FAULTY).code == 1
    result, fault = cli("explain", "run", "--json"), FAULTS[name]
    value = 5000 if fault.kind == "rope_base" else fault.value  # the tiny model's base is 10,000
    assert (result.code, result.json["cause"]["kind"]) == (1, fault.kind), result.err
    assert result.json["cause"]["value"] == (value and pytest.approx(value, rel=0.05))
    request = json.loads(Path("run/request.json").read_text())
    assert request["request"]["prompt"] and (bool(request["send_first"]) or fault.kind != "prefix_cache")
    assert result.json["explanation"]["sentence"].split(".")[0].split(";")[0] in Path("run/report.html").read_text()


@pytest.mark.system
def test_every_long_phase_says_how_far_it_has_come(cli, audit, monkeypatch):
    monkeypatch.setattr(log, "QUIET_S", 0.002)
    monkeypatch.setattr(short_prompts, "PERIOD", 8)
    monkeypatch.setenv("PLANTED", QUICK[0])
    said = audit(*FAULTY, "--dtype", "bfloat16", "--lengths", 256, "--json").err + cli("explain", "run", "--json").err
    estimates = re.findall(r"\[ *(\d+)%\] ([^:]+): [\d:]+ elapsed", said)
    under_way = {phase for percent, phase in estimates if 0 < int(percent) < 100}
    assert under_way == {
        "recording the audit",
        "trying the suspects",
        "replaying in float32",
        "replaying in bfloat16",
        "proving the cause",
    }


@pytest.mark.system
def test_a_failed_comparison_of_two_checkpoints_is_traced_to_its_tensor(cli, tiny_model):
    name, weights = "model.layers.1.mlp.down_proj.weight", load_file(tiny_model / "model.safetensors")
    shutil.copytree(tiny_model, "broken")
    save_file(weights | {name: 0.5 * weights[name]}, "broken/model.safetensors", {"format": "pt"})
    grid = ("passkey", "--lengths", 256, "--samples", 1, "--threshold", "none")
    cli(*grid, "--model", tiny_model, "--out", "trusted"), cli(*grid, "--model", "broken", "--out", "new")
    assert cli("compare", "trusted", "new", "--same").code == 1
    result = cli("explain", "new", "--json")
    assert result.json["cause"] == {"kind": "weights", "value": None, "layer": 1}, result.err
    assert result.json["explanation"]["tensors"] == {name: pytest.approx(0.5)}
    assert summary("new")["verdict"] == "measured"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lengths", 100], "at least 256"),
        (["--lengths", "2k"], "has 1024"),
        (["--reference-model", "./no"], "reference"),
    ],
)
def test_what_cannot_be_judged_is_refused_before_the_engine_loads(audit, flags, message):
    result = audit(*flags)
    assert result.refused(message) and "engine is ready" not in result.out


@pytest.mark.system
def test_the_replay_of_a_hybrid_runs_on_two_ranks(launch, tmp_path):
    model = tiny.save_tokenizer(zoo.build("qwen3_5", tmp_path / "model"))
    flags = ("--model", model, "--lengths", 256, "--out", "run", "--json")
    result = launch(mpirun(2), "audit", *flags, "--pp", 2).wait(400)
    assert (result.code, result.json["layout"]["pp"]) == (0, 2), result.err


def test_a_limit_that_was_tried_once_does_not_stick(copy, tiny_model):
    assert benchrunner.audit(copy, max_kl=5, reference_model=tiny_model).audit.max_kl == 5
    assert benchrunner.audit(copy).audit.max_kl is None


def test_a_checkpoint_is_not_its_own_original(audit, tiny_model):
    assert audit("--max-kl", 1, "--dtype", "bfloat16").refused("to itself")
    assert audit("--max-kl", 1, "--dtype", "float32", "--reference-model", tiny_model).refused("same weights")


def test_a_refused_or_stopped_explain_leaves_the_verdict(cli, audit, monkeypatch):
    monkeypatch.setenv("PLANTED", QUICK[0])
    assert audit(*FAULTY).code == 1
    assert cli("explain", "run", "--reference-model", "./nowhere").code == 2 and summary("run")["verdict"] == "fail"
    monkeypatch.setattr(
        "benchrunner.audits.explain.fitting.Fitter.fit", Mock(side_effect=Interrupted("stopped by SIGTERM"))
    )
    assert cli("explain", "run").code == 75 and summary("run")["verdict"] == "fail"


def test_a_reference_is_dequantized_or_refused(audit, tmp_path):
    model = tiny.save_tokenizer(zoo.build("qwen3+fp8", tmp_path / "model"))
    assert load_config(model, EngineSettings(dequantize=True)).quantization_config["dequantize"]
    (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    config = json.loads((model / "config.json").read_text())
    del config["quantization_config"]
    (model / "config.json").write_text(json.dumps(config))
    assert audit(model=model).refused("NVFP4", "--max-kl")


def test_a_checkpoint_that_changed_after_the_recording_is_not_blamed_on_the_engine(cli, copy):
    stored = manifest(copy)
    stored["identity"]["weights"] = "0" * 64
    (copy / "manifest.json").write_text(json.dumps(stored))
    assert cli("audit", copy).refused("has changed since")


def test_the_reader_knows_every_end_token_and_checks_the_text(tiny_model, tokenizers):
    shutil.copytree(tiny_model, "model")
    Path("model/generation_config.json").write_text('{"eos_token_id": [2, 70]}')
    reader = Reader(tokenizers["tiny"], EngineSettings(model="model"))
    assert reader.reply(0, "", Completion((80, 70, 81), "length"), 3).ran_on_at == 1
    assert not reader.reply(0, "", Completion((80, 70), "stop"), 3).end_unseen
    with pytest.raises(RunError, match="disagrees with its ids"):
        reader.reply(0, "", Completion((80, 81), "length", text="!!!!"), 2)
    assert reader.reply(0, "", Completion((), "length", text="a b c", pieces=("a", "b", "c")), 3).from_text


def test_a_character_that_came_as_one_piece_keeps_its_log_probability_on_its_last_token(smol, tokenizers):
    reader, face = Reader(tokenizers["smol"], EngineSettings(model=str(smol))), "\U0001f600"
    parts = tokenizers["smol"].count(face)
    done = Completion((), "length", f"a{face} b", (-1, -2, -3), pieces=("a", face, " b"))
    assert reader.reply(0, "", done, parts + 2).logprobs == [-1, *[None] * (parts - 1), -2, -3]


@pytest.mark.system
def test_dynamic_rope_agrees_with_itself_and_reaches_a_named_reference(audit, tiny_model):
    scaling = 'rope_scaling={"rope_type": "dynamic", "factor": 2.0}'
    flags = ("--config", scaling, "--reference-model", tiny_model, "--lengths", 1500, "--probes", 1)
    assert audit(*flags).refused("--reference-config")
    assert audit(*flags, "--reference-config", scaling).code == 0


@pytest.mark.system
def test_a_converted_copy_with_another_rope_base_is_not_blamed_on_its_weights(cli, audit, tmp_path):
    original = tiny.save_tokenizer(zoo.build("qwen3_moe", tmp_path / "original"))
    weights = shutil.copytree(original, Path("copy")) / "model.safetensors"
    save_file({name: value.bfloat16() for name, value in load_file(weights).items()}, weights, {"format": "pt"})
    assert audit("--reference-model", original, "--config", "rope_theta=500", model="copy").code == 1
    assert cli("explain", "run", "--json").json["cause"] == {"kind": "rope_base", "value": 500, "layer": None}
