"""Grouping more hashes than fit in memory, by way of files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from ctrflow.threads import in_threads

R = TypeVar("R")

BUCKET_ROWS = 1 << 19


class Spill:
    """Pairs of a 64-bit hash and a position (or any 63 bits), in a file, or *bucket*, per range of hashes."""

    def __init__(self, folder: Path, rows: int) -> None:
        """`rows` is about how many pairs there will be. `folder` is empty, and the caller removes it."""
        self._bits = bits = min((rows // BUCKET_ROWS).bit_length(), 16)
        self._paths = [folder / str(number) for number in range(1 << bits)]

    def add(self, hashes: np.ndarray, positions: np.ndarray) -> None:
        """Appends pairs to their buckets."""
        buckets = (hashes >> np.uint64(48) >> np.uint64(16 - self._bits)).astype(np.uint16)
        order = np.argsort(buckets, kind="stable")  # a radix sort, for so few bits
        pairs = np.stack([hashes, positions.astype(np.uint64)], axis=1).take(order, axis=0)
        pieces = np.split(pairs, np.searchsorted(buckets[order], np.arange(1, len(self._paths))))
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
        return in_threads(lambda mapped: function(*_sorted(mapped)), self.mapped_buckets())


def _sorted(mapped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pairs = np.array(mapped)
    pairs = pairs.take(np.argsort(pairs[:, 0], kind="stable"), axis=0)
    return pairs[:, 0].copy(), pairs[:, 1].astype(np.int64)
