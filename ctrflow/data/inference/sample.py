"""Drawing a seeded sample of raw rows from across the files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.config.data import FileFormat
from ctrflow.data.readers.delimited import DelimitedFile
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.storage.sizes import cell_bytes
from ctrflow.data.values.cells import Cells
from ctrflow.data.values.checking import RawRows
from ctrflow.data.values.columns import Column, fold
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError

MAX_BAD_SHARE = 0.01  # beyond this share, bad rows are no slips, but the way that the data is
MAX_FILES = 32
MAX_READ_CELLS = 100_000_000
MAX_ROWS, MAX_CELLS, MAX_BYTES = 50_000, 3_000_000, 32 << 20
MAX_MALFORMED = 100_000  # rows beyond MAX_BAD_SHARE, at which reading stops
_FAR_TIME = "one of its times lies outside the years 1 to 9999"


@dataclass(frozen=True)
class Sample:
    """Raw rows from which to guess a config."""

    columns: dict[str, list[Any]]  # Python values, with rows in the order of the files
    label: str  # as the files spell it
    left_out: dict[str, str]  # columns that cannot be read at all, and why
    rows_read: int  # how many rows the sample was drawn from
    is_all: bool  # whether every row was read
    malformed: Quarantine  # the rows that could not be cut into cells
    first: DataFile  # the first file
    separator: str | None  # of the first file, if it is delimited

    @property
    def rows(self) -> int:
        """The number of rows in the sample."""
        return len(self.columns[self.label])


def draw_sample(files: Sequence[DataFile], form: FileFormat, label: str) -> Sample:
    """Samples the first rows of up to MAX_FILES files, within the limits on rows, cells and bytes."""
    chosen = np.unique(np.linspace(0, len(files) - 1, MAX_FILES).round().astype(int))
    opened = [RawFile(files[number], form, [label]) for number in chosen]
    for raw in reversed(opened):
        label = raw.names[raw.require([Column(name=label, role="label")])[label]]
    every_name = list(dict.fromkeys(name for raw in opened for name in raw.names))
    for raw in opened:
        raw.expect(every_name)
    names, left_out = _readable_names(opened)
    columns = [Column(name=name, role="categorical") for name in names]
    most_rows = max(min(MAX_ROWS, MAX_CELLS // len(names)), 1000)

    # Each row draws a random ticket. The rows with the lowest are a fair sample of all that were read.
    rng, malformed = np.random.default_rng(0), Quarantine(MAX_MALFORMED)
    pieces: list[tuple[np.ndarray, dict[str, Cells]]] = []
    chosen_tickets, chosen_bytes = np.empty(0), np.empty(0, np.int64)
    threshold, total, is_all = 1.0, 0, len(opened) == len(files)
    for raw in opened:
        rows = 0
        for cells, numbers in _raw_rows(raw, columns, malformed):
            tickets = rng.random(len(numbers))
            sizes = np.zeros(len(numbers), np.int64) + sum(_cell_bytes(cells[name]) for name in names)
            chosen_tickets = np.concatenate([chosen_tickets, tickets[tickets <= threshold]])
            chosen_bytes = np.concatenate([chosen_bytes, sizes[tickets <= threshold]])
            order = np.argsort(chosen_tickets)
            fitting = np.clip(np.searchsorted(chosen_bytes[order].cumsum(), MAX_BYTES, "right"), 1, most_rows)
            if fitting < len(order):
                chosen_tickets, chosen_bytes = chosen_tickets[order[:fitting]], chosen_bytes[order[:fitting]]
                threshold = chosen_tickets[-1]
            kept = np.flatnonzero(tickets <= threshold)
            pieces.append((tickets[kept], {name: _take(cells[name], kept) for name in names}))
            if (rows := rows + len(numbers)) * len(names) > MAX_READ_CELLS / len(opened):
                is_all = False
                break
        total += rows
    if not total:
        raise InputError(f"{files[0]} has no rows.")
    values: dict[str, list[Any]] = {name: [] for name in names}
    for tickets, piece in pieces:
        for name in list(values):
            some = _take(piece[name], np.flatnonzero(tickets <= threshold))
            try:
                values[name] += some if isinstance(some, list) else some.to_pylist()
            except (OverflowError, ValueError) as error:
                is_far = isinstance(error, OverflowError)
                why = _FAR_TIME if is_far else f"one of its values cannot be read: {error}"
                if name == label:
                    raise InputError(f"{why}.", file=str(files[0]), column=name) from None
                left_out[name] = why
                del values[name]
    reader = opened[0].reader
    separator = reader.separator if isinstance(reader, DelimitedFile) else None
    return Sample(values, label, left_out, total, is_all, malformed, opened[0].file, separator)


def _raw_rows(file: RawFile, columns: Sequence[Column], malformed: Quarantine) -> Iterator[RawRows]:
    """Yields a file's raw rows, but gives up on a file that holds hardly anything but malformed rows."""
    try:
        for rows in file.raw_rows(columns, malformed):
            malformed.limit += math.ceil(MAX_BAD_SHARE * len(rows.numbers))
            yield rows
    except InputError:
        if malformed.rows <= malformed.limit:
            raise
        raise InputError(
            f"More than {malformed.limit:,} rows are malformed. The first is {malformed.first}"
        ) from None


def _cell_bytes(cells: Cells) -> np.ndarray | int:
    if isinstance(cells, list):
        return np.array([len(str(value)) for value in cells], np.int64)
    return cell_bytes(cells)


def _readable_names(files: Sequence[RawFile]) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the columns that every file has once, and why each other one is left out."""
    folded = [[fold(name) for name in raw.names] for raw in files]
    names: dict[str, str] = {}
    left_out = {}
    for name in (name for raw in files for name in raw.names):
        if not name.strip():
            left_out[name] = "it has no name"
        elif lacking := [raw.file for raw, some in zip(files, folded, strict=True) if fold(name) not in some]:
            left_out[name] = f"{lacking[0].name} does not have it"
        elif any(raw.names.count(name) > 1 for raw in files):
            left_out[name] = "more than one column has this name"
        else:
            names.setdefault(
                name if name in files[0].names and folded[0].count(fold(name)) > 1 else fold(name), name
            )
    return list(names.values()), left_out


def _take(cells: Cells, rows: np.ndarray) -> Cells:
    if isinstance(cells, list):
        return [cells[row] for row in rows]
    if pa.types.is_timestamp(cells.type) and cells.type.unit == "ns":  # Python has no nanoseconds
        cells = cells.cast(pa.timestamp("us", cells.type.tz), safe=False)
    taken = cells.take(rows)
    return taken.dictionary_decode() if pa.types.is_dictionary(taken.type) else taken
