"""Where a reply starts, and where its thought ends, under each kind of chat template."""

import copy

import pytest

from benchrunner.models.chat import Chat, Marks, Parts
from benchrunner.models.tokenizer import Tokenizer
from tests.templates import ALWAYS_OPENS, CHANNELS, PLAIN, SWITCHED, template, with_thought

QUESTION = [{"role": "user", "content": "Why?"}]
ASKED = "<s><|user|>Why?</s><|assistant|>"
ONLY_WHEN_OFF = template(start="{% if not enable_thinking %}<|part>thought\n<part|>{% endif %}")
THOUGHT_PARTS = template(
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "[MUSE]{{ m.content[0].thinking }}[/MUSE]{{ m.content[1].text }}{% endif %}"
)


@pytest.fixture
def chat(tokenizers):
    def make(source, thinking=False, **arguments):
        backend = copy.copy(tokenizers["tiny"].backend)
        backend.chat_template = source
        return Chat.of(Tokenizer(backend), thinking, arguments)

    return make


@pytest.mark.parametrize(
    ("source", "start"),
    [
        (ALWAYS_OPENS, "<think>\n\n</think>\n\n"),
        (template(start="[THINK]"), "[THINK][/THINK]"),
        (template(start="<|begin_of_thought|>"), ""),
        (template("{{ m.content.split('</muse>')[-1] }}", "<muse>"), "<muse></muse>"),
        (template("</think>{{ m.content }}", "<think>"), "</think>"),
        (template("<think></think>{{ m.content }}", "<think>\n"), "<think></think>"),
        (template(with_thought("Hmm:", "\nSo: "), "Hmm:"), "Hmm:\nSo: "),
        (CHANNELS, "<unk>final<|system|>"),
        (template("<unk>final<|system|>{{ m.content }}", "<unk>analysis<|system|>"), "<unk>final<|system|>"),
    ],
)
def test_the_reply_starts_where_a_final_answer_does(chat, source, start):
    assert chat(source).prompt_for_answer(QUESTION) == ASKED + start


@pytest.mark.parametrize(
    "source",
    [
        PLAIN,
        SWITCHED,
        ONLY_WHEN_OFF,
        template(" {{ m.content }}"),
        template(start="\n"),
        template(start="<reply>"),
        template("<think></think>\n{{ m.content }}", "<think></think>"),
        template("<think></think>{{ m.content }}"),
        template("{{ raise_exception('no replies') }}"),
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    ],
)
def test_a_template_that_already_starts_an_answer_keeps_its_prompt(chat, source):
    template = chat(source)
    rendered = template.tokenizer.backend.apply_chat_template(
        QUESTION, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert template.prompt_for_answer(QUESTION) == rendered


@pytest.mark.parametrize("part", ["part.text", "part['text'] + ''"])
def test_a_template_that_wants_content_parts_gets_them(chat, part):
    content = "{% for part in m.content %}{{ " + part + " }}{% endfor %}"
    assert chat(template(content, question=content)).prompt_for_answer(QUESTION) == ASKED


@pytest.mark.parametrize(
    ("source", "opens", "marks"),
    [
        (PLAIN, False, Marks()),
        (ALWAYS_OPENS, True, Marks("", "</think>")),
        (SWITCHED, False, Marks("<think>", "</think>")),
        (ONLY_WHEN_OFF, False, Marks("<|part>thought", "<part|>")),
        (THOUGHT_PARTS, False, Marks("[MUSE]", "[/MUSE]")),
        (CHANNELS, False, Marks("<unk>analysis<|system|>", "<unk>final<|system|>")),
    ],
)
def test_the_marks_of_a_thought_come_from_the_template(chat, source, opens, marks):
    template = chat(source, thinking=True)
    assert (template.opens_thought, template.marks) == (opens, marks)


def test_a_switch_that_is_named_thinking_is_turned_on_too(chat):
    source = template(start="{% if thinking %}<think>{% endif %}")
    assert chat(source, thinking=True).prompt(QUESTION) == ASKED + "<think>"
    assert chat(SWITCHED, thinking=True).variables == {"enable_thinking": True}


@pytest.mark.parametrize(
    ("reply", "opened", "parts"),
    [
        ("7", False, Parts("7", None)),
        ("7", True, Parts("", "7", unfinished=True)),
        ("6</think>7", True, Parts("7", "6")),
        ("[THINK]6[/THINK]7", False, Parts("7", "6")),
        ("<|begin_of_thought|>6<|end_of_thought|>7", False, Parts("7", "6")),
        ("<think>5</think><think>6", False, Parts("", "56", unfinished=True)),
    ],
)
def test_common_tags_are_known_without_a_template(reply, opened, parts):
    assert Marks().split(reply, opened) == parts
