"""Tensor parallelism applied to a model that knows nothing of it: sums hooked onto its sliced modules."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from benchrunner.cluster.group import Group
from benchrunner.engines.builtin.shares import Share

Reduce = Callable[[torch.Tensor], torch.Tensor]
NEVER = timedelta(days=7)  # a hang is the stall watch's to report, with the rank and example


def connect(group: Group, backend: str, device: torch.device) -> Reduce:
    """The sum over the group's ranks, through "mpi", "gloo" or "nccl"."""
    if backend == "mpi":

        def through_mpi(tensor: torch.Tensor) -> torch.Tensor:
            total = tensor.to("cpu", torch.float32).contiguous()
            group.all_reduce(total.numpy())
            return total.to(tensor)

        return through_mpi

    address, port, listener = group.rendezvous()
    held = {"master_listen_fd": listener.detach(), "wait_for_workers": False} if listener else {}
    store = dist.TCPStore(address, port, group.size, listener is not None, timedelta(minutes=5), **held)
    bound = {"device_id": device} if backend == "nccl" else {}
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=NEVER, **bound)

    def through_torch(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.contiguous()
        group.launched()
        dist.all_reduce(tensor)
        return tensor

    return through_torch


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def hook_sums(model: Any, share: Share, reduce: Reduce) -> None:
    for layer in model.model.layers:
        for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
            projection.register_forward_hook(lambda module, args, output: reduce(output))
    model.model.embed_tokens = SplitEmbedding(model.model.embed_tokens.weight, share.vocab, reduce)
    # Each rank fills its own columns, so all end with the same logits, bit for bit, and choose the same token.
    padding = (share.vocab.start, model.config.vocab_size - share.vocab.stop)
    model.lm_head.register_forward_hook(lambda module, args, output: reduce(torch.nn.functional.pad(output, padding)))


class SplitEmbedding(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, rows: range, reduce: Reduce) -> None:
        super().__init__()
        self.weight, self.rows, self.reduce = weight, rows, reduce

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        local = ids - self.rows.start
        own = local.clamp(0, len(self.rows) - 1)
        return self.reduce(self.weight[own] * (own == local).unsqueeze(-1))
