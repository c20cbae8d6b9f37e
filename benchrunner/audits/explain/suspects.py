"""The kinds of fault that the reference can imitate, each with the values at which it is first tried."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchrunner.engines.builtin.faults import InjectedFault
from benchrunner.models import architectures, configs

CACHE_FORMATS = {
    "float8_e4m3fn": "fp8 (e4m3)",
    "float8_e5m2": "fp8 (e5m2)",
    "int8": "int8",
    "int4": "int4",
    "int4_blocks": "int4, in blocks of 32",
}
WINDOW_LAYERS = {(0, 1): "all layers", (0, 2): "even layers", (1, 2): "odd layers"}
WINDOW_FIELDS = {"sliding window": "sliding_window", "attention chunk": "attention_chunk_size"}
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
    config: Callable[[Any], dict[str, Any]] = (
        lambda _: {}
    )  # at a given value: overrides that the reference is loaded with


def suspects(config: Any, clean: int, longest: int, audited: int) -> Iterator[SuspectedFault]:
    """`clean` is a prompt size up to which nothing is wrong, `longest` the farthest position to explain, and
    `audited` the farthest of all.
    """
    thresholds = {name: tokens for name, tokens in architectures.thresholds(config).items() if tokens < longest}
    for name, field in WINDOW_FIELDS.items():
        if name in thresholds:
            yield _ignored(f"its {name} of {thresholds[name]:,} tokens", {field: audited + 1})
    if configs.rope(config)["rope_type"] == "longrope":
        yield _of_longrope(configs.rope(config))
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


def _ignored(window: str, config: dict[str, Any]) -> SuspectedFault:
    advice = ". Check that it reads that field of the config, and that its attention kernel takes a window"
    return SuspectedFault(
        "window", lambda _: InjectedFault(), lambda _: f"{window} were ignored", advice, [None], config=lambda _: config
    )


def _of_longrope(rope: dict[str, Any]) -> SuspectedFault:
    short, long = rope["short_factor"], rope["long_factor"]
    factors = {
        "LongRoPE took its long factors at every length": (long, long),
        "LongRoPE took its short factors at every length": (short, short),
        "LongRoPE's short and long factors were swapped": (long, short),
        "the keys that it held kept LongRoPE's short factors after the switch": (short, long),
    }
    return SuspectedFault(
        "rope_scale",
        lambda setting: InjectedFault(keeps_keys=factors[setting] == (short, long)),
        str,
        ". Check how it chooses between the two",
        list(factors),
        config=lambda setting: dict(
            zip(("rope_parameters.short_factor", "rope_parameters.long_factor"), factors[setting], strict=True)
        ),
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
