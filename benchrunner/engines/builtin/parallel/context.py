"""CP's share of a prefill's GEMMs. The pool spreads the keys over the ranks, and Attention joins their results."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from benchrunner.engines.builtin.parallel.axes import Axis

FEWEST_TOKENS = 8  # for fewer, as in a decode step, the time goes to reading weights, which every rank must do


def share_out(layers: Any, axis: Axis, is_unchanged: Callable[[], bool]) -> None:
    """Collective. Each rank computes its share of the tokens in modules that treat them apart, if a trial allows."""
    hooks = [hook for module in _tokenwise(layers) for hook in _hooks(module, axis)]
    if not is_unchanged():
        for hook in hooks:
            hook.remove()


def _tokenwise(parent: Any) -> Iterator[Any]:
    """The outermost such modules, since each costs one collective."""
    for name, module in parent.named_children():
        is_experts = hasattr(module, "has_gate")  # as transformers marks its stacked experts
        is_mlp = type(module).__name__.endswith("MLP") and not hasattr(module, "experts")
        if name == "kv_b_proj":  # it expands the cached latents, of which each rank has other ones
            continue
        if is_experts or is_mlp or isinstance(module, torch.nn.Linear):
            yield module
        else:
            yield from _tokenwise(module)


def _hooks(module: Any, axis: Axis) -> tuple[Any, Any]:
    """The modules' tensors are all [..., tokens, width]."""
    tokens = 0

    def scatter(_: Any, args: Any, kwargs: Any) -> Any:
        nonlocal tokens
        tokens = args[0].shape[-2] if args and args[0].ndim > 1 else 0
        return tree_map_only(torch.Tensor, share_of_rows, (args, kwargs)) if tokens >= FEWEST_TOKENS else None

    def share_of_rows(tensor: torch.Tensor) -> torch.Tensor:
        each = math.ceil(tokens / axis.size)
        rows = tensor[..., axis.rank * each : (axis.rank + 1) * each, :]
        return pad(rows, (0, 0, 0, each - rows.shape[-2]))  # a collective needs equal shares

    def gather(_: Any, args: Any, output: Any) -> Any:
        return tree_map_only(torch.Tensor, all_rows, output) if tokens >= FEWEST_TOKENS else None

    def all_rows(tensor: torch.Tensor) -> torch.Tensor:
        return axis.all_gather(tensor).movedim(0, -3).flatten(-3, -2)[..., :tokens, :]

    return module.register_forward_pre_hook(scatter, with_kwargs=True), module.register_forward_hook(gather)
