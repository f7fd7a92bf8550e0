"""The size of the host's memory, huge pages, and memory-mapping .npy files. This module is private."""

import math
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

_MIN_HUGE = 32 << 20  # bytes from which an array gets huge pages
_MIN_HUGE_ZEROS = 4 << 20  # the same for a new array, as NumPy has it for `np.empty`
_HUGE_STEP = 16 << 20  # bytes that one call turns into huge pages
_MADV_COLLAPSE = 25  # Linux's advice to do that at once, which Python's mmap does not name


def host_bytes() -> int:
    """Returns the machine's memory in bytes, or its container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def mapped(path: Path) -> np.ndarray:
    """Maps a .npy file for random reads, without write access.

    A large array gets huge pages where Linux allows, since each read would otherwise also wait for the page
    tables.
    """
    rows = np.load(path, mmap_mode="r")
    if _MIN_HUGE <= rows.nbytes <= host_bytes() // 2 and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            rows.base.madvise(mmap.MADV_HUGEPAGE)  # for pages that are yet to be read
        for start in range(0, rows.nbytes, _HUGE_STEP):  # in steps, since each call holds the GIL
            with suppress(OSError):
                rows.base.madvise(_MADV_COLLAPSE, start, _HUGE_STEP)
    return np.asarray(rows)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns what `np.zeros` does, with huge pages for a large array where Linux allows.

    Those are several times as fast to write for the first time. Rows take no memory until they are written.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _MIN_HUGE_ZEROS or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def new_mapped(path: Path, shape: tuple[int, ...], dtype: type) -> np.memmap:
    """Creates a .npy file, and maps it for writing.

    The disk space is reserved at once, since on a full disk a write to a mapping kills the process by a
    signal.
    """
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)  # noqa: TID251
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array
