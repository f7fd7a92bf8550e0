"""Ids by a fitted vocabulary: the unknown buckets come first, then values by falling count and by text."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.hashing import hash_all
from ctrflow.data.storage.keyed_table import ABSENT, KeyedTable
from ctrflow.features.operators.coder import FIRST, Coder, Coding


class Vocabulary(Coder):
    """Stored as an `KeyedTable` of `value` and `count`, whose row n has the id `first_known + n`.

    Where columns share it, the leading one's values come first, by that column's counts alone. Values
    that it lacks follow, by the others' counts. With one sum, a click would put a rare item into later
    histories, and so make it known: whether a training row's item is known would give its label away.
    """

    kind: Literal["vocabulary"] = "vocabulary"
    min_count: int
    max_size: int
    unknown_buckets: int
    size: int = 0

    @property
    def first_known(self) -> int:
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
        """From each value's row in the vocabulary, or ABSENT."""
        ids = rows.astype(np.int32) + self.first_known  # which makes ABSENT the last unknown bucket
        if self.unknown_buckets > 1:
            absent = np.flatnonzero(rows == ABSENT)
            ids[absent] = FIRST + hash_all(values.take(absent)) % self.unknown_buckets
        return ids
