"""Limits on the memory that libraries keep after its use, which no estimate could foresee."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
SMALL_BYTES, LARGE_BYTES = 128 << 10, 32 << 20  # the range in which glibc itself moves the second of these
KEPT_KERNELS = 32  # more than one pass needs


@contextmanager
def loading() -> Iterator[None]:
    """Meanwhile freed tensors go back to the system."""
    _return_freed()
    _keep_blocks_below(SMALL_BYTES)
    try:
        yield
    finally:
        keep_freed()
        _return_freed()


def keep_freed() -> None:
    """Otherwise the activations of every pass would fault in new pages."""
    _keep_blocks_below(LARGE_BYTES)


def limit_kept_kernels() -> None:
    """oneDNN and its wrapper in torch would each keep 1024 kernels of about 1 MiB. Every size of pass needs its own."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))


def _return_freed() -> None:
    torch.cuda.empty_cache()
    with suppress(AttributeError):  # only glibc has this, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)


def _keep_blocks_below(size: int) -> None:
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, size)
        mallopt(M_TRIM_THRESHOLD, 2 * size)
