"""A replica's ranks as a grid with named axes, and what ranks along one axis say to each other."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from benchrunner.engines.group import Group

NEVER = timedelta(days=7)  # a hang is the watchdog's to report, with the rank and example
MOST_UNRECEIVED = 4  # messages. A short pass then does not leave the next stage waiting


@dataclass(frozen=True)
class Axis:
    """The ranks along one axis, connected through torch.distributed. The default is an axis of one rank."""

    rank: int = 0
    size: int = 1
    team: Any = None  # the process group
    device: torch.device | None = None
    launched: Callable[[], None] = lambda: None
    sending: list[list[Any]] = field(default_factory=list)  # the transfers of each message that may be unfinished

    def share(self, count: int) -> int:
        """How many of `count` things this rank gets, if they are dealt out in turn."""
        return len(range(self.rank, count, self.size))

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        # A ring rounds after each rank's term. Two terms are rounded once in any dtype.
        total = (tensor.float() if self.size > 2 else tensor).contiguous()
        self.launched()
        dist.all_reduce(total, group=self.team)
        return total.to(tensor.dtype)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, along a new first dimension."""
        gathered = tensor.new_empty(self.size, *tensor.shape)
        self.launched()
        dist.all_gather(list(gathered), tensor.contiguous(), group=self.team)
        return gathered

    def send(self, value: Any, rank: int) -> None:
        """Sends any nest of tuples, lists and dicts. Only the outline is pickled: tensors go from device to device.

        It returns before the other rank has them, so that a stage can start on its next pass or prompt.
        """
        outline = pickle.dumps(tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), value))
        header = [torch.tensor([len(outline)]), torch.frombuffer(bytearray(outline), dtype=torch.uint8)]

        self.finish_sends(keep=MOST_UNRECEIVED - 1)
        # Copies, since the model may change a tensor in place while it is on its way.
        tensors = [
            leaf.to(self.device, copy=True, memory_format=torch.contiguous_format)
            for leaf in tree_leaves([header, value])
            if isinstance(leaf, torch.Tensor)
        ]
        self.sending.append([dist.isend(tensor, group=self.team, group_dst=rank) for tensor in tensors])

    def finish_sends(self, keep: int = 0) -> None:
        while len(self.sending) > keep:
            for transfer in self.sending.pop(0):
                transfer.wait()

    def receive(self, rank: int) -> Any:
        def receive_like(like: torch.Tensor) -> torch.Tensor:
            tensor = torch.empty(like.shape, dtype=like.dtype, device=self.device)
            dist.recv(tensor, group=self.team, group_src=rank)
            return tensor

        size = int(receive_like(torch.empty(1, dtype=torch.long)))
        outline = receive_like(torch.empty(size, dtype=torch.uint8)).cpu().numpy().tobytes()
        return tree_map_only(torch.Tensor, receive_like, pickle.loads(outline))


@dataclass(frozen=True)
class MpiAxis(Axis):
    """The only axis of a replica, for our TP or for CP. On a CPU their collectives are faster in MPI than in gloo."""

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.to("cpu", torch.float32).contiguous()
        self.team.all_reduce(total.numpy())
        return total.to(tensor)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        part, gathered = tensor.cpu().contiguous(), torch.empty(self.size, *tensor.shape, dtype=tensor.dtype)
        self.team.all_gather_bytes(*(buffer.flatten().view(torch.uint8).numpy() for buffer in (part, gathered)))
        return gathered.to(tensor.device)


@dataclass(frozen=True)
class Axes:
    """TP varies fastest and PP slowest, so that neighbouring ranks, which share a node, talk most."""

    pp: Axis = field(default_factory=Axis)
    cp: Axis = field(default_factory=Axis)
    tp: Axis = field(default_factory=Axis)


def connect(group: Group, backend: str, device: torch.device, pp: int = 1, cp: int = 1) -> Axes:
    """`backend` is "mpi", "gloo" or "nccl". The group's remaining factor is TP."""
    if backend == "mpi":
        only = MpiAxis(group.rank, group.size, group)
        return Axes(cp=only) if cp > 1 else Axes(tp=only)
    address, port, listener = group.rendezvous()
    held = {"master_listen_fd": listener.detach(), "wait_for_workers": False} if listener else {}
    store = dist.TCPStore(address, port, group.size, listener is not None, timedelta(minutes=5), **held)
    bound = {"device_id": device} if backend == "nccl" else {}
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=NEVER, **bound)
    grid = torch.arange(group.size).reshape(pp, cp, -1)

    def along(dim: int) -> Axis:
        size, team = grid.shape[dim], dist.group.WORLD
        if size == 1 and group.size > 1:
            return Axis()
        if size < group.size:
            team, _ = dist.new_subgroups_by_enumeration(grid.movedim(dim, -1).reshape(-1, size).tolist(), NEVER)
        # Stages make different numbers of collectives, so there the counts say nothing of who is behind.
        return Axis(dist.get_rank(team), size, team, device, group.launched if pp == 1 else lambda: None)

    return Axes(along(0), along(1), along(2))


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
