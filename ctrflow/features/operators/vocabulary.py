"""Ids from a vocabulary that is fitted to the training rows."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.hashing import hash_all
from ctrflow.data.storage.keyed_table import ABSENT, KeyedTable
from ctrflow.features.operators.coder import FIRST, Coder, Coding


class Vocabulary(Coder):
    """A coder that gives each frequent value an id of its own, and hashes the rest into unknown buckets.

    The unknown buckets have the first ids. The known values follow by falling count, with ties in the order
    of their text. They are stored as a `KeyedTable` of `value` and `count`, whose row n has the id
    `first_known + n`.

    If several columns share the vocabulary, one of them leads. The leading column's values come first, ranked
    by that column's counts alone. Values that it never has follow, ranked by the other columns' counts.
    Adding all counts together would leak the label: a click puts a rare item into later histories, which
    would lift that item over `min_count`.
    """

    kind: Literal["vocabulary"] = "vocabulary"
    min_count: int  # a value that is rarer than this in the training rows stays unknown
    max_size: int  # the most values to keep
    unknown_buckets: int
    size: int = 0  # how many values fitting has kept

    @property
    def first_known(self) -> int:
        """The id of the first known value. The ids from FIRST up to this one are the unknown buckets."""
        return FIRST + self.unknown_buckets

    @property
    def rows(self) -> int:
        return self.first_known + self.size

    @property
    def unknown(self) -> slice:
        return slice(FIRST, self.first_known)

    def design(self) -> Self:
        return self.model_copy(update={"size": 0, "min_count": 0, "max_size": 0})

    def load(self, stem: Path) -> Coding:
        index = KeyedTable(stem)
        return Coding(lambda values: self.ids(index.find(values), values), arrays=index.arrays)

    def ids(self, rows: np.ndarray, values: pa.Array) -> np.ndarray:
        """Returns the int32 ids of `values`. `rows` has each value's row in the vocabulary, or ABSENT."""
        ids = rows.astype(np.int32) + self.first_known  # ABSENT, which is -1, gives an unknown bucket
        if self.unknown_buckets > 1:
            absent = np.flatnonzero(rows == ABSENT)
            ids[absent] = FIRST + hash_all(values.take(absent)) % self.unknown_buckets
        return ids
