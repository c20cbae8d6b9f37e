"""The kinds of fault that the reference can imitate, each with the values at which it is first tried."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchrunner.engines.builtin.faults import InjectedFault
from benchrunner.models import configs

CACHE_FORMATS = {
    "float8_e4m3fn": "fp8 (e4m3)",
    "float8_e5m2": "fp8 (e5m2)",
    "int8": "int8",
    "int4": "int4",
    "int4_blocks": "int4, in blocks of 32",
}
WINDOW_LAYERS = {(0, 1): "all layers", (0, 2): "even layers", (1, 2): "odd layers"}
SMALLEST_WINDOW = 32


@dataclass(frozen=True)
class SuspectedFault:
    kind: str
    injected: Callable[[Any], InjectedFault]  # at a given value
    setting: Callable[[Any], str]  # in a few words
    advice: str  # what follows those words in the sentence
    guesses: Sequence[Any]
    bounds: Sequence[float] = ()  # for a value that is fitted between the guesses: its limits, and the config's value
    is_integer: bool = False


def suspects(config: Any, clean: int, longest: int) -> Iterator[SuspectedFault]:
    """`clean` is a prompt size up to which nothing is wrong, and `longest` the farthest position to explain."""
    yield from _of_rope(configs.rope(config), config.get_text_config())
    yield SuspectedFault(
        "attention_scale",
        lambda factor: InjectedFault(attention_scale=factor),
        "its attention scores were multiplied by {:g}".format,
        ". Check the softmax scale and the head size that it is taken from",
        (0.5, 0.8, 1.25, 2),
        (0.05, 1, 16),
    )
    powers_of_two = [2**exponent for exponent in range(longest.bit_length())]
    if windows := [size for size in powers_of_two if size >= max(SMALLEST_WINDOW, clean / 2)]:
        yield from (_window(layers, windows, longest) for layers in WINDOW_LAYERS)
    yield SuspectedFault(
        "cache_precision",
        lambda name: InjectedFault(cache_format=name),
        lambda name: f"its keys and values were stored as {CACHE_FORMATS[name]}",
        ". Check the cache's dtype, or gate a cache that is meant to be so with --max-kl",
        list(CACHE_FORMATS),
    )
    yield SuspectedFault(
        "decode_position",
        lambda guess: InjectedFault(decode_shift=guess[0], decode_from=guess[1]),
        lambda guess: f"the positions of its decode steps were off by {guess[0]:+}",
        ". Check the position that a new token is given",
        # An engine takes the prompt's last token in its prefill, or as its first decode step.
        [(shift, start) for shift in (1, -1) for start in (0, -1)],
    )


def _window(layers: tuple[int, int], guesses: Sequence[int], longest: int) -> SuspectedFault:
    return SuspectedFault(
        "window",
        lambda tokens: InjectedFault(window=int(tokens), window_layers=layers),
        lambda tokens: f"{WINDOW_LAYERS[layers]} saw only the last {int(tokens):,} tokens",
        ". Check its sliding window",
        guesses,
        (guesses[0] / 2, longest + 1),
        is_integer=True,
    )


def _of_rope(rope: dict[str, Any], text: Any) -> Iterator[SuspectedFault]:
    if not (base := rope.get("rope_theta") or getattr(text, "rope_theta", None)):
        return
    yield SuspectedFault(
        "rope_base",
        lambda value: InjectedFault(config=(("rope_parameters.rope_theta", float(value)),)),
        "rope_theta were {:,.0f}".format,
        f"; the config says {base:,.0f}",
        [base * factor for factor in (0.01, 0.1, 0.5, 2, 10)],
        (base / 1000, base, base * 1000),
    )
    if not (factor := rope.get("factor")):
        yield SuspectedFault(
            "rope_scale",
            lambda value: InjectedFault(rope_scale=value),
            "RoPE were scaled by a factor of {:g}".format,
            "; the config has no scaling",
            (0.5, 0.8, 1.25, 2, 4, 8),
            (0.1, 1, 64),
        )
        return
    yield SuspectedFault(
        "rope_scale",
        lambda value: InjectedFault(config=(("rope_parameters.factor", float(value)),)),
        "RoPE were scaled by a factor of {:g}".format,
        f"; the config says {factor:g}",
        sorted({1, max(factor / 2, 1), factor * 2} - {factor}),  # a factor of 1 is an engine that ignores the scaling
        (1, factor, factor * 16),
    )
