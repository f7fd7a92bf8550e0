"""Reading a raw file of any format as checked tables."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.data import FileFormat
from ctrflow.data.readers.arrow import ArrowTables
from ctrflow.data.readers.columnar import ColumnarFile
from ctrflow.data.readers.delimited import DelimitedFile
from ctrflow.data.readers.json_lines import JsonLinesFile
from ctrflow.data.readers.orc import OrcTables
from ctrflow.data.readers.parquet import ParquetTables
from ctrflow.data.readers.pieces import Piece
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.tables.part import TablePart
from ctrflow.data.types.label import MINUS_ONE
from ctrflow.data.values.checking import CheckedRows, RawRows, check
from ctrflow.data.values.columns import Column, find_columns, fold, require_columns
from ctrflow.data.values.quarantine import BadRow, HeldRows, Quarantine
from ctrflow.errors import InputError
from ctrflow.threads import ahead, in_threads

# This many batches of delimited text are checked as one. For a single one, the calls' overhead dominates.
TEXT_BATCHES = 6


class RawFile:
    """A file whose format and column names are known.

    `wanted` are names to look for in a header. A headerless file may lack the `optional` columns.
    """

    def __init__(self, file: DataFile, form: FileFormat, wanted: Sequence[str], *optional: str) -> None:
        self.file, self._known = file, (*wanted, *optional)
        self.reader = _open(file, form, [name for name in wanted if name not in file.partition], optional)
        inside = set(map(fold, self.reader.names))
        self._constants = {key: value for key, value in file.partition.items() if fold(key) not in inside}
        self.names = [*self.reader.names, *self._constants]
        self.non_clicks: dict[Column, dict[int, int]] = {}  # as in `Piece`

    def pieces(self, size: int) -> list[Piece]:
        """Returns pieces that hold about as many rows as `size` bytes of Parquet, or none if it has none."""
        reader = self.reader.source if isinstance(self.reader, ColumnarFile) else self.reader
        return (
            reader.pieces(size)
            if isinstance(reader, DelimitedFile | ParquetTables) and self.file.is_plain_and_local()
            else []
        )

    def keep_to(self, piece: Piece) -> None:
        """Restricts later reads to one of the `pieces`. Its rows keep their numbers in the file."""
        self.non_clicks = piece.non_clicks
        if isinstance(self.reader, DelimitedFile):
            self.reader.piece = piece
        else:
            assert isinstance(self.reader, ColumnarFile) and isinstance(self.reader.source, ParquetTables)
            self.reader.source.groups, self.reader.rows_before = piece.span, piece.before

    def expect(self, names: Iterable[str]) -> None:
        """Lets a JSON Lines file have these columns as nulls, since JSON writers leave null keys out."""
        if isinstance(self.reader, JsonLinesFile):
            known = set(map(fold, self.names))
            self.reader.names += [name for name in dict.fromkeys(names) if fold(name) not in known]
            self.names = [*self.reader.names, *self._constants]

    def present(self, columns: Sequence[Column]) -> list[Column]:
        """Returns those of `columns` that the file has."""
        found = find_columns([column.name for column in columns], self.names, str(self.file))
        return [column for column in columns if column.name in found]

    def require(self, columns: Sequence[Column]) -> dict[str, int]:
        """Returns each column's index in `names`, and raises InputError if one is missing."""
        return require_columns([column.name for column in columns], self.names, str(self.file), self._known)

    def raw_rows(self, columns: Sequence[Column], quarantine: Quarantine) -> Iterator[RawRows]:
        """Yields batches of unchecked cells, including the columns that `key=value` folders give."""
        places, width = self.require(columns), len(self.reader.names)
        inside = {column: places[column.name] for column in columns if places[column.name] < width}
        constants = {
            name: self._constants[self.names[place]] for name, place in places.items() if place >= width
        }
        # Rows can be counted only through a column of the file itself.
        for raw in self.reader.batches(inside or {Column(name="", role="categorical"): 0}, quarantine):
            repeated = {name: pa.repeat(value, len(raw.numbers)) for name, value in constants.items()}
            yield RawRows({**raw.cells, **repeated}, raw.numbers)

    def read(self, columns: Sequence[Column], quarantine: Quarantine | None = None) -> Iterator[CheckedRows]:
        """Yields every row in order, in checked batches. Without a quarantine, the first bad row raises."""
        return (rows for _, rows in read_files([(self, columns)], quarantine or Quarantine()))


class _Batch(NamedTuple):
    """Some rows of a file, before or after their check."""

    file: RawFile
    columns: Sequence[Column]
    # Raw rows, and then checked ones, or the error that stopped the reading. None stands for the file's end.
    rows: list[RawRows] | CheckedRows | InputError | None
    bad_rows: list[BadRow]


def read_files(
    files: Iterable[tuple[RawFile, Sequence[Column]]], quarantine: Quarantine
) -> Iterator[tuple[RawFile, CheckedRows]]:
    """Yields the checked batches of these columns of each file, in order.

    One thread reads ahead, and others check its batches. Bad rows and errors still come in the files' order.
    """

    def checked(batch: _Batch) -> _Batch:
        if not isinstance(batch.rows, list):
            return batch
        held = HeldRows(quarantine.limit)
        try:
            batch = batch._replace(rows=check(_joined(batch.rows), batch.columns, str(batch.file.file), held))
        except InputError as error:
            batch = batch._replace(rows=error)
        return batch._replace(bad_rows=sorted(batch.bad_rows + held.take(), key=lambda bad: bad[0].row or 0))

    for file, columns, rows, bad_rows in in_threads(checked, ahead(_raw_batches(files, quarantine.limit))):
        for error, raw in bad_rows:
            quarantine.add(
                error if isinstance(file.reader, ColumnarFile) else file.reader.end.explain(error), raw
            )
        if isinstance(rows, InputError):
            raise rows
        if isinstance(rows, CheckedRows) and len(rows.numbers):
            for label in (column for column in columns if column.role == "label"):
                rows = _with_binary_labels(rows, label, file.non_clicks.setdefault(label, {}), str(file.file))
            yield file, rows


def _raw_batches(files: Iterable[tuple[RawFile, Sequence[Column]]], most_bad_rows: int) -> Iterator[_Batch]:
    """Yields each file's unchecked batches with their malformed rows, and then a batch without rows."""
    for file, columns in files:
        held, waiting, end = HeldRows(most_bad_rows), list[RawRows](), None
        count = TEXT_BATCHES if isinstance(file.reader, DelimitedFile) else 1
        bad_rows: list[BadRow] = []
        try:
            for rows in file.raw_rows(columns, held):
                waiting.append(rows)
                bad_rows += held.take()
                if len(waiting) == count:
                    yield _Batch(file, columns, waiting, bad_rows)
                    waiting, bad_rows = [], []
        except InputError as error:
            end = error
        if waiting:
            yield _Batch(file, columns, waiting, bad_rows)
        yield _Batch(file, columns, end, held.take())
        if end:
            return


def _joined(batches: Sequence[RawRows]) -> RawRows:
    if len(batches) == 1:
        return batches[0]
    cells = {name: pa.concat_arrays([rows.cells[name] for rows in batches]) for name in batches[0].cells}
    return RawRows(cells, np.concatenate([rows.numbers for rows in batches]))


def _with_binary_labels(
    rows: CheckedRows, label: Column, first_rows: dict[int, int], file: str
) -> CheckedRows:
    """Turns labels of -1 into 0, and refuses a file that has both.

    `first_rows` has the first row of the file with each of those two labels, as far as it has been read.
    """
    table = rows.table
    for value in {0, MINUS_ONE} - first_rows.keys():
        if (position := pc.index(table[label.key], value).as_py()) >= 0:
            first_rows[value] = int(rows.numbers[position])
    refuse_mixed_non_clicks(first_rows, label, file)
    clicks = pc.equal(table[label.key], 1).cast(pa.int8())
    return rows._replace(table=table.set_column(table.column_names.index(label.key), label.key, clicks))


def refuse_mixed_non_clicks(first_rows: dict[int, int], label: Column, file: str) -> None:
    """Raises InputError if a file has first rows with both 0 and -1, since -1 may then mean "not known"."""
    if len(first_rows) > 1:
        raise InputError(
            "the labels are both -1 and 0.",
            "If both mean no click, set data.positive to 1. If -1 means unknown, add it to data.nulls.",
            file=file,
            row=first_rows[MINUS_ONE],
            column=label.name,
        )


def _open(
    file: DataFile, form: FileFormat, wanted: Sequence[str], optional: Sequence[str]
) -> ColumnarFile | JsonLinesFile | DelimitedFile:
    """Returns the reader for the format that the file's first bytes show."""
    if isinstance(file, TablePart):
        return ColumnarFile(file)
    with file.stream() as stream:
        start = stream.read(1024)
    if start.startswith(b"PAR1"):
        return ColumnarFile(ParquetTables(file))
    if start.startswith(b"ORC") and b"\0" in start:  # and not a header with ORCID
        return ColumnarFile(OrcTables(file), form.columns)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return ColumnarFile(ArrowTables(file, is_stream=start[0] == 0xFF))
    text = start.decode(form.encoding or "utf-8", errors="ignore").lstrip("\ufeff \t\r\n")
    is_named_json = form.format == "jsonl" or re.search(r"\.(jsonl|ndjson)(\.\w+)?$", file.name.lower())
    if re.match(r'\{\s*["}]', text) or (is_named_json and (not text or "{" in text)):
        return JsonLinesFile(file, form, wanted)
    return DelimitedFile(file, form, wanted, optional)
