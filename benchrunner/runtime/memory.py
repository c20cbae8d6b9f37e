"""What a job will cost, known before it is queued or loaded, and the refusal of one that cannot fit."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import psutil

from benchrunner import log
from benchrunner.errors import UsageError
from benchrunner.runtime.workload import Workload
from benchrunner.settings.engine import EngineSettings
from benchrunner.store.summary import Cost

if TYPE_CHECKING:
    from benchrunner.runtime.costs import Costs
    from benchrunner.runtime.mpi.world import World

ESTIMATED = ("transformers", "vllm", "trtllm", "lmdeploy")
SAVES_MEMORY = re.compile("quant|kv_cache|offload")  # in the name of an --engine-arg
OVERRIDE = "If you know that it fits, give a larger --gpu-memory."
Job = Literal["cuda", "cpu"] | None  # the device of a batch job, which runs on other hosts than this one


class DoesNotFit(UsageError):
    """A refusal that must end the job, even for a caller that goes on when there is no estimate."""


def estimate(
    settings: EngineSettings,
    workload: Workload,
    requests: Iterable[tuple[int, int, int]] = (),
    job: Job = None,
) -> Cost | None:
    """A job's cost, or None if it cannot be estimated. Raises DoesNotFit if it exceeds a GPU's memory.

    Each request is a prompt's tokens, how many of them must be computed, and the reply's budget.
    """
    costs = _costs(settings, job == "cuda")
    if costs is None:
        return None
    memory = costs.memory(settings.layout, workload)
    limit = settings.gpu_memory or None
    if not limit and not job:
        limit = _smallest_gpu(settings)
    if limit and memory.total > limit:
        message = (
            f"At {workload.longest} tokens in {costs.dtype}, a rank needs {gib(memory.total)} "
            f"({gib(memory.weights)} of weights and {gib(memory.cache)} of cache), and a GPU has {gib(limit)}."
        )
        if not costs.is_ours and any(map(SAVES_MEMORY.search, settings.args)):
            log.warn(f"warning: {message} That leaves out what your --engine-args save.")
        else:
            raise DoesNotFit(f"{message} {_cure(costs, settings, workload, limit)} {OVERRIDE}")
    operations = sum(costs.operations(*request) for request in requests)
    return memory.changed(limit=limit, operations=operations or None)


def check(settings: EngineSettings, workload: Workload) -> None:
    if workload.longest and (settings.gpu_memory or (settings.name in ESTIMATED and _smallest_gpu(settings))):
        estimate(settings, workload)


def free(device: str, world: "World", is_shared: bool) -> int:
    """What a rank may use. `is_shared` says that another process may be holding some of the GPUs' memory."""
    on_this_host = sum(place.node == world.place.node for place in world.places)
    if device == "cpu":
        return min([psutil.virtual_memory().available, *_cgroup_room()]) // on_this_host
    import torch

    gpus = range(min(torch.cuda.device_count(), on_this_host))
    if not gpus:
        raise UsageError(f"--device cuda: torch {torch.__version__} sees no GPU.")
    if is_shared:
        return min(torch.cuda.mem_get_info(index)[0] for index in gpus)
    return min(torch.cuda.get_device_properties(index).total_memory for index in gpus)


def _cgroup_room() -> Iterator[int]:
    """What is left under each limit that Slurm or a container has set, which the host's own figures do not show."""
    used, root = psutil.Process().memory_info().rss, Path("/sys/fs/cgroup")
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group, file = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such controller, or "max"
                    yield int((root / controllers / folder / file).read_text()) - used


def sentences(cost: Cost) -> list[str]:
    parts = f"{gib(cost.weights)} of weights, {gib(cost.cache)} of cache and {gib(cost.activations)} of activations"
    fit = f"It fits in {gib(cost.limit)}." if cost.limit else "--gpu-memory checks that it fits."
    lines = [f"Memory on each rank, in {cost.dtype}: about {gib(cost.total)}, which is {parts}. {fit}"]
    if cost.spans:
        disk = f", and keeps about {gib(cost.disk)} of hidden states on disk" if cost.disk else ""
        lines.append(
            f"It is streamed in {cost.spans} spans. Each rank reads {gib(cost.bytes_read or 0)} of weights{disk}."
        )
    if cost.operations:
        lines.append(f"Arithmetic: about {cost.operations / 1e12:,.1f} TFLOP in all.")
    return lines


def gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def _costs(settings: EngineSettings, gpu: bool) -> "Costs | None":
    """None for a server, a built engine or a plug-in, whose memory the config does not tell."""
    why = f"the {settings.name} engine's memory cannot be estimated"
    if settings.name in ESTIMATED:
        from benchrunner.runtime.costs import Costs

        expects_gpu = gpu or bool(settings.gpu_memory) or settings.name != "transformers"
        try:
            costs = Costs(settings, expects_gpu)
            if len(costs.layers) >= settings.layout.pp:
                return costs
        except (UsageError, AttributeError, LookupError, TypeError, ValueError) as error:
            why = f"this model's memory cannot be estimated ({str(error).rstrip('.')})"
    if settings.gpu_memory:
        raise DoesNotFit(f"--gpu-memory: {why}. Leave it out.")
    return None


def _smallest_gpu(settings: EngineSettings) -> int | None:
    if settings.device == "cpu":
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    return min(torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))


def _cure(costs: "Costs", settings: EngineSettings, workload: Workload, limit: int) -> str:
    now, alone = settings.layout, replace(workload, held=0)
    if costs.memory(now, alone).total <= limit:
        return "Use a smaller --batch-size, such as 1."
    if costs.memory(now, replace(alone, forks=0)).total <= limit:
        return "Use --no-prefix-reuse and --batch-size 1, which keep no copies of its windows and states."
    for layout in costs.layouts(max(now.ranks, now.tp * now.pp * now.cp)):
        needed = costs.memory(layout, alone).total
        if needed <= limit:
            sizes = {"tp": layout.tp, "pp": layout.pp, "cp": layout.cp}
            flags = " ".join(f"--{axis} {size}" for axis, size in sizes.items() if size > 1 or axis == "tp")
            return f"On {layout.ranks} GPUs, {flags} needs {gib(needed)}."
    return "No layout fits. Use shorter --lengths."
