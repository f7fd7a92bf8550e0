"""Checking the rows of a request, and completing them with side tables and live features."""

import time as clock
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.readers.frames import SOURCE, read_rows
from ctrflow.data.side_tables import Join
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.types import type_of
from ctrflow.data.values.cells import BadCells, each
from ctrflow.data.values.columns import Column
from ctrflow.data.values.packed_list import PackedList
from ctrflow.errors import InputError
from ctrflow.features.encoder.selecting import ColumnSelector, Request, as_list
from ctrflow.features.encoder.unpacking import Unpacked, Unpacker, unpack_vectors
from ctrflow.features.live.features import LiveFeatures
from ctrflow.features.live.requests import RequestFiller
from ctrflow.features.state import Constant

MAX_SHARED_ID_BYTES = 4096  # for an id that all rows share, since a cross hashes that id again for every row

_NO_VALUES = PackedList(msgpack.packb([]), 0)


class RequestReader:
    """Turns raw rows into checked values, in two steps: `select`, and then `read`. Threads may share it."""

    def __init__(
        self,
        columns: Sequence[Column],
        inputs: Sequence[Column],
        joins: Sequence[Join],
        time: Column | None = None,
        live: LiveFeatures | None = None,
        constants: Sequence[Constant] = (),
    ) -> None:
        """`columns` are what the encoder needs. A request holds `inputs`, and `joins`, `live` and
        `constants` supply the rest.

        `time` is the column that a request may give as the moment to score for.
        """
        self._encoded = len(columns)  # keys that are no features are read too, after these columns
        columns = list(dict.fromkeys([*columns, *(live.definitions.keys if live else ())]))
        self._columns, self._joins, self._unpacker = columns, joins, Unpacker(columns)
        self._time, self._live = time, (live, RequestFiller(live.definitions, columns)) if live else None
        self._constants = [(columns.index(constant.column), constant.value) for constant in constants]
        self._computed = [number for number, column in enumerate(columns) if column.live]
        self._names, self._keys = [column.name for column in columns], [column.key for column in columns]
        optional = [*(column for join in joins for column in join.columns), *filter(None, [time])]
        self._selector = ColumnSelector(inputs, [column.name for column in optional])
        self._times = [number for number, column in enumerate(columns) if column.role == "calendar"]
        self._vectors = [number for number, column in enumerate(columns) if column.role == "vector"]

    def select(self, rows: Any) -> Request:
        """Returns the columns that the model reads, as `ColumnSelector.select` does."""
        return self._selector.select(rows)

    def read(self, request: Request, before_look_up: Callable[[np.ndarray], None] | None = None) -> Unpacked:
        """Returns the request's checked values, completed with side tables and live features.

        The compiled pass of `Unpacker` checks most columns. Times, vectors and any column that the pass hands
        back are read by their column type. The first bad value raises InputError. A server gives
        `before_look_up`, which brings the live state up to date for the request's times in seconds.
        """
        cells = list(map(request.cells.get, self._names))
        is_checked = np.zeros(len(cells), bool)
        seconds = self._seconds(request)
        if self._joins or self._time:
            joined = self._joined(request, seconds)
            for number, key in enumerate(self._keys):
                if key in joined:
                    cells[number], is_checked[number] = joined[key], True
        for number, value in self._constants:
            cells[number], is_checked[number] = [value] * min(request.rows, 1), False
        for number in self._computed:
            cells[number] = _NO_VALUES  # the column is filled in after the pass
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
        if self._live:
            live, filler = self._live
            if request.rows and seconds is not None:
                if before_look_up:
                    before_look_up(seconds)
                unpacked = filler.fill(unpacked, seconds, live.state)
            counts, nulls = unpacked.counts[: self._encoded], unpacked.nulls[: self._encoded]
            unpacked = unpacked._replace(counts=counts, nulls=nulls)
        return unpacked._replace(vectors=vectors) if vectors else unpacked

    def _seconds(self, request: Request) -> np.ndarray | None:
        """Returns each row's time or one for all rows, or None if the model needs none.

        The default is now.
        """
        if not self._time:
            return None
        cells = as_list(request.cells.get(self._time.name, [None] * min(request.rows, 1)))
        if (
            isinstance(cells, list)
            and set(map(type, cells)) in ({str}, {int}, {float})
            and len(set(cells)) == 1
        ):
            cells = cells[:1]  # as in the records of a ranking
        now = self._live[0].now() if self._live else clock.time()
        return np.array([now if time is None else time for time in _checked(self._time, cells)])

    def _joined(self, request: Request, seconds: np.ndarray | None) -> dict[str, Any]:
        """Returns the checked values of the side tables and of the time, by column key.

        A row's own value wins, unless it is null.
        """
        joined: dict[str, Any] = (
            {self._time.key: seconds.tolist()} if self._time and seconds is not None else {}
        )
        for join in self._joins:
            if (keys := joined.get(join.key.key)) is None:
                keys = _checked(join.key, request.cells[join.key.name])
            for column, values in zip(join.columns, join.look_up(keys, seconds), strict=True):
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
    is_packed_vectors = isinstance(cells, PackedList) and column.role == "vector"
    if is_packed_vectors and column.length and (vectors := unpack_vectors(cells, column.length)) is not None:
        return vectors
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
