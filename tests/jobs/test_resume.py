import json
import os
import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.support import ROOT, manifest, rows, summary

PREDS = Path("run/preds_passkey.jsonl")


def test_a_torn_line_and_a_fault_lose_nothing(scripted, monkeypatch):
    scripted("--out", "unbroken")
    with monkeypatch.context() as patch:
        patch.setenv("SCRIPTED_FAULT", "raise 0 8")
        assert scripted().code == 3
    assert len(rows("run")) == 7
    PREDS.write_bytes(PREDS.read_bytes()[:-30])
    result = scripted("--json")
    assert (result.code, result.json["examples"]) == (0, {"generated": 34, "resumed": 6})
    assert rows("run") == rows("unbroken")
    assert len(manifest("run")["earlier"]) == 1


def test_an_example_that_the_engine_failed_runs_again(scripted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SCRIPTED_FAULT", "error 0 40")
        assert scripted().code == 3
    assert scripted("--json").json["examples"] == {"generated": 1, "resumed": 39}


def test_a_finished_run_reruns_without_the_model_and_takes_a_new_gate(scripted, monkeypatch):
    assert scripted(sees=300).code == 1
    monkeypatch.setenv("SCRIPTED_FAULT", "raise 0 0")
    result = scripted("--threshold", 10, sees=300)
    assert result.code == 0 and "no model is loaded" in result.out
    assert summary("run")["examples"] == {"generated": 0, "resumed": 40}


def test_more_samples_extend_a_run_and_fewer_are_refused(scripted):
    scripted("--samples", 1)
    first = rows("run")
    assert scripted("--samples", 2, "--json").json["examples"] == {"generated": 20, "resumed": 20}
    assert rows("run")[:20] == first
    assert scripted("--samples", 1).refused("--samples", "--fresh")


@pytest.mark.parametrize(
    ("flags", "field"),
    [
        (["--seed", 1], "seed (0 -> 1)"),
        (["--dtype", "float16"], "dtype"),
        (["--chat", "off"], "chat_template"),
        (["--max-new-tokens", 9], "passkey.max_new_tokens"),
        (["--lengths", 256], "passkey.lengths"),
        (["--depths", 50], "passkey.depths"),
        (["--batch-size", 2], "batch_size"),
        (["--engine-arg", "sees=9"], "engine_args"),
        (["--tokenizer", "openai-community/gpt2"], "tokenizer"),
        (["number_string"], "tasks"),
    ],
)
def test_another_setting_is_refused_by_name_and_takes_no_old_verdict(scripted, flags, field):
    scripted()
    before = PREDS.read_bytes()
    assert scripted(*flags).refused(field, "--fresh")
    assert PREDS.read_bytes() == before
    assert not Path("run/summary.json").exists()
    assert scripted("--json").json["examples"]["generated"] == 0


def test_another_engine_version_is_refused(scripted, monkeypatch):
    scripted()
    monkeypatch.setenv("SCRIPTED_VERSION", "2")
    assert scripted().refused("engine_version (1 -> 2)")


def test_weights_changed_in_place_are_refused_and_fresh_keeps_the_old_records(cli, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    command = ("passkey", "--model", model, "--lengths", 200, "--depths", 50, "--threshold", "none")
    assert cli(*command).code == 0
    (folder,) = Path("results").iterdir()
    before, weights = rows(folder), model / "model.safetensors"
    stat = weights.stat()
    with weights.open("r+b") as file:
        file.seek(stat.st_size // 2)
        file.write(bytes(4))
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert cli(*command).refused("weights (", "--fresh")
    assert cli(*command, "--fresh", "--json").json["examples"] == {"generated": 2, "resumed": 0}
    assert rows(folder / "old-1") == before and summary(folder / "old-1")["verdict"] == "measured"


def test_unidentified_weights_resume_only_when_vouched_for(scripted, monkeypatch):
    assert scripted(anonymous=True).code == 0
    assert scripted("--resume", "--json", anonymous=True).json["examples"]["resumed"] == 40
    with monkeypatch.context() as patch:
        patch.setenv("SCRIPTED_FAULT", "raise 0 5")
        assert scripted(anonymous=True).code == 3  # a finished run is moved aside, not replayed
    assert len(rows("run/old-1")) == 40
    assert scripted(anonymous=True).refused("--resume", "--fresh")
    assert scripted("--resume", "--json", anonymous=True).json["examples"]["resumed"] == 4


def test_a_folder_of_someone_elses_predictions_is_left_alone(scripted):
    PREDS.parent.mkdir()
    PREDS.write_text('{"id": 0, "prediction": "x"}\n')
    assert scripted().refused("no manifest.json")
    assert PREDS.read_text() == '{"id": 0, "prediction": "x"}\n'


def test_a_newer_format_is_refused(scripted):
    scripted()
    Path("run/manifest.json").write_text(json.dumps(manifest("run") | {"format": 99}))
    assert scripted().refused("format 99")


def test_a_format_1_folder_still_resumes(cli):
    shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    stored = rows("run")
    assert cli(*manifest("run")["command"][1:]).refused("engine_code", "--resume")
    result = cli(*manifest("run")["command"][1:], "--resume", "--json")
    assert result.json["examples"] == {"generated": 0, "resumed": len(stored)}
    then = summary(ROOT / "tests/fixtures/format-1")["tasks"]["passkey"]["by_length"]
    assert result.json["tasks"]["passkey"]["by_length"] == {
        length: part | {"interval": pytest.approx(part["interval"], abs=1e-9)} for length, part in then.items()
    }
    assert rows("run") == stored


def test_no_secret_reaches_the_folder(scripted):
    scripted("--engine-arg", "api_key=sk-very-secret", "--engine-arg", "url=http://me:hunter22@localhost/?sig=abc123")
    stored = "".join(path.read_text() for path in Path("run").iterdir())
    assert "api_key" in stored
    assert not any(secret in stored for secret in ("sk-very-secret", "hunter22", "abc123"))


def test_a_run_from_before_its_model_could_reuse_prefixes_or_batch_resumes(cli, tiny_model):
    flags = ("passkey", "--model", tiny_model, "--lengths", 200, "--depths", 50, "--threshold", "none", "--out", "run")
    assert cli(*flags).code == 0
    assert cli(*flags, "--no-prefix-reuse").refused("prefix_reuse")
    stored = json.loads(Path("run/manifest.json").read_text())
    assert cli(*flags, "--batch-size", 2).refused("batch_size")
    stored["identity"] |= {"prefix_reuse": False, "batch_size": 1}
    Path("run/manifest.json").write_text(json.dumps(stored))
    assert cli(*flags, "--json").json["examples"] == {"generated": 0, "resumed": 2}
