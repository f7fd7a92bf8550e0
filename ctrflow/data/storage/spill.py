"""Grouping more hashes than fit in memory, by way of files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from ctrflow.jit import jit
from ctrflow.threads import in_threads

R = TypeVar("R")

BUCKET_ROWS = 1 << 19
_PRESORTED_BITS = 18


class Spill:
    """Pairs of a 64-bit hash and a position (or any 63 bits), in a file, or *bucket*, per range of hashes."""

    def __init__(self, folder: Path, rows: int) -> None:
        """`rows` is about how many pairs there will be. `folder` is empty, and the caller removes it."""
        self._bits = bits = (rows // BUCKET_ROWS).bit_length()
        self._paths = [folder / str(number) for number in range(1 << bits)]

    def add(self, hashes: np.ndarray, positions: np.ndarray) -> None:
        """Appends pairs to their buckets."""
        pairs, ends = _by_bucket(hashes.astype(np.uint64), positions.astype(np.uint64), self._bits, 0)
        pieces = np.split(pairs, ends[:-1])
        for path, piece in zip(self._paths, pieces, strict=True):
            if len(piece):
                with path.open("ab") as file:
                    file.write(piece.data)

    def mapped_buckets(self) -> Iterator[np.ndarray]:
        """Yields each bucket as a memory-mapped [pairs, 2] array, with equal hashes in the order they came.

        Use this when one hash may have more pairs than fit in memory.
        """
        for path in filter(Path.exists, self._paths):
            yield np.memmap(path, np.uint64, "r").reshape(-1, 2)

    def buckets(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each bucket's hashes and positions, sorted by hash. Equal hashes keep their order."""
        return self.map(lambda hashes, positions: (hashes, positions))

    def map(self, function: Callable[[np.ndarray, np.ndarray], R]) -> Iterator[R]:
        """Yields `function` of each of the `buckets`, which threads sort and pass to it."""
        return in_threads(lambda mapped: function(*_sorted(mapped, self._bits)), self.mapped_buckets())


@jit(nogil=True)
def _by_bucket(
    hashes: np.ndarray, positions: np.ndarray, bits: int, skipped_bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [pairs, 2] in a stable order of some `bits` of their hashes, and where each group ends.

    Those bits are the highest after `skipped_bits`.
    """
    buckets = (hashes << np.uint64(skipped_bits) >> np.uint64(1) >> np.uint64(63 - bits)).astype(np.int64)
    sizes, pairs = np.zeros(1 << bits, np.int64), np.empty((len(hashes), 2), np.uint64)
    for bucket in buckets:
        sizes[bucket] += 1
    places = np.cumsum(sizes) - sizes
    for row, bucket in enumerate(buckets):
        pairs[places[bucket], 0], pairs[places[bucket], 1] = hashes[row], positions[row]
        places[bucket] += 1
    return pairs, places


def _sorted(mapped: np.ndarray, skipped_bits: int) -> tuple[np.ndarray, np.ndarray]:
    # NumPy's stable sort is several times as fast once the hashes are nearly in order.
    pairs, _ = _by_bucket(*np.array(mapped.T, order="C"), _PRESORTED_BITS, skipped_bits)
    pairs = pairs.take(np.argsort(pairs[:, 0], kind="stable"), axis=0)
    return pairs[:, 0].copy(), pairs[:, 1].astype(np.int64)
