"""Disjoint clusters that store the sum of every subset, addressed by bit mask as in GRACE."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numba
import numpy as np
from safetensors.numpy import load_file, save_file

from ctrflow.addresses import pointer, prefetch

MAX_CLUSTER = 8
MAX_SUMS = 1 << 28  # a place is 31 bits: the cluster's first sum, and three for the member
ALONE = -1  # the place of an id that is in no cluster
# A cluster's sums are stored in the order of their bit masks, leaving out masks of fewer than two bits.
_SUM_OF_MASK = np.array([mask - 1 - mask.bit_length() for mask in range(1 << MAX_CLUSTER)], np.int32)
# Looked up, since the compiler would turn a comparison into a branch. True is -1.
_IS_ANY, _IS_SUM = (np.array([-(mask.bit_count() > n) for mask in range(256)], np.int8) for n in (0, 1))
_AHEAD = 48  # ids, whose masks are being fetched. Places are fetched twice as far ahead


class Clusters:
    def __init__(self, rows: int, members: np.ndarray, sizes: np.ndarray) -> None:
        """`members` lists each cluster's ids in turn, and `sizes` says how many."""
        self.rows, self.members, self.sizes = rows, members.astype(np.int32), sizes.astype(np.int64)
        sums = 2**self.sizes - 1 - self.sizes
        self.sums, self.first_sum = int(sums.sum()), np.cumsum(sums) - sums
        self.first_member = np.cumsum(self.sizes) - self.sizes
        self.places = np.full(rows, ALONE, np.int32)
        starts = np.repeat((self.first_sum << 3) - self.first_member, self.sizes)
        self.places[members] = starts + np.arange(len(members))
        # Scratch, which is zero between bags. Threads share it, so whatever rewrites must keep the GIL.
        self.masks = np.zeros(self.sums + 1, np.uint8)

    def terms(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Groups of sums: their numbers [n], and the ids that each adds up [n, terms]."""
        for size in np.unique(self.sizes):
            first_sum, first_member = (
                some[self.sizes == size] for some in (self.first_sum, self.first_member)
            )
            for mask in range(1 << size):
                if len(bits := np.flatnonzero(mask >> np.arange(size) & 1)) > 1:
                    yield first_sum + _SUM_OF_MASK[mask], self.members[first_member[:, None] + bits]

    def rewrite(self, indices: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = indices.copy()
        ends = _rewrite(indices, offsets, self.places, self.masks, np.empty_like(indices), -1)
        return indices[: ends[-1]], ends

    def rewrite_in_place(self, indices: np.ndarray, offsets: np.ndarray, padding: int) -> None:
        """Each bag keeps its length, and ends in one `padding` for each read that is saved."""
        _rewrite(indices, offsets, self.places, self.masks, np.empty_like(indices), padding)

    def save(self, path: Path) -> None:
        arrays = {"rows": np.array([self.rows]), "members": self.members, "sizes": self.sizes.astype(np.int8)}
        save_file(arrays, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays = load_file(path)
        return cls(int(arrays["rows"][0]), arrays["members"], arrays["sizes"])


@numba.njit(inline="always")
def note(masks: int, place: int) -> int:
    """Adds an id to its cluster's mask. Returns its place, or ALONE for a repeat, which is read by itself."""
    mask_of = pointer(masks + 1, np.uint8)  # ids that are alone share the byte before
    mask = np.int64(mask_of[place >> 3])
    mask_of[place >> 3] = mask | 1 << (place & 7)
    return int(place | -(mask >> (place & 7) & 1))


@numba.njit(cache=True)
def write_reads(source: int, noted: int, count: int, target: int, masks: int, rows: int) -> int:
    """Writes a row for each cluster of a bag whose ids were noted, clears its mask, and returns the count.

    The addresses are of the ids, of what `note` gave, and of the reads, which may overwrite the ids. Nothing
    branches on whether an id is clustered or opens its cluster, which no processor can predict.
    """
    ids, out, places = pointer(source, np.int32), pointer(target, np.int32), pointer(noted, np.int32)
    mask_of, written = pointer(masks + 1, np.uint8), 0
    mask_of[-1] = 0
    for at in range(count):
        first, own = np.int64(places[at]) >> 3, np.int64(ids[at])
        mask, mask_of[first] = mask_of[first], 0
        out[written] = own + ((rows + first + _SUM_OF_MASK[mask] - own) & _IS_SUM[mask])
        written -= _IS_ANY[mask] | first >> 63
    return written


@numba.njit(cache=True)
def _rewrite(
    indices: np.ndarray,
    offsets: np.ndarray,
    places: np.ndarray,
    masks: np.ndarray,
    noted: np.ndarray,
    padding: int,
) -> np.ndarray:
    """In place. Without a `padding`, the bags move up, and their new offsets are returned."""
    ends, source, scratch = (
        np.zeros(len(offsets), np.int64),
        np.int64(indices.ctypes.data),
        np.int64(noted.ctypes.data),
    )
    place_at, mask_at = np.int64(places.ctypes.data), np.int64(masks.ctypes.data)
    place_of, out = pointer(place_at, np.int32), pointer(scratch, np.int32)
    for bag in range(len(offsets) - 1):
        start, stop = offsets[bag], offsets[bag + 1]
        ids, ahead = pointer(source + 4 * start, np.int32), min(_AHEAD, (len(indices) - stop) // 2)
        for at in range(stop - start):
            prefetch(place_at + 4 * ids[at + 2 * ahead])
            prefetch(mask_at + (place_of[ids[at + ahead]] >> 3))
            out[at] = note(mask_at, np.int64(place_of[ids[at]]))
        reads = write_reads(
            source + 4 * start, scratch, stop - start, source + 4 * ends[bag], mask_at, len(places)
        )
        ends[bag + 1] = ends[bag] + reads if padding < 0 else stop
        for at in range(reads, stop - start if padding >= 0 else 0):
            ids[at] = padding
    return ends
