"""The host's memory, and mapping an array's file into it for random reads. Private."""

import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

_MIN_HUGE, _HUGE_STEP, _MADV_COLLAPSE = 32 << 20, 16 << 20, 25


def host_bytes() -> int:
    """The machine's memory, or its container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def mapped(path: Path) -> np.ndarray:
    """In huge pages where Linux allows, or each read of a large array also waits for the page tables."""
    rows = np.load(path, mmap_mode="r")
    if _MIN_HUGE <= rows.nbytes <= host_bytes() // 2 and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            rows.base.madvise(mmap.MADV_HUGEPAGE)  # for pages that are yet to be read
        for start in range(0, rows.nbytes, _HUGE_STEP):  # in steps, since each holds the GIL
            with suppress(OSError):
                rows.base.madvise(_MADV_COLLAPSE, start, _HUGE_STEP)
    return np.asarray(rows)


def new_mapped(path: Path, shape: tuple[int, ...], dtype: type) -> np.memmap:
    """A writable .npy file. Its disk is claimed now, since a write to a mapping fails by a signal."""
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array
