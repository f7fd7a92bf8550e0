"""Encoded rows, as models take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Bags(NamedTuple):
    """Bag `i` is `indices[offsets[i] : offsets[i + 1]]`."""

    indices: np.ndarray  # int32
    offsets: np.ndarray  # int64, from 0

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @classmethod
    def from_lengths(cls, indices: np.ndarray, lengths: np.ndarray) -> "Bags":
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(indices.astype(np.int32, copy=False), offsets)

    @classmethod
    def join(cls, pieces: Sequence["Bags"]) -> "Bags":
        return cls.from_lengths(
            np.concatenate([p.indices for p in pieces]), np.concatenate([p.lengths for p in pieces])
        )

    def take(self, rows: np.ndarray) -> "Bags":
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return Bags.from_lengths(self.indices[shifts + np.arange(len(shifts))], lengths)


@dataclass(frozen=True)
class Inputs:
    """Sparse features are numbered as in `FittedFeatures.sparse`: the columns of `ids`, then the bags."""

    dense: np.ndarray  # [rows, FittedFeatures.dense_width] float32: numbers, statistics and vectors
    ids: np.ndarray  # [rows, one-hot features] int32
    bags: tuple[Bags, ...]

    def __len__(self) -> int:
        return len(self.dense)

    def take(self, rows: np.ndarray) -> "Inputs":
        return Inputs(self.dense[rows], self.ids[rows], tuple(bags.take(rows) for bags in self.bags))

    def sparse(self, feature: int) -> Bags:
        """Any sparse feature as bags; those of a one-hot feature have length one."""
        if feature >= self.ids.shape[1]:
            return self.bags[feature - self.ids.shape[1]]
        return Bags(self.ids[:, feature], np.arange(len(self) + 1))

    @classmethod
    def stack(
        cls, rows: int, dense: Sequence[np.ndarray], ids: Sequence[np.ndarray], bags: Sequence[Bags]
    ) -> "Inputs":
        """From one array for each feature, which for a vector is [rows, length]. Any kind may be absent."""

        def matrix(columns: Sequence[np.ndarray], dtype: type) -> np.ndarray:
            wide = [column[:, None] if column.ndim == 1 else column for column in columns]
            return np.concatenate([np.empty((rows, 0), dtype), *wide], axis=1, dtype=dtype)

        return cls(matrix(dense, np.float32), matrix(ids, np.int32), tuple(bags))

    @classmethod
    def join(cls, pieces: Sequence["Inputs"]) -> "Inputs":
        bags = tuple(Bags.join(feature) for feature in zip(*(p.bags for p in pieces), strict=True))
        return cls(np.concatenate([p.dense for p in pieces]), np.concatenate([p.ids for p in pieces]), bags)
