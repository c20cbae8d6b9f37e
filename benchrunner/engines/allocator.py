"""What the process does with memory that it has freed. Left to itself, glibc keeps much of what loading needed."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
SMALL_BYTES, LARGE_BYTES = 128 << 10, 32 << 20  # the range in which glibc itself moves the second of these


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


def _return_freed() -> None:
    torch.cuda.empty_cache()
    with suppress(AttributeError):  # only glibc has this, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)


def _keep_blocks_below(size: int) -> None:
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, size)
        mallopt(M_TRIM_THRESHOLD, 2 * size)
