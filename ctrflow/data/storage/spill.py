"""Grouping more hashes than fit in memory, by way of files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ctrflow.threads import ahead

BUCKET_ROWS = 1 << 19


class Spill:
    """Pairs of a 64-bit hash and a position (or any 63 bits), in a file, or *bucket*, per range of hashes."""

    def __init__(self, folder: Path, rows: int) -> None:
        """`rows` is about how many pairs there will be. `folder` is empty, and the caller removes it."""
        bits = (rows // BUCKET_ROWS).bit_length()
        self._starts = np.array([number << 64 - bits for number in range(1 << bits)], np.uint64)
        self._paths = [folder / str(number) for number in range(1 << bits)]

    def add(self, hashes: np.ndarray, positions: np.ndarray) -> None:
        """Appends pairs to their buckets."""
        order = np.argsort(hashes, kind="stable")
        pairs = np.stack([hashes[order], positions[order].astype(np.uint64)], axis=1)
        pieces = np.split(pairs, np.searchsorted(pairs[:, 0], self._starts[1:]))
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
        return ahead(map(_sorted, self.mapped_buckets()))


def _sorted(mapped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pairs = np.array(mapped)
    order = np.argsort(pairs[:, 0], kind="stable")
    return pairs[order, 0], pairs[order, 1].astype(np.int64)
