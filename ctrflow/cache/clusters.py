"""Disjoint clusters that store the sum of every subset, addressed by bit mask as in GRACE."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save_file

from ctrflow.jit import jit
from ctrflow.pointers import address, pointer, prefetch

MAX_CLUSTER = 8
MAX_SUMS = 1 << 28  # a place has 31 bits: 28 for the cluster's first sum, and 3 for the member
UNCLUSTERED = -1  # the place of an id that is in no cluster
_AHEAD = 96  # how many ids ahead to prefetch
_NEAR_ROWS = 1 << 16  # a table of up to this many rows has its places in a core's cache, with no prefetch
# Indexed by a cluster's mask so far: the members that get a read if they come next.
_GET_A_READ = np.array([mask or 255 for mask in range(256)], np.uint8)
# Indexed by its final mask: whether the mask has a sum, and how far that lies after the cluster's first sum.
_IS_SUM = np.array([mask.bit_count() > 1 for mask in range(256)], np.uint8)
_SUM = np.array([max(mask - 1 - mask.bit_length(), 0) for mask in range(256)], np.uint8) * _IS_SUM


def most_sums(budget: float, rows: int) -> int:
    """The number of sums that a budget allows, which is given as a share of a table's rows."""
    return int(min(budget * rows, MAX_SUMS))


class Clusters:
    """Disjoint clusters of a table's ids, and the rewriting of bags to read their sums.

    A cluster has a sum for each subset of two or more members, in the order of the subsets' bit masks. There
    are `sums` in all, and sum `n` has the id `rows + n`. `first_sum` and `first_member` say where each
    cluster starts. `places` [rows] has `first_sum << 3 | number in the cluster` for each id, or UNCLUSTERED.
    """

    def __init__(self, rows: int, members: np.ndarray, sizes: np.ndarray) -> None:
        """`members` lists the ids of one cluster after another, and `sizes` gives each cluster's size."""
        self.rows, self.members, self.sizes = rows, members.astype(np.int32), sizes.astype(np.int64)
        sums = 2**self.sizes - 1 - self.sizes
        self.sums, self.first_sum = int(sums.sum()), np.cumsum(sums) - sums
        self.first_member = np.cumsum(self.sizes) - self.sizes
        self.places = np.full(rows, UNCLUSTERED, np.int32)
        starts = np.repeat((self.first_sum << 3) - self.first_member, self.sizes)
        self.places[members] = starts + np.arange(len(members))
        # Each cluster's mask in the current bag. Threads share these, so rewriting must keep the GIL.
        self._masks = np.zeros(1 + self.sums, np.uint8)  # unclustered ids share the first

    @property
    def addresses(self) -> tuple[int, int, int]:
        """The `cache` argument of `rewrite_bag`. It is valid only while this object lives."""
        return address(self.places), address(self._masks) + 1, self.rows

    def terms(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sums in groups of one size: their numbers [n], and the ids that they add [n, size]."""
        for size in np.unique(self.sizes):
            first_sum, first_member = (
                some[self.sizes == size] for some in (self.first_sum, self.first_member)
            )
            for mask in range(1 << size):
                if len(bits := np.flatnonzero(mask >> np.arange(size) & 1)) > 1:
                    yield first_sum + int(_SUM[mask]), self.members[first_member[:, None] + bits]

    def rewrite(self, indices: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewrite valid int32 bags to read one id for each cluster. Returns the new ids and offsets."""
        indices = indices.copy()
        ends = _rewrite(indices, offsets, self.addresses, np.empty(2 * len(indices), np.int32), -1)
        return indices[: ends[-1]], ends

    def rewrite_in_place(self, indices: np.ndarray, offsets: np.ndarray, padding: int) -> None:
        """Rewrite bags where they are. Each keeps its length, and ends in a `padding` for each saved read."""
        _rewrite(indices, offsets, self.addresses, np.empty(2 * len(indices), np.int32), padding)

    def save(self, path: Path) -> None:
        """Write the members and sizes to a safetensors file."""
        arrays = {"rows": np.array([self.rows]), "members": self.members, "sizes": self.sizes.astype(np.int8)}
        save_file(arrays, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that `save` wrote."""
        arrays = load_file(path)
        return cls(int(arrays["rows"][0]), arrays["members"], arrays["sizes"])


@jit
def rewrite_bag(
    source: int, count: int, target: int, cache: tuple[int, int, int], scratch: int, ahead: int
) -> int:
    """Rewrite one bag of `count` ids to read one id for each cluster. Returns the number of reads.

    `cache` is `Clusters.addresses`. `source`, `target` and `scratch` are addresses of int32: the ids, the
    reads, which may overwrite the ids, and two words for each id. To prefetch places and masks, the loop
    reads up to `2 * ahead` ids past the bag's end.

    The first loop gives a read to each id that is the first of its cluster, or is a repeat. In the second
    loop the first id takes the cluster's mask and clears it, so a repeat finds none and is read by itself.
    UNCLUSTERED ids act as repeats of one member of a spare cluster. Lookup tables stand in for branches,
    which a processor could not predict, and which the compiler would make of any plain condition.
    """
    place_at, mask_at, rows = cache
    ids, out, place_of = pointer(source, np.int32), pointer(target, np.int32), pointer(place_at, np.int32)
    mask_of, pairs, reads = pointer(mask_at, np.uint8), pointer(scratch, np.int32), 0
    for at in range(count):
        if ahead:
            prefetch(place_at + 4 * ids[at + 2 * ahead])
            prefetch(mask_at + (place_of[ids[at + ahead]] >> 3))
        own = ids[at]
        place = place_of[own]
        first, member = place >> 3, place & 7
        mask = mask_of[first]
        mask_of[first], pairs[2 * reads], pairs[2 * reads + 1] = mask | 1 << member, own, first
        reads += (_GET_A_READ[mask] >> member) & 1
    for at in range(reads):
        first = pairs[2 * at + 1]
        mask, mask_of[first] = mask_of[first], 0
        is_sum = _IS_SUM[mask]
        out[at] = pairs[2 * at + is_sum] + is_sum * rows + _SUM[mask]  # the id itself, or its cluster's sum
    return reads


@jit
def _rewrite(
    indices: np.ndarray, offsets: np.ndarray, cache: tuple[int, int, int], scratch: np.ndarray, padding: int
) -> np.ndarray:
    """Rewrite all bags in place. With a negative `padding` they close up. Returns their new offsets."""
    ends, ids, room = (
        np.zeros(len(offsets), np.int64),
        np.int64(indices.ctypes.data),
        np.int64(scratch.ctypes.data),
    )
    for bag in range(len(offsets) - 1):
        start, stop = offsets[bag], offsets[bag + 1]
        ahead = min(_AHEAD, (len(indices) - stop) // 2) if cache[2] > _NEAR_ROWS else 0
        reads = rewrite_bag(ids + 4 * start, stop - start, ids + 4 * ends[bag], cache, room, ahead)
        ends[bag + 1] = ends[bag] + reads if padding < 0 else stop
        for at in range(np.uint64(start + reads), np.uint64(stop if padding >= 0 else 0)):
            indices[at] = padding
    return ends
