"""CSV and TSV files, plain or compressed, as batches of raw cells."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from ctrflow.errors import InputError, quote

MAX_ROW_BYTES = 4 << 20

_TOO_LONG = "the row is over the limit of 4 MB, or has a quote that is never closed."
_OPEN_QUOTE = 'a quote is not closed on its line. Quote the whole cell, and write each quote in it as "".'


def header(path: Path, wanted: Sequence[str]) -> tuple[list[str], str]:
    """The column names, and the separator under which the first line has most of the wanted ones."""
    with _text(path) as text:
        line = text.readline(MAX_ROW_BYTES)
        if not line.strip():
            raise InputError(f"{path} has no header: its first line is empty, and should name the columns.")
        if "\0" in line or not _is_utf8(line):
            raise InputError(f"{path} is neither UTF-8 text nor Parquet. Save it as one of those.")
        choices = [(next(csv.reader([line], delimiter=separator)), separator) for separator in ",\t;|"]
    names, separator = max(choices, key=lambda c: (len({n.strip() for n in c[0]} & set(wanted)), len(c[0])))
    if names[-1].endswith(("\n", "\r")):
        raise InputError(f"{path}: a quote in the header is not closed. The header must be one line.")
    return [name.strip() for name in names], separator


def batches(path: Path, wanted: Sequence[str], numeric: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Cells come as bytes, so that Arrow guesses no types and "007" keeps its zeros."""
    names, separator = header(path, wanted)
    rows = 0
    try:
        with pa.input_stream(str(path)) as stream:
            for batch in arrow_csv.open_csv(
                stream,
                arrow_csv.ReadOptions(column_names=names, skip_rows=1, block_size=MAX_ROW_BYTES),
                # With one column, an empty line is a row whose value is null.
                arrow_csv.ParseOptions(
                    delimiter=separator, newlines_in_values=True, ignore_empty_lines=len(names) > 1
                ),
                arrow_csv.ConvertOptions(
                    include_columns=wanted, column_types=dict.fromkeys(wanted, pa.binary())
                ),
            ):
                for name in numeric if separator == ";" and not rows else []:
                    _refuse_ambiguous_points(batch[name], path, name)
                rows += len(batch)
                yield batch
    except pa.ArrowInvalid as error:
        if _check_rows(path, separator, len(names)):
            raise InputError(f"{path}, after row {rows}: {quote(error, 200)}") from error
        return  # Arrow also fails on a header with no line end after it
    # Arrow lets an unclosed quote swallow the rows after it. That shows as more lines than rows.
    if _count_lines(path) > rows + 1:
        _check_rows(path, separator, len(names))


def _refuse_ambiguous_points(cells: pa.Array, path: Path, column: str) -> None:
    """Where cells are separated by semicolons, a point often groups thousands."""
    grouped = pc.match_substring_regex(cells, r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$")
    if pc.any(grouped).as_py() and grouped.equals(pc.match_substring(cells, ".")):
        index = pc.index(grouped, True).as_py()
        raise InputError(
            f"{path}, row {index + 1}, column {column}: in a file with semicolons, the point in "
            f"{quote(cells[index].as_py().decode())} could mark decimals or thousands. "
            "Save the file with commas between cells, and no thousands separators."
        )


def _check_rows(path: Path, separator: str, width: int) -> int:
    """Raise for the first malformed row, or return the number of rows. Slower than Arrow, but strict."""
    row = -1
    with _text(path) as text:
        lines = iter(lambda: text.readline(MAX_ROW_BYTES + 1), "")
        reader = csv.reader(lines, delimiter=separator, strict=True)
        while True:
            first_line = reader.line_num + 1
            try:
                if not (cells := next(reader)):
                    continue
                fault = _row_fault(cells, separator, width)
            except StopIteration:
                return row
            except csv.Error as error:
                # Text after a closing quote, as in "Weird" Al, takes in no other row while on one line.
                harmless = reader.line_num == first_line and "expected after" in str(error)
                fault = None if harmless else _TOO_LONG if "limit" in str(error) else _OPEN_QUOTE
            row += 1
            if fault:
                raise InputError(f"{path}, row {row}: {fault}")


def _row_fault(cells: list[str], separator: str, width: int) -> str | None:
    line = separator.join(cells)
    if len(line) > MAX_ROW_BYTES:
        return _TOO_LONG
    if len(cells) != width:
        return (
            f"{quote(line)} has {len(cells)} cells, but the header has {width}. "
            f"Complete the row, or quote cells that hold {quote(separator)}."
        )
    # TSV is often written without quoting, so two stray quotes can enclose whole rows.
    if separator == "\t" and "\n" in line and all(p.count("\t") == width - 1 for p in line.split("\n")):
        return _OPEN_QUOTE
    return None


def _count_lines(path: Path) -> int:
    feeds = returns = 0
    with pa.input_stream(str(path)) as stream:
        last = b""
        while block := stream.read(MAX_ROW_BYTES):
            feeds, returns, last = feeds + block.count(b"\n"), returns + block.count(b"\r"), block[-1:]
    return max(feeds, returns) + (last not in b"\r\n")


@contextmanager
def _text(path: Path) -> Iterator[TextIO]:
    previous_limit = csv.field_size_limit(MAX_ROW_BYTES + 1)
    try:
        with io.TextIOWrapper(pa.input_stream(str(path)), "utf-8-sig", "surrogateescape", newline="") as text:
            yield text
    finally:
        csv.field_size_limit(previous_limit)


def _is_utf8(line: str) -> bool:
    return not any("\udc80" <= character <= "\udcff" for character in line)
