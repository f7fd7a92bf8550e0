"""A request's rows, checked. Its columns are Python values, and one of length one stands for every row."""

from collections.abc import Callable, Sequence
from functools import partial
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

MAX_SHARED_ID_BYTES = 4096  # a cross hashes it again for every row

RequestCells: TypeAlias = Cells | PackedList


class Request(NamedTuple):
    cells: dict[str, RequestCells]  # by our names for the columns
    rows: int


class RequestReader:
    def __init__(self, columns: Sequence[Column], own: Sequence[Column], joins: Sequence[Join]) -> None:
        """A request holds the `own` columns, which `joins` complete to `columns`."""
        self._columns, self._joins, self._unpacker = columns, joins, Unpacker(columns)
        self._names = [column.name for column in columns]
        self._wanted = list(dict.fromkeys(column.name for column in own))
        self._needed = frozenset(self._wanted)
        self._optional = [column.name for join in joins for column in join.columns]
        # The first is taken twice, so that one name gives a tuple too.
        self._of_record = itemgetter(*self._wanted, self._wanted[0])
        self._times = [number for number, column in enumerate(columns) if column.role == "calendar"]
        self._vectors = [number for number, column in enumerate(columns) if column.role == "vector"]

    def select(self, rows: Any) -> Request:
        """The columns that we read, of a list of records, a dict of columns or a pandas frame."""
        cells: dict[str, RequestCells]
        if isinstance(rows, list | tuple):
            cells = self._of_plain_records(rows) or from_records(rows, self._wanted, self._optional)
        elif self._are_plain_columns(rows):
            cells = {name: rows[name] for name in self._wanted}
        else:
            cells = from_columns(rows, self._wanted, self._optional)
        lengths = set(map(len, cells.values()))
        if len(lengths := lengths - {1}) > 1:
            raise InputError(f"{differing_lengths(cells)} Only a column of one value is shared by all rows.")
        if not (rows := max(lengths, default=1)):
            self._refuse_lone_empty_bags(cells)
        return Request(cells, rows) if rows else Request({name: [] for name in self._wanted}, 0)

    def _refuse_lone_empty_bags(self, cells: dict[str, RequestCells]) -> None:
        """`[]` for `[[]]`: a user with no history would get no score."""
        empty = [name for name, some in cells.items() if not len(some)]
        bags = {column.name for column in self._columns if column.role == "multi_hot"}
        if len(empty) < len(cells) and bags.issuperset(empty):
            raise InputError(
                f"{SOURCE}, column {empty[0]}: it has no rows. Write an empty bag as [[]] or [null]."
            )

    def _of_plain_records(self, records: Sequence[Any]) -> dict[str, RequestCells] | None:
        if self._optional or set(map(type, records)) != {dict}:
            return None
        try:
            columns = zip(*map(self._of_record, records), strict=True)
        except KeyError:
            return None
        return dict(zip(self._wanted, map(list, columns), strict=False))

    def _are_plain_columns(self, rows: Any) -> bool:
        return (
            type(rows) is dict
            and not self._optional
            and rows.keys() >= self._needed
            and set(map(type, rows.values())) <= {list, PackedList, pa.FloatArray}
        )

    def read(self, request: Request) -> Unpacked:
        cells = list(map(request.cells.get, self._names))
        is_checked = np.zeros(len(cells), bool)
        if self._joins:
            joined = self._joined(request)
            for number, column in enumerate(self._columns):
                if column.key in joined:
                    cells[number], is_checked[number] = joined[column.key], True
        for number in self._times:
            if not is_checked[number]:
                cells[number], is_checked[number] = _checked(self._columns[number], cells[number]), True
        vectors = []
        for number in self._vectors:  # the compiled pass counts their rows and nulls, from a number for each
            own: pa.Array = (
                cells[number] if is_checked[number] else _table_of(self._columns[number], cells[number])
            )
            vectors.append(own)
            cells[number], is_checked[number] = pc.if_else(own.is_valid(), 0, None).to_pylist(), True

        pack = msgpack.Packer(strict_types=True).pack  # strict, so that it converts nothing by its own rules
        pieces = [_packed(pack, column, some) for column, some in zip(self._columns, cells, strict=True)]
        unpacked = self._unpacker.unpack(pieces, is_checked, request.rows)
        if odd := [number for number, nulls in enumerate(unpacked.nulls.tolist()) if nulls < 0]:
            for number in odd:
                pieces[number], is_checked[number] = (
                    pack(_checked(self._columns[number], cells[number])),
                    True,
                )
            unpacked = self._unpacker.unpack(pieces, is_checked, request.rows)
        if request.rows > 1:
            self._refuse_long_shared_ids(unpacked)
        return unpacked._replace(vectors=vectors) if vectors else unpacked

    def _joined(self, request: Request) -> dict[str, Any]:
        """Checked values by column key. One that a row brings itself comes first, unless it is null."""
        joined: dict[str, Any] = {}
        for join in self._joins:
            if (keys := joined.get(join.key.key)) is None:
                keys = _checked(join.key, request.cells[join.key.name])
            for column, values in zip(join.columns, join.look_up(keys), strict=True):
                if column.name in request.cells and isinstance(values, pa.Array):
                    values = _own_or_stored(_table_of(column, request.cells[column.name]), values)
                elif column.name in request.cells:
                    own = _checked(column, request.cells[column.name])
                    rows = max(len(own), len(values))
                    pairs = zip(own * (rows // len(own)), values * (rows // len(values)), strict=True)
                    values = [stored if given in (None, []) else given for given, stored in pairs]
                joined[column.key] = values
        return joined

    def _refuse_long_shared_ids(self, unpacked: Unpacked) -> None:
        for number in np.flatnonzero(unpacked.counts == 1):
            column = self._columns[number]
            if column.role == "categorical" and np.ptp(unpacked.spans[number, 0]) > MAX_SHARED_ID_BYTES:
                raise InputError(
                    f"{SOURCE}, column {column.name}: an id that all rows share is limited to "
                    f"{MAX_SHARED_ID_BYTES:,} bytes."
                )


def as_list(cells: RequestCells) -> Cells:
    return cells.tolist() if isinstance(cells, PackedList) else cells


def _packed(pack: Callable[[Any], bytes], column: Column, cells: Any) -> bytes:
    """Empty, if these values are of a type that only their role's function may read."""
    if type(cells) is not list:
        if isinstance(cells, PackedList):
            return cells.data
        # The digits of a narrow float say which id it is.
        is_float = cells.type == pa.float64() or (cells.type == pa.float32() and column.role == "dense")
        if not (is_float or pa.types.is_integer(cells.type)):
            return b""
        cells = cells.to_pylist() if cells.null_count else cells.to_numpy().tolist()
    try:
        return pack(cells)
    except (TypeError, ValueError, OverflowError):
        return b""


def _table_of(column: Column, cells: Any) -> pa.Array:
    """A request's column in its checked Arrow form."""
    return whole(read_rows({column.name: as_list(cells)}, [column]).column(0))


def _own_or_stored(own: pa.Array, stored: pa.Array) -> pa.Array:
    """Each row's own vector, or the side table's where that is null.

    Either side may have one for all rows.
    """
    rows = np.arange(max(len(own), len(stored)))
    is_null = own.is_null().to_numpy(zero_copy_only=False)[rows % len(own)]
    return pa.concat_arrays([own, stored]).take(
        np.where(is_null, len(own) + rows % len(stored), rows % len(own))
    )


def _checked(column: Column, cells: Any) -> list[Any]:
    if not isinstance(cells := as_list(cells), list):
        return list(_table_of(column, cells).to_pylist())
    try:
        return each(cells, partial(type_of(column).read_one, column))
    except BadCells as bad:
        position, cause = min(bad.causes.items())
        raise cause.at(SOURCE, position + 1, column.name) from None
