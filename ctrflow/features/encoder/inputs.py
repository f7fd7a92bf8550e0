"""Encoded rows, as models take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Bags(NamedTuple):
    """One feature's bags of ids, in compressed form. Bag `i` is `indices[offsets[i] : offsets[i + 1]]`."""

    indices: np.ndarray  # [ids] int32
    offsets: np.ndarray  # [bags + 1] int64, starting with 0

    @property
    def lengths(self) -> np.ndarray:
        """[bags] int64: how many ids each bag has."""
        return np.diff(self.offsets)

    @classmethod
    def from_lengths(cls, indices: np.ndarray, lengths: np.ndarray) -> "Bags":
        """Returns the bags that take `lengths[i]` ids each from `indices`, in order."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(indices.astype(np.int32, copy=False), offsets)

    @classmethod
    def join(cls, pieces: Sequence["Bags"]) -> "Bags":
        """Returns the bags of all pieces, one piece after another."""
        return cls.from_lengths(
            np.concatenate([p.indices for p in pieces]), np.concatenate([p.lengths for p in pieces])
        )

    def take(self, rows: np.ndarray) -> "Bags":
        """Returns a copy of the bags with these indices, in that order."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return Bags.from_lengths(self.indices[shifts + np.arange(len(shifts))], lengths)


@dataclass(frozen=True)
class Inputs:
    """The encoded features of some rows.

    Sparse features are numbered as in `FittedFeatures.sparse`: first the columns of `ids`, and then the bags.
    """

    dense: np.ndarray  # [rows, FittedFeatures.dense_width] float32: numbers, statistics and vectors
    ids: np.ndarray  # [rows, one-hot features] int32
    bags: tuple[Bags, ...]  # one for each multi-hot feature. In a request, all rows may share a single bag

    def __len__(self) -> int:
        return len(self.dense)

    def take(self, rows: np.ndarray) -> "Inputs":
        """Returns a copy of the rows with these indices, in that order. Each row must have its own bags."""
        return Inputs(self.dense[rows], self.ids[rows], tuple(bags.take(rows) for bags in self.bags))

    def sparse(self, feature: int) -> Bags:
        """Returns any sparse feature as bags. The bags of a one-hot feature have one id each."""
        if feature >= self.ids.shape[1]:
            return self.bags[feature - self.ids.shape[1]]
        return Bags(self.ids[:, feature], np.arange(len(self) + 1))

    @classmethod
    def stack(
        cls, rows: int, dense: Sequence[np.ndarray], ids: Sequence[np.ndarray], bags: Sequence[Bags]
    ) -> "Inputs":
        """Builds inputs from one array for each feature. Any of the three lists may be empty.

        An array is [rows], or [rows, length] for a vector.
        """

        def matrix(columns: Sequence[np.ndarray], dtype: type) -> np.ndarray:
            # Joining the columns as rows, and transposing once, is several times as fast as strided writes.
            lying: list[np.ndarray] = [
                np.empty((0, rows), dtype),
                *(np.atleast_2d(column.T) for column in columns),
            ]
            return np.ascontiguousarray(np.concatenate(lying, dtype=dtype).T)

        return cls(matrix(dense, np.float32), matrix(ids, np.int32), tuple(bags))

    @classmethod
    def join(cls, pieces: Sequence["Inputs"]) -> "Inputs":
        """Returns the rows of all pieces, one piece after another."""
        bags = tuple(Bags.join(feature) for feature in zip(*(p.bags for p in pieces), strict=True))
        return cls(np.concatenate([p.dense for p in pieces]), np.concatenate([p.ids for p in pieces]), bags)
