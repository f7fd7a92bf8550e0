"""Bags as fitting sees them: sets of items.

An item is an id that occurs in the bags. Items are numbered from the commonest down.
"""

from typing import NamedTuple

import numpy as np

from ctrflow.jit import jit

MAX_ROWS = MAX_IDS = 1 << 30  # rows and sums together are numbered in 32 bits


class Postings(NamedTuple):
    """An inverted index: item `i` is in the bags `bags[starts[i] : starts[i + 1]]`, in ascending order."""

    bags: np.ndarray  # int32
    starts: np.ndarray  # int64


class ItemSets(NamedTuple):
    """Bags without repeats: bag `b` is `items[offsets[b] : offsets[b + 1]]`."""

    items: np.ndarray  # int32, ascending within a bag unless the bag was made by `blend`
    offsets: np.ndarray  # int64
    ids: np.ndarray  # each item's row in the table

    @classmethod
    def of(cls, indices: np.ndarray, offsets: np.ndarray, rows: int, first: int = 0) -> "ItemSets":
        """Build the sets from valid bags of a table's ids. Repeats are left out, as are ids below `first`."""
        counts = tally(indices, np.zeros(rows, np.int32))
        ids = (first + np.flatnonzero(counts[first:])).astype(np.int32)
        ids = ids[np.argsort(-counts[ids], kind="stable")]
        starts = np.append(0, np.cumsum(counts[ids], dtype=np.int64))
        item_of = np.full(rows, -1, np.int32)
        item_of[ids] = np.arange(len(ids))
        # Transposing twice sorts every bag, in linear time.
        bags, ends = np.empty(starts[-1], np.int32), starts[:-1].copy()
        lengths = _transpose(item_of[indices], offsets[:-1], offsets[1:], ends, bags)
        offsets = np.append(0, np.cumsum(lengths))
        items = np.empty(offsets[-1], np.int32)
        _transpose(bags, starts[:-1], ends, offsets[:-1].copy(), items)
        return cls(items, offsets, ids)

    @property
    def lengths(self) -> np.ndarray:
        """[bags]: the number of items in each bag."""
        return np.diff(self.offsets)

    def postings(self) -> Postings:
        """The bags that each item is in."""
        starts = np.append(0, np.cumsum(tally(self.items, np.zeros(len(self.ids), np.int32)), dtype=np.int64))
        bags = np.empty(len(self.items), np.int32)
        _transpose(self.items, self.offsets[:-1], self.offsets[1:], starts[:-1].copy(), bags)
        return Postings(bags, starts)

    def where(self, is_kept: np.ndarray) -> "ItemSets":
        """The bags for which `is_kept` [bags] is true. Items keep their numbers."""
        lengths = self.lengths
        offsets = np.append(0, np.cumsum(lengths[is_kept]))
        return ItemSets(self.items[np.repeat(is_kept, lengths)], offsets, self.ids)

    def cut(self, longest: int) -> "ItemSets":
        """Split bags of over `longest` items into several, each of items that are about equally common."""
        pieces = -(-self.lengths // longest)
        piece = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        starts = np.repeat(self.offsets[:-1], pieces) + piece * longest
        return ItemSets(self.items, np.append(starts, len(self.items)), self.ids)


def check_bags(indices: np.ndarray, offsets: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Raise unless these are valid bags of a table of `rows` rows. Returns int32 ids and int64 offsets.

    Compiled code checks no bounds, so a user's bags must pass through here first.
    """
    indices, offsets = np.asarray(indices), np.asarray(offsets)
    if any(array.ndim != 1 or (array.size and array.dtype.kind not in "iu") for array in (indices, offsets)):
        raise TypeError("Indices and offsets must be 1-D arrays of integers.")
    if len(indices) > MAX_IDS:
        raise ValueError(f"One call takes at most {MAX_IDS:,} ids, not {len(indices):,}. Pass fewer bags.")
    offsets = np.require(offsets, np.int64, ["C", "W"])
    if (
        len(offsets) == 0
        or offsets[0] != 0
        or offsets[-1] != len(indices)
        or (offsets[1:] < offsets[:-1]).any()
    ):
        raise ValueError("Offsets must start at 0, never fall, and end at the number of indices.")
    if len(indices) and not 0 <= indices.min() <= indices.max() < rows:
        place = np.argmax((indices < 0) | (indices >= rows))
        bag = np.searchsorted(offsets, place, "right") - 1
        raise IndexError(f"Id {indices[place]}, in bag {bag}, is outside a table of {rows} rows.")
    return np.require(indices, np.int32, ["C", "W"]), offsets


@jit(nogil=True)
def tally(ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Add 1 to `counts` for each id, and return `counts`. `np.bincount` would copy the ids to 64 bits."""
    for number in ids:
        counts[number] += 1
    return counts


@jit(nogil=True)
def _transpose(
    values: np.ndarray, starts: np.ndarray, stops: np.ndarray, ends: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Invert the lists `values[starts[n] : stops[n]]`: append `n` to the output list of each value in them.

    Output list `v` is written at `out[ends[v]]`, and `ends` advances. Negative and repeated values are
    skipped. Returns how many values each input list appended.
    """
    last, appended = np.zeros(len(ends), np.int32), np.zeros(len(starts), np.int64)
    for number in range(len(starts)):
        for at in range(starts[number], stops[number]):
            value = values[at]
            if value >= 0 and last[value] <= number:
                last[value], out[ends[value]] = number + 1, number
                ends[value] += 1
                appended[number] += 1
    return appended
