"""Making the loaded model compute as an engine with a known kind of fault would."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AttentionInterface

from benchrunner.models import configs


@dataclass(frozen=True)
class Alteration:
    """The defaults change nothing."""

    config: tuple[tuple[str, Any], ...] = ()  # overrides of the RoPE parameters
    rope_scale: float = 1.0  # positions are divided by it
    attention_scale: float = 1.0
    window: int | None = None
    window_layers: tuple[int, int] = (0, 1)  # the first layer that has the window, and the step to the next
    cache_format: str | None = None  # a float8 type of torch, "int8", "int4" or "int4_blocks"
    decode_shift: int = 0  # added to the positions of decode steps
    decode_from: int = 0  # where those start, counted from the first new token


@contextmanager
def applied(engine: Any, change: Alteration, prompt_tokens: Callable[[], int]) -> Iterator[None]:
    """`prompt_tokens` gives the size of the prompt that is being scored."""
    model = engine.runner.model

    def shift(module: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if (positions := options.get("position_ids")) is not None:
            decoding = positions >= prompt_tokens() + change.decode_from
            options = options | {"position_ids": positions + change.decode_shift * decoding}
        return args, options

    with ExitStack() as undo:
        engine.runner.forget()
        undo.callback(engine.runner.forget)
        if change.decode_shift:
            undo.callback(model.register_forward_pre_hook(shift, with_kwargs=True).remove)
        if change.config or change.rope_scale != 1:
            for module, name, value in list(_rope_fields(engine, change)):
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)
        name = model.config.get_text_config()._attn_implementation
        if name.startswith("benchrunner"):  # a model's own attention is left alone, and so explains nothing
            attend = AttentionInterface()[name]
            undo.callback(AttentionInterface.register, name, attend)
            AttentionInterface.register(name, _altered(attend, change))
        yield


def _rope_fields(engine: Any, change: Alteration) -> Iterator[tuple[Any, str, Any]]:
    """The new frequencies and scaling of each rotary module, which transformers works out from the config."""
    settings = replace(engine.settings, config={**engine.settings.config, **dict(change.config)})
    config = configs.load_config(engine.folder, settings).get_text_config()
    for module in engine.runner.model.modules():
        names = [name for name, buffer in module.named_buffers(recurse=False) if name.endswith("inv_freq")]
        if names and hasattr(module, "config") and module.config.model_type == config.model_type:
            new = type(module)(config)
            for name in names:
                yield module, name, (getattr(new, name) / change.rope_scale).to(getattr(module, name))
            yield from ((module, name, value) for name, value in vars(new).items() if "attention_scaling" in name)


def _altered(attend: Callable[..., Any], change: Alteration) -> Callable[..., Any]:
    first, step = change.window_layers

    def forward(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> Any:
        if change.cache_format:
            key, value = (_quantized(tensor, change.cache_format) for tensor in (key, value))
        if change.window and getattr(module, "layer_idx", 0) % step == first:
            if "work" in options:  # the split runner's attention holds the earlier keys itself
                options["sliding_window"] = min(options.get("sliding_window") or change.window, change.window)
            else:
                new, total = query.shape[2], key.shape[2]
                band = query.new_ones(1, 1, new, total, dtype=torch.bool).tril(total - new)
                band = band.triu(total - new - change.window + 1)
                attention_mask = band if attention_mask is None else attention_mask & band
        if change.attention_scale != 1:
            options["scaling"] = change.attention_scale * (options.get("scaling") or query.shape[-1] ** -0.5)
        return attend(module, query, key, value, attention_mask, **options)

    return forward


def _quantized(tensor: torch.Tensor, kind: str) -> torch.Tensor:
    """Floats have no scale, as in vLLM's default. Integers have one for each head and token, or for 32 values."""
    if kind.startswith("float8"):
        dtype = getattr(torch, kind)
        return tensor.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).to(tensor.dtype)
    bits, _, blocked = kind.removeprefix("int").partition("_")
    levels, width = 2 ** (int(bits) - 1), tensor.shape[-1]
    groups = tensor.float().unflatten(-1, (-1, 32 if blocked and width % 32 == 0 else width))
    largest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    # llama.cpp's q4_0 gives the lowest level to the largest value, whatever its sign.
    step = largest / -levels if kind == "int4_blocks" else largest.abs() / (levels - 1)
    step = torch.where(step == 0, 1, step)
    return ((groups / step).round().clamp(-levels, levels - 1) * step).flatten(-2).to(tensor.dtype)
