"""Tokenizers that come without a tokenizer.json. mistral-common's package holds one of each kind."""

import json
import shutil
from pathlib import Path

import pytest

from benchrunner.errors import UsageError
from benchrunner.models import tokenizer
from benchrunner.models.tokenizer import PROBE, Tokenizer


def folder_with(tmp_path, source, name, model_type):
    library = pytest.importorskip("mistral_common")
    shutil.copy(Path(library.__file__).parent / "data" / source, tmp_path / name)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    return str(tmp_path)


def test_a_tekken_chat_has_the_tokens_that_its_own_library_gives(tmp_path):
    pytest.importorskip("transformers.integrations.mistral.tokenizer")
    tokenizer = Tokenizer.load(folder_with(tmp_path, "tekken_240718.json", "tekken.json", "mistral"))
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    messages = [{"role": "user", "content": PROBE + "end"}]
    theirs = MistralTokenizer.from_file(tmp_path / "tekken.json").encode_chat_completion(
        ChatCompletionRequest(messages=messages)
    )
    assert tokenizer.encode(tokenizer.chat(messages)).ids.tolist() == theirs.tokens
    assert tokenizer.leading_ids == [1]


def test_a_tokenizer_json_is_used_whether_or_not_a_tekken_file_is_beside_it(tmp_path, tiny_model, tokenizers):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    tokenizer = Tokenizer.load(folder_with(tmp_path, "tekken_240718.json", "tekken.json", "mistral"))
    assert tokenizer.encode("The pass key").ids == tokenizers["tiny"].encode("The pass key").ids


def test_a_sentencepiece_file_alone_gives_its_own_tokens(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = folder_with(tmp_path, "tokenizer.model.v1", "tokenizer.model", "llama")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    tokenizer, text = Tokenizer.load(folder), "The pass key is 71432.\nWhat is it?"
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert (tokenizer.leading_ids, tokenizer.encode(text).ids.tolist()) == ([1], theirs.encode(text))


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "find_spec", lambda name: None)
    (tmp_path / "tokenizer.model").write_bytes(b"unreadable")
    with pytest.raises(UsageError, match="pip install sentencepiece protobuf"):
        Tokenizer.load(str(tmp_path))
