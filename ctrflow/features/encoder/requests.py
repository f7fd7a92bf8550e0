"""Checking the rows of a request, and completing them from the side tables.

A request's columns are mostly lists of Python values. A column with one value stands for every row.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.readers.frames import SOURCE, differing_lengths, from_columns, from_records, read_rows
from ctrflow.data.side_tables import Join
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.types import type_of
from ctrflow.data.values.cells import BadCells, Cells, each
from ctrflow.data.values.columns import Column
from ctrflow.data.values.packed_list import PackedList
from ctrflow.errors import InputError
from ctrflow.features.encoder.unpacking import Unpacked, Unpacker

MAX_SHARED_ID_BYTES = 4096  # for an id that all rows share, since a cross hashes that id again for every row

RequestCells: TypeAlias = Cells | PackedList


class Request(NamedTuple):
    """The raw columns of a request that the model reads. Nothing in them has been checked yet."""

    cells: dict[str, RequestCells]  # by the model's name for each column, with `rows` values or one
    rows: int


class RequestReader:
    """Turns raw rows into checked values, in two steps: `select`, and then `read`. Threads may share it."""

    def __init__(self, columns: Sequence[Column], inputs: Sequence[Column], joins: Sequence[Join]) -> None:
        """`columns` are what the encoder needs. A request holds `inputs`, and the `joins` supply the rest."""
        self._columns, self._joins, self._unpacker = columns, joins, Unpacker(columns)
        self._names = [column.name for column in columns]
        self._wanted = list(dict.fromkeys(column.name for column in inputs))
        self._needed = frozenset(self._wanted)
        self._optional = [column.name for join in joins for column in join.columns]
        # The first name is given twice, so that the getter returns a tuple even for a single column.
        self._of_record = itemgetter(*self._wanted, self._wanted[0])
        self._times = [number for number, column in enumerate(columns) if column.role == "calendar"]
        self._vectors = [number for number, column in enumerate(columns) if column.role == "vector"]

    def select(self, rows: Any) -> Request:
        """Returns the columns that the model reads, from a list of records, a dict of columns or a frame.

        Raises InputError if a column is missing, or if the columns' lengths do not agree.
        """
        cells: dict[str, RequestCells]
        if isinstance(rows, list | tuple):
            cells = self._of_plain_records(rows) or from_records(rows, self._wanted, self._optional)
        elif self._are_plain_columns(rows):
            cells = {name: rows[name] for name in self._wanted}
        else:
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
        bags = {column.name for column in self._columns if column.role == "multi_hot"}
        if len(empty) < len(cells) and bags.issuperset(empty):
            raise InputError(
                f"{SOURCE}, column {empty[0]}: it has no rows. Write an empty bag as [[]] or [null]."
            )

    def _of_plain_records(self, records: Sequence[Any]) -> dict[str, RequestCells] | None:
        """The fast path for dicts that all have the exact column names. Returns None for other records."""
        if self._optional or set(map(type, records)) != {dict}:
            return None
        try:
            columns = zip(*map(self._of_record, records), strict=True)
        except KeyError:
            return None
        return dict(zip(self._wanted, map(list, columns), strict=False))

    def _are_plain_columns(self, rows: Any) -> bool:
        """Returns whether `rows` is a dict of columns that can be used as they are, with no conversion."""
        return (
            type(rows) is dict
            and not self._optional
            and rows.keys() >= self._needed
            and set(map(type, rows.values())) <= {list, PackedList, pa.FloatArray}
        )

    def read(self, request: Request) -> Unpacked:
        """Returns the request's checked values, completed from the side tables.

        The compiled pass of `Unpacker` checks most columns. Times, vectors and any column that the pass hands
        back are read by their column type. The first bad value raises InputError.
        """
        cells = list(map(request.cells.get, self._names))
        is_checked = np.zeros(len(cells), bool)
        if self._joins:
            joined = self._joined(request)
            for number, column in enumerate(self._columns):
                if column.key in joined:
                    cells[number], is_checked[number] = joined[column.key], True
        for number in self._times:
            if not is_checked[number]:
                cells[number] = _checked(self._columns[number], cells[number])
                is_checked[number] = True
        vectors = []
        for number in self._vectors:
            checked: pa.Array = (
                cells[number] if is_checked[number] else _checked_array(self._columns[number], cells[number])
            )
            vectors.append(checked)
            # The compiled pass gets a 0 or a null in place of each vector, so that it counts rows and nulls.
            cells[number] = pc.if_else(checked.is_valid(), 0, None).to_pylist()
            is_checked[number] = True

        pack = msgpack.Packer(strict_types=True).pack  # strict, so that msgpack converts no type itself
        pieces = list(map(_packed, repeat(pack), self._columns, cells))
        unpacked = self._unpacker.unpack(pieces, is_checked, request.rows)
        if min(unpacked.nulls.tolist()) < 0:  # a negative count marks a column that the pass hands back
            for number in np.flatnonzero(unpacked.nulls < 0):
                pieces[number] = pack(_checked(self._columns[number], cells[number]))
                is_checked[number] = True
            unpacked = self._unpacker.unpack(pieces, is_checked, request.rows)
        if request.rows > 1:
            self._refuse_long_shared_ids(unpacked)
        return unpacked._replace(vectors=vectors) if vectors else unpacked

    def _joined(self, request: Request) -> dict[str, Any]:
        """Returns the side tables' checked values, by column key.

        A row's own value wins, unless it is null.
        """
        joined: dict[str, Any] = {}
        for join in self._joins:
            if (keys := joined.get(join.key.key)) is None:
                keys = _checked(join.key, request.cells[join.key.name])
            for column, values in zip(join.columns, join.look_up(keys), strict=True):
                if column.name in request.cells and isinstance(values, pa.Array):
                    values = _own_or_stored(_checked_array(column, request.cells[column.name]), values)
                elif column.name in request.cells:
                    own = _checked(column, request.cells[column.name])
                    rows = max(len(own), len(values))
                    pairs = zip(own * (rows // len(own)), values * (rows // len(values)), strict=True)
                    values = [stored if given in (None, []) else given for given, stored in pairs]
                joined[column.key] = values
        return joined

    def _refuse_long_shared_ids(self, unpacked: Unpacked) -> None:
        """Raises InputError if an id that all rows share is longer than MAX_SHARED_ID_BYTES."""
        for number in np.flatnonzero(unpacked.counts == 1):
            column = self._columns[number]
            if column.role == "categorical" and np.ptp(unpacked.spans[number, 0]) > MAX_SHARED_ID_BYTES:
                raise InputError(
                    f"{SOURCE}, column {column.name}: an id that all rows share is limited to "
                    f"{MAX_SHARED_ID_BYTES:,} bytes."
                )


def as_list(cells: RequestCells) -> Cells:
    """Returns a request's column as a Python list if it is still packed, and otherwise as it is."""
    return cells.tolist() if isinstance(cells, PackedList) else cells


def _packed(pack: Callable[[Any], bytes], column: Column, cells: Any) -> bytes:
    """Returns a column as a MessagePack list, or empty bytes if the column needs the fallback."""
    if type(cells) is not list:
        if isinstance(cells, PackedList):
            return cells.data
        # A float32 id is left to its column type, since the id is spelt with the digits of a float32.
        is_float = cells.type == pa.float64() or (cells.type == pa.float32() and column.role == "dense")
        if not (is_float or pa.types.is_integer(cells.type)):
            return b""
        cells = cells.to_pylist() if cells.null_count else cells.to_numpy().tolist()
    try:
        return pack(cells)
    except (TypeError, ValueError, OverflowError):
        return b""


def _checked_array(column: Column, cells: Any) -> pa.Array:
    """Returns a request's column in its checked Arrow form."""
    return whole(read_rows({column.name: as_list(cells)}, [column]).column(0))


def _own_or_stored(own: pa.Array, stored: pa.Array) -> pa.Array:
    """Returns each row's own vector, or the side table's where the row's own is null.

    Either array may hold a single vector that stands for all rows.
    """
    rows = np.arange(max(len(own), len(stored)))
    is_null = own.is_null().to_numpy(zero_copy_only=False)[rows % len(own)]
    return pa.concat_arrays([own, stored]).take(
        np.where(is_null, len(own) + rows % len(stored), rows % len(own))
    )


def _checked(column: Column, cells: Any) -> list[Any]:
    """Returns a request's column as checked Python values. The first bad value raises InputError."""
    if not isinstance(cells := as_list(cells), list):
        return list(_checked_array(column, cells).to_pylist())
    try:
        return each(cells, partial(type_of(column).read_one, column))
    except BadCells as bad:
        position, cause = min(bad.causes.items())
        raise cause.at(SOURCE, position + 1, column.name) from None
