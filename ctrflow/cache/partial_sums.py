"""Addressing stored sums, and rewriting bags to use them."""

import math
from pathlib import Path
from typing import Any, Self

import numba
import numpy as np
from safetensors.numpy import load_file, save_file

from ctrflow.cache.merge import MAX_CLUSTER, merge_clusters

MAX_FITTED_BAG = 2048  # longer bags are cut into pieces for fitting, whose cost is quadratic in bag length


class PartialSumCache:
    """Stores sums of rows that occur together, so that pooling a bag reads fewer rows.

    >>> indices, offsets = np.array([0, 1, 1, 0, 2]), np.array([0, 2, 5])
    >>> cache = PartialSumCache.fit(indices, offsets, rows=3)
    >>> cache.extend(np.array([[1.0], [10.0], [100.0]])).ravel().tolist()
    [1.0, 10.0, 100.0, 11.0]
    >>> [array.tolist() for array in cache.rewrite(indices, offsets)]
    [[3, 3, 2], [0, 1, 3]]

    Sums are the same. For a mean, divide by the bag's length before rewriting.
    """

    def __init__(self, rows: int, members: np.ndarray, sizes: np.ndarray) -> None:
        """Private; use `fit`. `members` lists each cluster's items in turn; `sizes` says how many."""
        self._rows, self._members, self._sizes = rows, members, sizes
        sums = 2**sizes - 1 - sizes
        self._extra_rows = int(sums.sum())
        self._first_sum = rows + np.cumsum(sums) - sums
        self._first_member = np.cumsum(sizes) - sizes
        self._cluster = np.full(rows, -1, np.int32)
        self._cluster[members] = np.repeat(np.arange(len(sizes)), sizes)
        self._bit = np.zeros(rows, np.uint8)
        self._bit[members] = 1 << (np.arange(len(members)) - np.repeat(self._first_member, sizes))

    @classmethod
    def fit(cls, indices: np.ndarray, offsets: np.ndarray, rows: int, budget: float = 1.0) -> Self:
        """Cluster the items of these bags, for at most `budget * rows` extra rows."""
        if not 0 <= budget < math.inf:
            raise ValueError(f"The budget is a share of the table's rows, from 0 up, not {budget}.")
        indices, offsets = _checked(indices, offsets, rows)
        # Only items that occur are clustered, so the work does not grow with the table.
        items, indices = np.unique(indices, return_inverse=True)
        cluster = merge_clusters(*_as_sets(indices, offsets, len(items)), len(items), int(budget * rows))
        sizes = np.bincount(cluster)
        order = np.argsort(cluster, kind="stable")
        return cls(rows, items[order[sizes[cluster[order]] > 1]], sizes[sizes > 1])

    @property
    def extra_rows(self) -> int:
        return self._extra_rows

    def extend(self, weight: Any) -> np.ndarray:
        """[rows, dim] -> [rows + extra_rows, dim]: the rows, then the sums. Redo it when weights change."""
        weight = np.asarray(weight.detach().cpu() if hasattr(weight, "detach") else weight)
        if weight.ndim != 2 or len(weight) != self._rows:
            raise ValueError(
                f"The cache is for a table of {self._rows} rows, not one of shape {weight.shape}."
            )
        table = np.empty((self._rows + self._extra_rows, weight.shape[1]), weight.dtype)
        table[: self._rows] = weight
        for size in np.unique(self._sizes):
            masks = np.array([mask for mask in range(1 << size) if mask.bit_count() > 1])
            subsets = (masks[:, None] >> np.arange(size) & 1).astype(np.float64)  # [sums, members]
            chosen = self._sizes == size
            members = self._members[self._first_member[chosen, None] + np.arange(size)]
            table[self._first_sum[chosen, None] + np.arange(len(masks))] = subsets @ weight[members]
        return table

    def rewrite(self, indices: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bags of no more ids, into the extended table, with the same sums."""
        indices, offsets = _checked(indices, offsets, self._rows)
        return _rewrite(indices, offsets, self._cluster, self._bit, self._first_sum)

    def _save(self, path: Path) -> None:
        save_file({"rows": np.array([self._rows]), "members": self._members, "sizes": self._sizes}, path)

    @classmethod
    def _load(cls, path: Path) -> Self:
        arrays = load_file(path)
        return cls(int(arrays["rows"][0]), arrays["members"], arrays["sizes"])


def _checked(indices: np.ndarray, offsets: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Compiled code checks no bounds, so nothing reaches it unchecked."""
    indices, offsets = np.asarray(indices), np.asarray(offsets)
    if any(array.ndim != 1 or (array.size and array.dtype.kind not in "iu") for array in (indices, offsets)):
        raise TypeError("Indices and offsets must be 1-D arrays of integers.")
    indices, offsets = np.ascontiguousarray(indices, np.int64), np.ascontiguousarray(offsets, np.int64)
    if (
        len(offsets) == 0
        or offsets[0] != 0
        or offsets[-1] != len(indices)
        or (offsets[1:] < offsets[:-1]).any()
    ):
        raise ValueError("Offsets must start at 0, never fall, and end at the number of indices.")
    if len(outside := indices[(indices < 0) | (indices >= rows)]):
        raise IndexError(f"Id {outside[0]} is outside a table of {rows} rows.")
    return indices, offsets


def _as_sets(indices: np.ndarray, offsets: np.ndarray, items: int) -> tuple[np.ndarray, np.ndarray]:
    """The same bags without repeats, and with none longer than MAX_FITTED_BAG."""
    position = np.arange(len(indices)) - np.repeat(offsets[:-1], np.diff(offsets))
    piece = np.cumsum(position % MAX_FITTED_BAG == 0) - 1
    piece, item = np.divmod(np.unique(piece * items + indices), max(items, 1))
    return item.astype(np.int32), np.concatenate([[0], np.cumsum(np.bincount(piece))])


# A cluster's sums are stored in the order of their bit masks, leaving out masks of fewer than two bits.
_SUM_OF_MASK = np.array([mask - 1 - mask.bit_length() for mask in range(1 << MAX_CLUSTER)])


@numba.njit(cache=True, nogil=True)
def _rewrite(
    indices: np.ndarray,
    offsets: np.ndarray,
    cluster_of: np.ndarray,
    bit_of: np.ndarray,
    first_sum: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    out, out_offsets = np.empty_like(indices), np.zeros_like(offsets)
    masks = np.empty(len(indices), np.uint8)  # the members summed in each written id
    slot_of = np.full(len(first_sum), -1)  # where each cluster was last written
    written = 0
    for bag in range(len(offsets) - 1):
        for item in indices[offsets[bag] : offsets[bag + 1]]:
            cluster, bit = cluster_of[item], bit_of[item]
            slot = slot_of[cluster] if cluster >= 0 else -1
            is_open = slot >= out_offsets[bag]
            if is_open and not masks[slot] & bit:
                masks[slot] |= bit
                out[slot] = first_sum[cluster] + _SUM_OF_MASK[masks[slot]]
                continue
            if cluster >= 0 and not is_open:  # otherwise a repeat, which is read by itself
                slot_of[cluster], masks[written] = written, bit
            out[written] = item
            written += 1
        out_offsets[bag + 1] = written
    return out[:written], out_offsets
