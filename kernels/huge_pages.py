"""Asking Linux to back a large CPU tensor with huge pages, as NumPy does for its arrays and torch does not.

A new tensor otherwise takes a page fault for every 4 kB, and a table's rows each miss the processor's cache
of page addresses.
"""

import ctypes
import mmap

from torch import Tensor

LEAST_BYTES = 4 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Return the contiguous `tensor`. Call this before its first write. The system is free to decline."""
    if (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.nbytes >= LEAST_BYTES
        and hasattr(mmap, "MADV_HUGEPAGE")
    ):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor
