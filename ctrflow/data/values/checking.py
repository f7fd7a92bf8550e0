"""Turning raw cells into the one checked form, whichever file, frame or record they came from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.types import type_of
from ctrflow.data.values.cells import BadCells, BadColumn, Cells
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine


class RawRows(NamedTuple):
    """A batch of rows as a reader gives them, before any value is checked."""

    cells: Mapping[str, Cells]  # by column name
    numbers: np.ndarray  # each row's number, as errors name it: from 1, after the header


class CheckedRows(NamedTuple):
    """A batch of rows in the checked form of each column's type."""

    table: pa.Table  # by column key
    numbers: np.ndarray  # as in RawRows


def check(raw: RawRows, columns: Sequence[Column], source: str, quarantine: Quarantine) -> CheckedRows:
    """Returns the rows that can be read. The others go to `quarantine`, which may raise.

    `source` names the rows' file in messages.
    """
    good = np.arange(len(raw.numbers))
    checked: dict[str, tuple[pa.Array, np.ndarray]] = {}
    for column in columns:
        while column.key not in checked:
            try:
                checked[column.key] = (
                    type_of(column).read_many(column, _take(raw.cells[column.name], good)),
                    good,
                )
            except BadColumn as bad:
                raise bad.at(source, column=column.name) from None
            except BadCells as bad:
                for position, cause in sorted(bad.causes.items()):
                    row = good[position : position + 1]
                    cells = {name: _first(_take(cells, row)) for name, cells in raw.cells.items()}
                    (Quarantine() if bad.stops else quarantine).add(
                        cause.at(source, int(raw.numbers[row[0]]), column.name), cells
                    )
                good = np.delete(good, [*bad.causes])
    table = {
        key: array if len(rows) == len(good) else array.take(np.searchsorted(rows, good))
        for key, (array, rows) in checked.items()
    }
    return CheckedRows(pa.table(table), raw.numbers[good])


def _take(cells: Cells, rows: np.ndarray) -> Cells:
    if len(rows) == len(cells):
        return cells
    if isinstance(cells, list):
        return [cells[row] for row in rows]
    if len(rows) == 1:
        return cells.slice(rows[0], 1)
    return (cells.cast(pa.binary()) if str(cells.type) in ("string_view", "binary_view") else cells).take(
        rows
    )


def _first(cells: Cells) -> object:
    try:
        value = cells[0] if isinstance(cells, list) else cells[0].as_py()
    except (ValueError, OverflowError):  # a date past the year 9999, or text that is not UTF-8
        return None
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
