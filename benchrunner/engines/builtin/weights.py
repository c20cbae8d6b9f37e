"""Building a stock model from one rank's slices of a checkpoint. The rest of the checkpoint is never read."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from benchrunner.engines.builtin.parallel.shards import Shard
from benchrunner.errors import UsageError
from benchrunner.models import hub

EVERYTHING = slice(None)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load_shard(model: Any, folder: Path, shard: Shard, like: torch.Tensor, heartbeat: Callable[[], None]) -> None:
    """Fills a model that has only shapes with this rank's slices, in the dtype and on the device of `like`."""
    config = model.config
    shapes = {name: tuple(value.shape) for name, value in model.named_parameters(remove_duplicate=False)}
    head_dim = next(module.head_dim for module in model.modules() if hasattr(module, "q_proj"))
    state = {}
    for name, shape, source in tensors(folder):
        name = name if name in shapes else f"model.{name}"
        if name not in shapes:
            continue
        if shape != shapes[name]:
            raise UsageError(f"{name} in {folder} has the shape {shape}, but config.json implies {shapes[name]}.")
        part = source[_index(name, shard, head_dim)]
        state[name] = torch.empty(part.shape, dtype=like.dtype, device=like.device)
        state[name].copy_(part)
        if name.endswith(("o_proj.bias", "down_proj.bias")) and shard.heads.start > 0:
            state[name].zero_()  # the all-reduce must add the bias only once
        heartbeat()
    # As in transformers, a tied head that the checkpoint stores with other values keeps them.
    stored = [state[name] for name in (EMBEDDING, HEAD) if name in state]
    if config.tie_word_embeddings and stored and torch.equal(stored[0], stored[-1]):
        state[EMBEDDING] = state[HEAD] = stored[0]
    if missing := sorted(shapes.keys() - state.keys()):
        raise missing_weights(folder, missing)
    for name, value in state.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(value, requires_grad=False))
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(like.device)
    model.eval()


def missing_weights(folder: Path, names: list[str]) -> UsageError:
    return UsageError(f"{folder} lacks {len(names)} of the model's tensors, such as {names[0]}.")


def tensors(folder: Path) -> Iterator[tuple[str, tuple[int, ...], Any]]:
    """Each tensor's name, shape, and something that reads just the slice asked of it."""
    for path in hub.weight_files(folder):
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    source = file.get_slice(name)
                    yield name, tuple(source.get_shape()), source
        else:
            for name, tensor in torch.load(path, map_location="cpu", mmap=True, weights_only=True).items():
                yield name, tuple(tensor.shape), tensor


def _index(name: str, shard: Shard, head_dim: int) -> tuple[slice, ...]:
    def part(span: range, width: int = 1) -> slice:
        return slice(span.start * width, span.stop * width)

    queries, keys, mlp = part(shard.heads, head_dim), part(shard.kv_heads, head_dim), part(shard.mlp)
    rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "gate_proj": mlp, "up_proj": mlp}
    rows |= {"embed_tokens": part(shard.vocab), "lm_head": part(shard.vocab)}
    columns = {"o_proj": queries, "down_proj": mlp}
    module, kind = name.split(".")[-2:]
    if module in columns and kind == "weight":
        return EVERYTHING, columns[module]
    return (rows.get(module, EVERYTHING),)
