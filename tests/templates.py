"""Chat templates that treat thinking in the ways that published ones do."""


def template(reply="{{ m.content }}", start="", question="{{ m.content }}"):
    """`reply` writes a finished assistant turn, and `start` ends the generation prompt."""
    turns = "{% if m.role == 'assistant' %}" + reply + "{% else %}" + question + "{% endif %}"
    return (
        "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>" + turns + "</s>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + start + "{% endif %}"
    )


def with_thought(before, after, otherwise=""):
    thought = before + "{{ m.reasoning_content }}" + after
    return "{% if m.reasoning_content %}" + thought + "{% else %}" + otherwise + "{% endif %}{{ m.content }}"


PLAIN = template()
ALWAYS_OPENS = template(start="<think>\n")
SWITCHED = template(
    with_thought("<think>\n", "\n</think>\n\n", otherwise="<think>\n\n</think>\n\n"),
    "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}",
)
# <unk> and <|system|> are special tokens, which decoding usually drops.
CHANNELS = template(
    "{% if m.thinking %}<unk>analysis<|system|>{{ m.thinking }}<|assistant|>{% endif %}"
    "<unk>final<|system|>{{ m.content }}"
)
