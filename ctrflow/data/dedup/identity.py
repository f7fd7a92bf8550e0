"""A row's identity: the 64-bit hash by which copies, corrections and rows that a model has seen are found."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.gathering import filled
from ctrflow.data.storage.hashing import mix
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column
from ctrflow.records import Record


class Identity(Record):
    """What makes two rows the same row: the columns of `data.id`, or else the features and the time.

    The label is never a part of it, since a click may be added later. A side table's key stands for the
    table's values, which may be refreshed.
    """

    columns: tuple[Column, ...]
    time: Column | None
    is_declared: bool = False  # by data.id. Otherwise two different rows can have one identity by chance

    @classmethod
    def of_ids(cls, ids: Sequence[Column], time: Column | None) -> "Identity":
        """Returns the identity that the columns of `data.id` declare. The `time` may be one of them."""
        others = tuple(column for column in ids if column != time)
        return cls(columns=others, time=time if time in ids else None, is_declared=True)

    @property
    def needed(self) -> tuple[Column, ...]:
        """The columns that a table must have for `of`."""
        return (*self.columns, self.time) if self.time else self.columns

    def of(self, rows: pa.Table) -> np.ndarray:
        """Returns the uint64 identity of each checked row. The columns may be narrowed."""
        hashes = row_hashes(rows, self.columns)
        return (
            mix(hashes, filled(whole(rows[self.time.key]), np.float64).view(np.uint64))
            if self.time
            else hashes
        )

    def is_empty(self, rows: pa.Table) -> np.ndarray:
        """Returns whether each checked row's `data.id` is empty: null in every column but the time."""
        if not (self.is_declared and self.columns):
            return np.zeros(len(rows), bool)
        return np.asarray(np.all([rows[column.key].is_null().to_numpy() for column in self.columns], axis=0))


def row_hashes(table: pa.Table, columns: Sequence[Column]) -> np.ndarray:
    """Returns a uint64 for each checked row. Bundles store these, so the definition is part of their format.

    The hash is `mix` over the row's cells, from 0, in order of role and then name. Each column's type
    says how its cells are hashed.
    """
    hashes = np.zeros(len(table), np.uint64)
    for column in sorted(columns, key=lambda column: (column.role, column.name)):
        hashes = mix(hashes, type_of(column).hashes(whole(table[column.key])))
    return hashes
