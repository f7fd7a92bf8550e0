"""Reading delimited text, such as CSV, as batches of raw cells. Arrow's CSV reader parses the rows."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from ctrflow.config.data import FileFormat
from ctrflow.data.notices import tell_once
from ctrflow.data.readers.decimals import Decimals
from ctrflow.data.readers.file_end import FileEnd
from ctrflow.data.readers.header import STAND_IN, find_header, split_line
from ctrflow.data.readers.pieces import Piece, text_pieces
from ctrflow.data.readers.quoting import Quotes
from ctrflow.data.readers.text import EmptyLines, joined, read_lines
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.types import type_of
from ctrflow.data.values.checking import RawRows
from ctrflow.data.values.columns import SINGLE_IDS, Column, fold
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError, Remedy, quote
from ctrflow.threads import ahead, in_threads
from ctrflow.wording import counted

TEXT_FACTOR = 4  # rows take about this many times as many bytes in text as in Parquet
HIVE_CELLS, HIVE_ITEMS = "\x01", "\x02"  # what Hive writes between cells, and between an array's items
_CLOSE_IT = 'Quote the whole cell, and write each quote in it as "". Or set {quoting} to none.'
_OPEN_QUOTE = InputError("a quote is not closed on its line.", Remedy.with_keys(_CLOSE_IT))


# A batch's table, its rows' numbers, and the error and the text of each bad row by its number.
_Parsed = tuple[pa.Table, np.ndarray, dict[int, tuple[InputError, str]]]


class _Rows(NamedTuple):
    """A batch of rows as text, with standard quoting."""

    rows: pa.Array
    numbers: np.ndarray
    unclosed: list[int]  # the indices of the rows that leave a quote open
    is_quoted: bool


class DelimitedFile:
    """A delimited file whose header has been found. `wanted` and `optional` are as in `find_header`."""

    def __init__(
        self, file: DataFile, form: FileFormat, wanted: Sequence[str], optional: Sequence[str]
    ) -> None:
        self._file, self._form = file, form
        self._header = find_header(file, form, wanted, optional)
        self.names, self.separator = self._header.names, self._header.separator
        self._delimiter = self.separator if len(self.separator.encode()) == 1 else STAND_IN
        self._skipped = form.skip_rows + self._header.titles + bool(self._header.line)  # lines above the rows
        self.piece: Piece | None = None  # if this is set, only its rows are read
        self.end = FileEnd()

    def pieces(self, size: int) -> list[Piece]:
        """Returns pieces of about `size` bytes, or none if the file must be read from its start."""
        # Where a comma is the expected decimal mark, each number with a point is evidence for later rows.
        if self._form.encoding or self._form.decimal == "," or self.separator == ";":
            return []
        pieces = text_pieces(Path(self._file.url), TEXT_FACTOR * size, allows_commas=self.separator == ",")
        return pieces if pieces[1:] and pieces[1].before > self._skipped else []

    def batches(self, columns: dict[Column, int], quarantine: Quarantine) -> Iterator[RawRows]:
        """Yields the cells of `columns` as text. Each column is given with its index in `names`."""
        if self._header.titles:
            tell_once(f"{self._file}: passing over {counted(self._header.titles, 'line')} above the table")
        places = sorted(set(columns.values()))
        decimals = Decimals(self._file, self.separator, self._form.decimal)
        # Where every column may be null, a row of empty cells is a row. Otherwise it is an empty line.
        keeps_empty = len(places) == len(self.names) and not any(c.is_required for c in columns)
        texts = {column.name for column in columns if type_of(column).is_text}
        for table, numbers, bad in self._tables(places, keeps_empty, quarantine.limit):
            for number, (error, text) in sorted(bad.items()):
                quarantine.add(error.at(str(self._file), number), text.replace(STAND_IN, self.separator))
            if len(numbers):
                cells = {c.name: self._cells(c, table[str(place)].chunk(0)) for c, place in columns.items()}
                numeric = {name: values for name, values in cells.items() if name not in texts}
                ids = {c.name: cells[c.name] for c in columns if c.role in SINGLE_IDS}
                yield RawRows(cells | decimals.rewrite_batch(numeric, ids, numbers), numbers)

    def _tables(self, places: list[int], keeps_empty: bool, most_malformed: int) -> Iterator[_Parsed]:
        """Yields each batch with its columns at `places`. Threads parse several batches at once."""

        def parsed(batch: _Rows) -> tuple[pa.Array, np.ndarray, _Parsed]:
            rows, numbers, unclosed, is_quoted = batch
            bad = {int(numbers[row]): (_OPEN_QUOTE, rows[row].as_py().rstrip("\n")) for row in unclosed}
            is_no_row = self._are_no_rows(rows, numbers, keeps_empty)
            is_no_row[unclosed] = True
            kept, numbers = rows.filter(~is_no_row) if is_no_row.any() else rows, numbers[~is_no_row]
            table, malformed = self._parse(kept, places, is_quoted, most_malformed)
            bad |= {int(numbers[row.number - 1]): (self._wrong_width(row), row.text) for row in malformed}
            numbers = np.delete(numbers, [row.number - 1 for row in malformed])[: len(table)]
            return rows, is_no_row, (table, numbers, bad)

        empty_lines = EmptyLines(self._file, self.piece.before if self.piece else 0)
        for rows, is_no_row, result in in_threads(parsed, ahead(self._rows())):
            empty_lines.drop(rows, is_no_row)  # which counts them
            yield result

    def _rows(self) -> Iterator[_Rows]:
        """Yields batches of whole rows. Only this step must see the file's lines in their order."""
        header = self._header.line or ""
        quotes = Quotes(str(self._file), self._delimiter, len(self.names), self._form.quoting, header)
        rest, count = (
            pa.array([], pa.string()),
            max(self.piece.before - self._skipped, 0) if self.piece else 0,
        )
        for lines in chain(self._body(), [rest]):
            is_last, lines = not len(lines), pa.concat_arrays([rest, lines]) if len(rest) else lines
            rows, unclosed, rest = quotes.standardise(lines, is_last)
            if not len(rest):
                self.end.note_rows(count + len(rows))
            yield _Rows(rows, count + 1 + np.arange(len(rows)), unclosed, quotes.style != "none")
            count += len(rows)

    def _body(self) -> Iterator[pa.Array]:
        """Yields the lines below the header, with a separator of one byte."""
        piece, skip = self.piece, self._skipped
        self.end.is_open = False  # the file may have been read before
        if piece:
            skip = max(skip - piece.before, 0)
            batches = read_lines(self._file, None, span=piece.span, before=piece.before, end=self.end)
        else:
            batches = read_lines(self._file, self._form.encoding, end=self.end)
        for lines in batches:
            lines, skip = lines[skip:], max(skip - len(lines), 0)
            if len(lines) and self._delimiter == STAND_IN:
                yield pc.replace_substring(lines, self.separator, STAND_IN)
            elif len(lines):
                yield lines

    def _are_no_rows(self, rows: pa.Array, numbers: np.ndarray, keeps_empty: bool) -> np.ndarray:
        """Returns which rows are empty, or are the header again, as when files were joined end to end."""
        gap, header = rf'[\s"\x{{a0}}{re.escape(self._delimiter)}]', [*filter(None, map(fold, self.names))]
        name = "|".join(re.escape(name) for name in self.names[:100] if name)
        doubtful = pc.match_substring_regex(rows, f"(?i)^{gap}*($|({name}){gap}+({name}){gap})")
        if not doubtful.true_count:
            return np.zeros(len(rows), bool)
        found = np.array(is_blank := pc.match_substring_regex(rows, f"^{gap}*$"), bool)
        if keeps_empty:
            found &= np.asarray(pc.count_substring(rows, self._delimiter)) != len(self.names) - 1
        for row in rows.filter(pc.and_not(doubtful, is_blank)).unique().to_pylist():
            names, is_it = [*filter(None, map(fold, split_line(row, self._delimiter)))], pc.equal(rows, row)
            if names == header:
                found |= np.asarray(is_it)
            elif sorted(names) == sorted(header):
                cause, number = "this is the header again, in another order.", numbers[np.argmax(is_it)]
                raise InputError(cause, "Cut the file in two here.", file=str(self._file), row=int(number))
        return found

    def _parse(
        self, rows: pa.Array, places: list[int], is_quoted: bool, most_malformed: int
    ) -> tuple[pa.Table, list[arrow_csv.InvalidRow]]:
        """Returns the columns at `places`, and the rows of another width, which the table lacks.

        It gives up, with an empty table, at the first such row beyond `most_malformed`.
        """
        malformed, chosen = list[arrow_csv.InvalidRow](), list(map(str, places))

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            malformed.append(row)
            return "skip" if len(malformed) <= most_malformed else "error"

        data, names = joined(rows), list(map(str, range(len(self.names))))
        # With threads, Arrow does not number the malformed rows.
        reading = arrow_csv.ReadOptions(use_threads=False, column_names=names, block_size=len(data) + 1)
        parsing = arrow_csv.ParseOptions(
            delimiter=self._delimiter,
            quote_char=is_quoted and '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        )
        as_text = dict.fromkeys(chosen, pa.string())  # so that "007" keeps its zeros
        converting = arrow_csv.ConvertOptions(check_utf8=False, include_columns=chosen, column_types=as_text)
        try:
            return arrow_csv.read_csv(pa.BufferReader(data), reading, parsing, converting), malformed
        except pa.ArrowInvalid:
            if len(rows) and len(malformed) <= most_malformed:
                raise
            return pa.table({}), malformed

    def _cells(self, column: Column, cells: pa.Array) -> pa.Array:
        if self.separator == HIVE_CELLS:
            return pc.replace_substring(cells, HIVE_ITEMS, column.separator)
        return pc.replace_substring(cells, STAND_IN, self.separator) if self._delimiter == STAND_IN else cells

    def _wrong_width(self, row: arrow_csv.InvalidRow) -> InputError:
        text = quote(row.text.replace(STAND_IN, self.separator))
        return InputError(
            f"{text} has {counted(row.actual_columns, 'cell')}, "
            f"but there {'is' if len(self.names) == 1 else 'are'} {counted(len(self.names), 'column')}.",
            f"Give the row one cell for each column, and quote cells that hold {quote(self.separator)}.",
        )
