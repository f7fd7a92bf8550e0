"""Ids from a vocabulary that is fitted to the training rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import pyarrow as pa

from ctrflow.data.storage.keyed_table import ABSENT, KEY, KeyedTable
from ctrflow.features.devices.base import Array, Device, Texts
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.operators.coder import FIRST, Coder, Coding

# Column names: a value's count in the vocabulary's leading column, and in the other columns that share it.
LEAD, OTHERS = "lead", "others"
COUNTS = pa.schema({KEY: pa.large_string(), LEAD: pa.int64(), OTHERS: pa.int64()})
_AFTER_THE_LEADER = 1 << 62  # more than any count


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

    def load(self, stem: Path, device: Device = CPU) -> Coding:
        index = KeyedTable(stem)
        find = device.finder(index)
        return Coding(lambda values: self.ids(find(values), values, device), arrays=index.arrays)

    def ids(self, rows: Array, values: Texts, device: Device = CPU) -> Array:
        """Returns the ids of `values`. `rows` has each value's row in the vocabulary, or ABSENT."""
        ids = rows + self.first_known  # ABSENT, which is -1, gives an unknown bucket
        if self.unknown_buckets == 1:
            return ids
        return device.xp.where(rows == ABSENT, FIRST + device.hashes(values) % self.unknown_buckets, ids)

    def ranked(self, values: Texts, lead: Array, others: Array, device: Device = CPU) -> Array:
        """Returns the indices of the distinct `values` that are kept, in the order of their ids.

        `lead` and `others` are their int64 counts in the leading column, and in all the other columns.
        """
        counts = ranking_counts(lead, others)
        kept = device.xp.where(counts >= self.min_count)[0]
        ranks = (lead[kept] == 0) * _AFTER_THE_LEADER - counts[kept]
        return kept[device.sort_order(ranks, values.take(kept))[: self.max_size]]

    def chosen(self, counts: pa.Table) -> pa.Table:
        """Returns the rows of a table of COUNTS that are kept, in the order of their ids."""
        counts = counts.cast(COUNTS)
        return counts.take(self.ranked(counts[KEY], counts[LEAD].to_numpy(), counts[OTHERS].to_numpy()))


def ranking_counts(lead: Array, others: Array) -> Array:
    """Returns the count by which each value is ranked: the leading column's, unless that column lacks it."""
    return lead + others * (lead == 0)


def summed(tables: Sequence[pa.Table]) -> pa.Table:
    """Returns tables of COUNTS as one, which has each value once."""
    sums = pa.concat_tables(tables).group_by(KEY).aggregate([(LEAD, "sum"), (OTHERS, "sum")])
    return pa.table([sums[KEY], sums[f"{LEAD}_sum"], sums[f"{OTHERS}_sum"]], schema=COUNTS)
