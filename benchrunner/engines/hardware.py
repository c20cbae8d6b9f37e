"""Choosing the device and dtype."""

from typing import Any

import torch

from benchrunner.engines import allocator
from benchrunner.engines.group import Group, assign_gpus
from benchrunner.errors import UsageError


def device_kind(asked: str) -> str:
    return ("cuda" if torch.cuda.is_available() else "cpu") if asked == "auto" else asked


def fast_dtype(asked: str, device: str, config: Any) -> str:
    if asked != "auto":
        return asked
    if device == "cpu":
        return "bfloat16" if _has_bfloat16_gemm() else "float32"
    old_gpu = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "float16" if old_gpu or getattr(config, "dtype", None) == torch.float16 else "bfloat16"


def _has_bfloat16_gemm() -> bool:
    """Without these instructions a bfloat16 GEMM is emulated, several times slower than float32."""
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return native and torch.cpu._is_amx_tile_supported()


def claim(kind: str, group: Group) -> torch.device:
    """Sets up this rank's device and threads. Collective over the host."""
    torch.set_num_threads(group.place.threads)
    if kind == "cpu":
        allocator.keep_freed()
        allocator.limit_kept_kernels()
        return torch.device("cpu")
    index = assigned_gpu(group)
    if index is None:
        raise UsageError(f"--device cuda: torch {torch.__version__} sees no GPU on {group.place.host}.")
    torch.cuda.set_device(index)
    choose_cuda_kernels()
    return torch.device("cuda", index)


def choose_cuda_kernels() -> None:
    # cuDNN's attention plans anew for each key length, so torch must not choose it for decode steps.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # NVIDIA's images turn on TF32, whose GEMMs are about a thousand times coarser than float32's.
    torch.set_float32_matmul_precision("highest")


def assigned_gpu(group: Group) -> int | None:
    """This rank's GPU, by its index among those it sees; None on a host without any. Collective over the host."""
    seen = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    visible = group.host_all_gather(seen)
    return assign_gpus(visible)[group.place.local_rank] if any(visible) else None
