import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchrunner.errors import UsageError
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.tasks import catalog
from benchrunner.tasks.generators.haystacks import haystack
from benchrunner.tasks.grid import Cell
from benchrunner.tasks.prompts import fitting
from benchrunner.tasks.prompts.builder import Builder
from benchrunner.tasks.prompts.fitting import truncate
from benchrunner.tasks.scoring.scorers import SCORERS
from tests import tiny
from tests.solvers import solve

RETRIEVAL = ("passkey", "number_string", "kv_retrieval")


def generate(tokenizer, name="passkey", length=1500, depth=50, seed=0, chat=True):
    task = catalog.load(name)
    builder = Builder(tokenizer, chat and bool(tokenizer.chat_template), task.max_new_tokens)
    source = haystack(task, seed, Cell(length, depth, 0))
    return builder, source, fitting.fit(builder, source, length - task.max_new_tokens)[0]


@pytest.mark.parametrize("name", RETRIEVAL)
@pytest.mark.parametrize("kind", ["smol", "gpt2", "tiny"])
@given(length=st.integers(350, 5000), depth=st.integers(0, 100), seed=st.integers(0, 10**6), chat=st.booleans())
def test_a_prompt_fills_its_length_and_holds_its_answer(tokenizers, name, kind, length, depth, seed, chat):
    tokenizer = tokenizers[kind]
    builder, source, prompt = generate(tokenizer, name, length, depth, seed, chat)
    text, room = tokenizer.decode(prompt.ids), length - prompt.max_new_tokens
    items = text.count('": "') - 1 if name == "kv_retrieval" else text.count(source.item(0).strip())
    assert builder.build(source.example(items)).ids == prompt.ids
    assert len(prompt.ids) <= room < len(builder.build(source.example(items + 1)).ids)

    assert solve(text) == prompt.answer
    (needle,) = prompt.needles
    assert prompt.answer in tokenizer.decode(prompt.ids[needle.start : needle.stop])
    assert prompt.answer not in tokenizer.decode(prompt.ids[: needle.start] + prompt.ids[needle.stop :])
    assert abs(prompt.needle_depth - depth) <= 100 / max(items, 1) + 1
    if name == "passkey":
        assert set(re.findall(r"\d{5,}", text)) == {prompt.answer} and len(prompt.answer) == 5
    scorer = SCORERS[catalog.load(name).scorer]
    assert (scorer.score(prompt.answer, prompt.answer), scorer.score("", prompt.answer)) == (1, 0)


@pytest.mark.parametrize(
    ("name", "version", "digest"),
    [
        ("passkey", 1, "81b1fd4c7f6a2c53"),
        ("number_string", 1, "e1ea825e28621b14"),
        ("kv_retrieval", 1, "d3b435c8912256f0"),
    ],
)
def test_a_task_version_always_gives_the_same_prompts(tokenizers, name, version, digest):
    assert (catalog.load(name).version, generate(tokenizers["smol"], name)[2].sha256[:16]) == (version, digest)


@pytest.mark.parametrize("template", [tiny.CHAT, tiny.CHAT.replace("{{ bos_token }}", ""), None])
def test_exactly_one_bos_whoever_writes_it(tmp_path, template):
    ids = generate(Tokenizer.load(str(tiny.save_tokenizer(tmp_path, template))))[2].ids
    assert ids[0] == 1 and ids.count(1) == 1


def test_no_bos_where_the_tokenizer_adds_none(tokenizers):
    assert 50256 not in generate(tokenizers["gpt2"])[2].ids


def test_the_chat_prompt_is_the_tokenizers_own_with_the_cue(tokenizers):
    tokenizer = tokenizers["smol"]
    example = haystack(catalog.load("passkey"), 0, Cell(512, 50, 0)).example(3)
    messages = [{"role": "user", "content": example.text}]
    text = tokenizer.backend.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert (
        Builder(tokenizer, True, 8).build(example).ids.tolist() == tokenizer.backend(text + "The pass key is").input_ids
    )


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day(tmp_path):
    tokenizer = Tokenizer.load(str(tiny.save_tokenizer(tmp_path, "{{ strftime_now('%Y-%m-%d') }}" + tiny.CHAT)))
    assert tokenizer.chat([{"role": "user", "content": "x"}]).startswith("2025-01-01")


def test_a_tokenizer_without_offsets_finds_the_same_needle(tokenizers):
    class Slow:
        is_fast = False

        def __call__(self, *args, **options):
            return tokenizers["gpt2"].backend(*args, **options)

        def __getattr__(self, name):
            return getattr(tokenizers["gpt2"].backend, name)

    assert generate(Tokenizer(Slow()))[2].needles == generate(tokenizers["gpt2"])[2].needles


@pytest.mark.parametrize(("side", "lost_at"), [("left", 0), ("middle", 50), ("right", 100)])
@pytest.mark.parametrize("depth", [0, 50, 100])
def test_truncation_cuts_only_the_context(tokenizers, side, lost_at, depth):
    whole = generate(tokenizers["smol"], depth=depth)[2]
    cut = truncate(whole, 1024, side)
    assert (len(cut.ids), cut.truncated) == (1024, len(whole.ids) - 1024)
    assert cut.ids[: cut.context.start] == whole.ids[: whole.context.start]
    assert cut.ids[cut.context.stop :] == whole.ids[whole.context.stop :]
    assert cut.evidence_lost == (depth == lost_at) == (whole.answer not in tokenizers["smol"].decode(cut.ids))


def test_truncation_never_eats_the_question(tokenizers):
    prompt = generate(tokenizers["smol"])[2]
    with pytest.raises(UsageError, match="template and question alone"):
        truncate(prompt, 20, "left")
