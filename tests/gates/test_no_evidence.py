"""Scores that stand as published, but that no pass can rest on."""

from pathlib import Path

import pytest

from tests.support import rows, summary, write_rows

FIVE = ("--lengths", 512, "--depth-steps", 5, "--samples", 1)


@pytest.mark.parametrize(("tail", "code"), [("!" * 50, 4), (" the" * 30, 4), ("...", 0), (". Remember it!", 0)])
def test_a_reply_that_collapses_after_its_key_is_no_pass(cli, stub, tiny_model, tail, code):
    def go_on(reply):
        reply["choices"][0]["text"] = reply["choices"][0]["text"].rstrip(".") + tail
        del reply["usage"]["completion_tokens"]

    engine = ("--engine", "openai", "--base-url", stub(always=go_on).url, "--model", tiny_model)
    assert cli("passkey", *engine, *FIVE, "--max-new-tokens", 100, "--out", "run").code == code
    assert summary("run")["tasks"]["passkey"]["score"] == 100


def test_repeated_predictions_without_ids_are_no_pass(cli):
    right = [{"prediction": f" {71432 + 977 * n}.", "ground_truth": str(71432 + 977 * n)} for n in range(10)]
    file = write_rows(Path("preds_passkey.jsonl"), [{"prediction": " no", "ground_truth": "55555"}, *right * 20])
    result = cli("score", file, "--threshold", 99)
    assert result.code == 4 and "repeat an earlier one" in result.out
    assert cli("score", write_rows(file, right), "--threshold", 99).code == 0


@pytest.mark.parametrize(
    ("name", "entries", "code"),
    [
        ("refs", "- accuracy: 100", 4),
        ("refs", "- {accuracy: 60, threshold: 20}\n- {task: passkey, length: 512, accuracy: 100, threshold: 95}", 1),
        ("refs", "- {accuracy: 60, threshold: 20}", 0),
        *((name, "- {accuracy: 60, threshold: 20}", 4) for name in ("refs_128k", "passkey128K", "refs-131072")),
        ("smol_135m_2026", "- {accuracy: 60, threshold: 20}", 0),
    ],
)
def test_a_reference_passes_only_what_it_can_tell_apart(scripted, tiny_model, name, entries, code):
    Path(f"{name}.yaml").write_text(f"{tiny_model}:\n{entries}\n")
    assert scripted(*FIVE, "--threshold", "none", "--reference", f"{name}.yaml", sees=300).code == code
    assert sum(row["score"] for row in rows("run")) == 3


def test_labels_that_repeat_by_nature_pass(cli):
    labels = [{"prediction": f"The review is {word}.", "ground_truth": word} for word in ("positive", "negative") * 15]
    assert cli("score", write_rows(Path("mine.jsonl"), labels), "--scorer", "whole_word", "--threshold", 90).code == 0
