"""Telling glibc's allocator when to keep freed memory. With another C library, nothing happens. Private."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # the parameters of mallopt(3)
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc cannot go back to adapting its thresholds, so these are the values that it reaches with large arrays.
_USUAL = {_MMAP_MAX: 65_536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


def release_freed_memory() -> None:
    """Gives the system back the freed memory that glibc holds for every thread."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Has freed memory reused during the block, and released after it.

    Otherwise each large array comes fresh from the system, and takes a page fault for every 4 kB. A CPU's
    training step, which makes and frees the same arrays each time, can spend half of its time on those.
    """
    _set(_KEEPING)
    try:
        yield
    finally:
        _set(_USUAL)
        release_freed_memory()


def _set(parameters: dict[int, int]) -> None:
    if _IS_GLIBC:
        for parameter, value in parameters.items():
            _LIBC.mallopt(parameter, value)
