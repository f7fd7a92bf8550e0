"""A growing hash table that numbers 64-bit hashes from 0, in the order in which they first came."""

import numpy as np

from ctrflow.jit import jit
from ctrflow.memory_maps import zeros
from ctrflow.pointers import prefetch

ABSENT = -1  # the number of a hash that is not in the index
_AHEAD = 16  # a search is prefetched this many hashes before its turn


class HashIndex:
    """Numbers distinct hashes, so that other arrays can hold a row for each."""

    def __init__(self, hashes: np.ndarray | None = None) -> None:
        """Starts with these distinct uint64 hashes, numbered in order."""
        self._slots, self._hashes, self._size = np.full(16, ABSENT, np.int32), np.empty(8, np.uint64), 0
        if hashes is not None:
            self.add(hashes)

    def __len__(self) -> int:
        return self._size

    @property
    def hashes(self) -> np.ndarray:
        """The hash that has each number."""
        return self._hashes[: self._size]

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """Returns the int32 number of each hash, or ABSENT."""
        return np.asarray(_number(hashes, self._slots, self._hashes, ABSENT)[0])

    def add(self, hashes: np.ndarray) -> np.ndarray:
        """Returns the int32 number of each hash. A new hash gets the next free number."""
        most = self._size + len(hashes)
        self._hashes = with_room(self._hashes, most)
        if 3 * most > 2 * len(self._slots):
            self._slots = np.full(1 << (2 * most).bit_length(), ABSENT, np.int32)
            _number(self.hashes.copy(), self._slots, self._hashes, 0)
        numbers, self._size = _number(np.array(hashes), self._slots, self._hashes, self._size)
        return np.asarray(numbers)


def with_room(array: np.ndarray, rows: int) -> np.ndarray:
    """Returns `array` if it has this many rows, and otherwise a longer copy whose new rows are zeros."""
    if rows <= len(array):
        return array
    longer = zeros((2 * rows, *array.shape[1:]), array.dtype)  # rows take no memory until they are written
    longer[: len(array)] = array
    return longer


@jit(inline="always")
def _home(hashed: np.uint64, slots: int) -> int:
    """Returns the slot at which the search for a hash starts. `slots` is a power of two."""
    return int(np.int64(hashed * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32))) & (slots - 1)


@jit(nogil=True)
def _number(wanted: np.ndarray, slots: np.ndarray, hashes: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """Returns the number of each wanted hash, and the new size. With a `size` of ABSENT, none is added."""
    numbers = np.empty(len(wanted), np.int32)
    slots_at, hashes_at = np.int64(slots.ctypes.data), np.int64(hashes.ctypes.data)
    for turn in range(len(wanted)):
        if turn + 2 * _AHEAD < len(wanted):
            prefetch(slots_at + 4 * _home(wanted[turn + 2 * _AHEAD], len(slots)))
            prefetch(hashes_at + 8 * slots[_home(wanted[turn + _AHEAD], len(slots))])
        slot = _home(wanted[turn], len(slots))
        while slots[slot] != ABSENT and hashes[slots[slot]] != wanted[turn]:
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] == ABSENT and size != ABSENT:
            slots[slot], hashes[size] = size, wanted[turn]
            size += 1
        numbers[turn] = slots[slot]
    return numbers, size
