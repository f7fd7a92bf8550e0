"""Finding the columns that are wanted in a request's rows, before any value is checked.

A request's columns are mostly lists of Python values. A column with one value stands for every row.
"""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from ctrflow.data.readers.frames import SOURCE, differing_lengths, from_columns, from_records
from ctrflow.data.values.cells import Cells
from ctrflow.data.values.columns import Column, fold
from ctrflow.data.values.packed_list import PackedList
from ctrflow.errors import InputError

RequestCells: TypeAlias = Cells | PackedList


class Request(NamedTuple):
    """The raw columns of a request that the model reads. Nothing in them has been checked yet."""

    cells: dict[str, RequestCells]  # by the model's name for each column, with `rows` values or one
    rows: int


class RecordColumns(dict[str, RequestCells]):
    """The columns of records that all have the same keys, and hold no objects. Errors name the records."""


class ColumnSelector:
    """Picks the `required` columns from rows, and those of the `optional` names that the rows have."""

    def __init__(self, required: Sequence[Column], optional: Sequence[str]) -> None:
        self._wanted = list(dict.fromkeys(column.name for column in required))
        self._optional = [name for name in dict.fromkeys(optional) if name not in self._wanted]
        self._bags = {column.name for column in required if column.role == "multi_hot"}
        self._needed, self._known = frozenset(self._wanted), {*self._wanted, *self._optional}
        self._folded, self._may_nest = (
            set(map(fold, self._optional)),
            any("." in name for name in self._optional),
        )
        # The first name is given twice, so that the getter returns a tuple even for a single column.
        self._of_record = itemgetter(*self._wanted, *self._wanted[:1] or [""])

    def select(self, rows: Any) -> Request:
        """Returns the wanted columns from a list of records, a dict of columns or a frame.

        Raises InputError if a column is missing, or if the columns' lengths do not agree.
        """
        cells: dict[str, RequestCells]
        if isinstance(rows, list | tuple):
            cells = self._of_plain_records(rows) or from_records(rows, self._wanted, self._optional)
        elif self._are_plain_columns(rows):
            cells = {name: rows[name] for name in (*self._wanted, *self._optional) if name in rows}
        else:
            # A key that is missing or ambiguous is so in the first record.
            if isinstance(rows, RecordColumns):
                from_records([dict.fromkeys(rows)], self._wanted, self._optional)
            cells = from_columns(rows, self._wanted, self._optional)
        lengths = set(map(len, cells.values())) - {1}
        if len(lengths) > 1:
            raise InputError(f"{differing_lengths(cells)} Only a column of one value is shared by all rows.")
        if count := max(lengths, default=1):
            return Request(cells, count)
        self._refuse_lone_empty_bags(cells)
        return Request({name: [] for name in self._wanted}, 0)

    def _refuse_lone_empty_bags(self, cells: dict[str, RequestCells]) -> None:
        """Raises InputError if only bag columns have no rows, which is likely `[]` written for `[[]]`.

        Taken as a request of no rows, this would leave a user who has no history without a score.
        """
        empty = [name for name, some in cells.items() if not len(some)]
        if len(empty) < len(cells) and self._bags.issuperset(empty):
            raise InputError(
                f"{SOURCE}, column {empty[0]}: it has no rows. Write an empty bag as [[]] or [null]."
            )

    def _of_plain_records(self, records: Sequence[Any]) -> dict[str, RequestCells] | None:
        """The fast path for dicts that all have the exact column names. Returns None for other records."""
        if set(map(type, records)) != {dict}:
            return None
        names = set().union(*records) if self._optional else set()
        if self._may_hide_optional(names):
            return None
        try:
            columns = zip(*map(self._of_record, records), strict=True)
        except KeyError:
            return None
        optional = {
            name: [record.get(name) for record in records] for name in self._optional if name in names
        }
        return {**optional, **dict(zip(self._wanted, map(list, columns), strict=False))}

    def _may_hide_optional(self, names: Iterable[Any]) -> bool:
        """Returns whether one of these names may be an optional column in another spelling, or hold one."""
        others = (str(name) for name in names if name not in self._known)
        return any(self._may_nest or fold(name) in self._folded for name in others)

    def _are_plain_columns(self, rows: Any) -> bool:
        """Returns whether `rows` is a dict of columns that can be used as they are, with no conversion."""
        return (
            type(rows) in (dict, RecordColumns)
            and not (self._optional and self._may_hide_optional(rows))
            and rows.keys() >= self._needed
            and set(map(type, rows.values())) <= {list, PackedList, pa.FloatArray}
        )


def as_list(cells: RequestCells) -> Cells:
    """Returns a request's column as a Python list if it is still packed, and otherwise as it is."""
    return cells.tolist() if isinstance(cells, PackedList) else cells
