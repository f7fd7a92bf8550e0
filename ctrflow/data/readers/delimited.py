"""Reading delimited text, such as CSV, as batches of raw cells.

Arrow parses a block whose every line is one row. Arrow can neither number a malformed row nor tell a line
break in quotes from a quote left open, so any other block goes through Python's csv, row by row.
"""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from ctrflow.config.data import FileFormat
from ctrflow.data.notices import tell_once
from ctrflow.data.readers.decimals import Decimals
from ctrflow.data.readers.header import STAND_IN, find_header, parse, split_line
from ctrflow.data.readers.text import MAX_ROW_BYTES, TOO_LONG, LineTooLong, blocks, refuse_emptiness
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.types import type_of
from ctrflow.data.values.checking import RawRows
from ctrflow.data.values.columns import SINGLE_IDS, Column, fold
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError, quote

MAX_ROW_LINES = 1000

_OPEN_QUOTE = "a quote is not closed on its line.", 'Quote the whole cell, and write each quote in it as "".'


class DelimitedFile:
    """A delimited file whose header has been found. `wanted` and `optional` are as in `find_header`."""

    def __init__(
        self, file: DataFile, form: FileFormat, wanted: Sequence[str], optional: Sequence[str]
    ) -> None:
        self._file, self._form = file, form
        self._header = find_header(file, form, wanted, optional)
        self.names, self.separator = self._header.names, self._header.separator
        self._folded = [*filter(None, map(fold, self.names))]
        self._rows = self._empty_lines = self._empty_bytes = 0  # empty lines are numbered as rows too

    def batches(self, columns: dict[Column, int], quarantine: Quarantine) -> Iterator[RawRows]:
        """Yields the raw cells of `columns`, each of which is given with its index in `names`.

        Cells come as bytes, so that Arrow guesses no types and "007" keeps its zeros.
        """
        if self._header.titles:
            tell_once(f"{self._file}: passing over {self._header.titles} line(s) above the table")
        places = sorted(set(columns.values()))
        # Where every column may be null, a row of empty cells is a row. Otherwise it is an empty line.
        keeps_empty = len(places) == len(self.names) and not any(c.is_required for c in columns)
        decimals = Decimals(self._file, self.separator, self._form.decimal)
        ids = {column.name for column in columns if column.role in SINGLE_IDS}
        textual = {column.name for column in columns if type_of(column).is_text}
        self._rows = self._empty_lines = self._empty_bytes = 0
        rest = b""
        try:
            for block in chain(self._body(), [b""]):
                block, is_last = rest + block, not block
                parsed, rest = self._parse_quickly(block, places, keeps_empty), b""
                if parsed is None:
                    parsed, rest = self._parse_slowly(block, places, keeps_empty, is_last, quarantine)
                refuse_emptiness(
                    self._file, self._rows - self._empty_lines, self._empty_lines, self._empty_bytes
                )
                arrays, numbers = parsed
                cells = {column.name: arrays[places.index(place)] for column, place in columns.items()}
                numeric = {name: array for name, array in cells.items() if name not in textual}
                cells |= decimals.rewrite_block(block, numeric, {name: cells[name] for name in ids}, numbers)
                if len(numbers):
                    yield RawRows(cells, numbers)
        except LineTooLong:
            raise InputError(TOO_LONG, file=str(self._file), row=self._rows + 1) from None

    def _body(self) -> Iterator[bytes]:
        skip = self._header.lines
        for block in blocks(self._file, self._form.encoding):
            *skipped, block = block.split(b"\n", skip)
            skip -= len(skipped)
            if block:
                yield block

    def _parse_quickly(
        self, block: bytes, places: list[int], keeps_empty: bool
    ) -> tuple[list[pa.Array], np.ndarray] | None:
        """Returns a block's columns and row numbers by Arrow, or None if some line is not exactly one row."""
        separator, width = self.separator.encode(), len(self.names)
        if b'"' in block and (
            len(separator) > 1 or re.search(rb"(^|\n|%b) +\"" % re.escape(separator), block)
        ):
            return None
        if len(separator) > 1:
            block, separator = block.replace(separator, STAND_IN.encode()), STAND_IN.encode()
        lines = block.count(b"\n")
        # Memory of Arrow's own: its threads abort the process if they let go of Python's while that exits.
        copy = pa.BufferOutputStream()
        # A quote left open on the last line would swallow this added row too, and so be noticed.
        copy.writelines([block, separator * (width - 1) + b"\n"])
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(copy.getvalue()),
                arrow_csv.ReadOptions(
                    column_names=list(map(str, range(width))), block_size=len(block) + width
                ),
                arrow_csv.ParseOptions(
                    delimiter=separator.decode(), newlines_in_values=True, ignore_empty_lines=False
                ),
                arrow_csv.ConvertOptions(
                    include_columns=list(map(str, places)),
                    column_types=dict.fromkeys(map(str, places), pa.binary()),
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != lines + 1:
            return None
        arrays = [column.combine_chunks()[:lines] for column in table.columns]
        numbers = self._rows + 1 + np.arange(lines)
        self._rows += lines
        if not len(doubtful := self._doubtful_rows(arrays)):
            return arrays, numbers
        texts = block.decode(errors="replace").split("\n")
        is_no_row: dict[str, bool] = {}  # equal lines are judged once, since there may be millions
        dropped = []
        for n in doubtful.tolist():
            if (text := texts[n]) not in is_no_row:
                is_no_row[text] = self._is_no_row(
                    split_line(text, separator.decode()), keeps_empty, numbers[n]
                )
            if is_no_row[text]:
                dropped.append(n)
                self._count_empty(text)
        kept = np.delete(np.arange(lines), dropped)
        return [array.take(kept) for array in arrays], numbers[kept]

    def _doubtful_rows(self, arrays: list[pa.Array]) -> np.ndarray:
        """Returns the rows that may be empty or a repeated header, judging by their first two cells."""
        names, has_accents = pa.array(["", *self._folded]), not "".join(self.names).isascii()

        def is_doubtful(cells: pa.Array) -> np.ndarray:
            text = pc.ascii_lower(pc.ascii_trim_whitespace(cells.view(pa.string())))
            return np.asarray(pc.is_in(text, names)) | (has_accents and ~np.asarray(pc.string_is_ascii(text)))

        return np.flatnonzero(reduce(np.logical_and, map(is_doubtful, arrays[:2])))

    def _is_no_row(self, cells: list[str], keeps_empty: bool, row: int) -> bool:
        """Returns whether a line is empty, or the header again, as when files were joined end to end."""
        if not any(cell.strip() for cell in cells):
            return not (keeps_empty and max(len(cells), 1) == len(self.names))
        if len(self._folded) < 2 or ((last := fold(cells[-1])) and last not in self._folded):
            return False
        names = [*filter(None, map(fold, cells))]
        if names != self._folded and sorted(names) == sorted(self._folded):
            raise InputError(
                "this is the header again, in another order.",
                "Cut the file in two here.",
                file=str(self._file),
                row=int(row),
            )
        return names == self._folded

    def _parse_slowly(
        self, block: bytes, places: list[int], keeps_empty: bool, is_last: bool, quarantine: Quarantine
    ) -> tuple[tuple[list[pa.Array], np.ndarray], bytes]:
        """Returns a block's columns and row numbers, and the lines of a row that the next block finishes."""
        lines = block.decode(errors="surrogateescape").split("\n")[:-1]
        rows, numbers, start = [], [], 0
        no_rows: set[str] = set()  # equal lines are judged once, since there may be millions
        while start < len(lines):
            if lines[start] in no_rows:
                self._rows += 1
                self._count_empty(lines[start])
                start += 1
                continue
            cells, stop = self._next_row(lines, start)
            text = "\n".join(lines[start:stop])
            if stop > len(lines) and not is_last and len(text) <= MAX_ROW_BYTES:
                break
            self._rows += 1
            if stop > start + 1 and (
                stop > min(len(lines), start + MAX_ROW_LINES) or not self._is_one_row(text, cells)
            ):
                quarantine.add(InputError(*_OPEN_QUOTE).at(str(self._file), self._rows), lines[start])
                stop = start + 1
            elif self._is_no_row(cells, keeps_empty, self._rows):
                no_rows.add(text)
                self._count_empty(text)
            elif len(cells) != len(self.names):
                quarantine.add(self._wrong_width(text, cells).at(str(self._file), self._rows), text)
            else:
                rows.append([cells[place].encode(errors="surrogateescape") for place in places])
                numbers.append(self._rows)
            start = stop
        arrays = [pa.array([row[n] for row in rows], pa.binary()) for n in range(len(places))]
        rest = "".join(line + "\n" for line in lines[start:]).encode(errors="surrogateescape")
        return (arrays, np.array(numbers, np.int64)), rest

    def _count_empty(self, line: str) -> None:
        self._empty_lines += 1
        self._empty_bytes += len(line) + 1

    def _next_row(self, lines: list[str], start: int) -> tuple[list[str], int]:
        """Returns a row's cells and the line after it, which is past the end if a quote is still open."""
        if '"' not in lines[start]:
            return lines[start].split(self.separator), start + 1
        stop = start

        def following() -> Iterator[str]:
            nonlocal stop
            while (stop := stop + 1) <= min(len(lines), start + MAX_ROW_LINES):
                yield lines[stop - 1] + "\n"

        return next(parse(following(), self.separator)), stop

    def _is_one_row(self, text: str, cells: list[str]) -> bool:
        """Returns whether several lines are one well-formed row, and not rows between two stray quotes."""
        separator, width = re.escape(self.separator), len(self.names)
        cell = rf'(?: *"(?:[^"]|"")*+" *|(?:(?!{separator})[^"\n])*+)'
        if len(cells) != width or not re.fullmatch(rf"{cell}(?:{separator}{cell})*+", text):
            return False
        # TSV is often written without quoting, so there even two well-placed quotes may be strays.
        return self.separator != "\t" or any(line.count("\t") != width - 1 for line in text.split("\n"))

    def _wrong_width(self, text: str, cells: list[str]) -> InputError:
        return InputError(
            f"{quote(text)} has {len(cells)} cells, but there are {len(self.names)} columns.",
            f"Complete the row, or quote cells that hold {quote(self.separator)}.",
        )
