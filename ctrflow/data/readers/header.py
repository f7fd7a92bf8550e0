"""Finding a delimited file's separator and header, by the names of the columns that are wanted.

A sniffer that judges by the rows' shape alone takes a title for the header. The names leave no such doubt.
DuckDB's sniffer also misreads other ordinary files in silence. It keeps the quotes of a cell that first
appears after its sample, and it joins two rows that lie between apostrophes.
"""

import csv
import re
from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

from ctrflow.config.data import FileFormat, Quoting
from ctrflow.data.readers.text import MAX_ROW_BYTES, read_lines, unsupported
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.values.columns import MAX_COLUMNS, fold
from ctrflow.errors import InputError, Remedy, quote

CRITEO_COLUMNS = ("label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))
SEPARATORS = (",", "\t", ";", "|", "::", "\x01", "^", " ")
MAX_TITLE_LINES = 30
STAND_IN = "\x1f"  # for a separator of several bytes, which neither Arrow nor csv takes
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")

# This limit is process-wide, so it is only ever raised.
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


class Header(NamedTuple):
    """How a delimited file is laid out below the lines of `skip_rows`."""

    names: list[str]
    separator: str
    titles: int  # how many lines come before the table
    line: str | None = None  # the header as it is written, if the file has one


def find_header(file: DataFile, form: FileFormat, wanted: Sequence[str], optional: Sequence[str]) -> Header:
    """Returns the layout in which a line near the top has most of the `wanted` names.

    If no line has enough of them, the names are `form.columns`, with all of the `optional` ones or none.
    """
    every = chain.from_iterable(batch.to_pylist() for batch in read_lines(file, form.encoding, 1 << 14))
    lines: list[str] = []
    for line in islice(every, form.skip_rows, form.skip_rows + MAX_TITLE_LINES + 1):
        if sum(map(len, lines)) < MAX_ROW_BYTES:
            lines.append(line)
    given = form.columns or (CRITEO_COLUMNS if form.format == "criteo" else ())
    separators = [form.separator] if form.separator else list(SEPARATORS)
    known = set(map(fold, [*wanted, *given]))

    def matches(header: Header) -> float:  # spaces come between a title's words too, so they count for less
        return len(set(map(fold, header.names)) & known) - 0.5 * (header.separator == " " != form.separator)

    candidates = [
        Header(split_line(line, separator, form.quoting), separator, place, line)
        for place, line in enumerate(lines)
        for separator in separators
        if line.strip() and (separator in line or separator == separators[0])
        if not (separator == " " != form.separator and "  " in line)  # that would be an aligned table
    ]
    best = max(candidates, key=matches, default=None)
    # In a file without a header, one cell may be a column's name by chance.
    if best and matches(best) >= max(min(len(wanted), len(given) // 2), 1.5 if given[1:] else 1):
        return _checked(best, lines, file, form)
    if given:
        without_optional = [name for name in given if fold(name) not in map(fold, optional)]
        return _headerless([list(given), without_optional], separators, lines, file)
    if not candidates:
        raise InputError(f"{file} has no header: it is empty, and its first line should name the columns.")
    widest = max(candidates, key=lambda header: (len(header.names) > 1, header.separator != " "))
    is_data = any(map(_NUMBER.fullmatch, widest.names)) or re.search('[{<]|":', str(widest.line))
    if wanted and (is_data or len(widest.names) < 2):
        raise unsupported(file, f"has no header with the column {quote(wanted[0])}")
    return widest  # the caller will say which of its names is nearest to a wanted one


def split_line(line: str, separator: str, quoting: Quoting | None = None) -> list[str]:
    """Returns the trimmed cells of one line."""
    if line.count(separator) > 10 * MAX_COLUMNS:  # far over the limit, so only their number matters
        return [""] * (line.count(separator) + 1)
    (cells,) = csv.reader(
        [line.replace(separator, STAND_IN)],
        delimiter=STAND_IN,
        skipinitialspace=True,
        quotechar=None if quoting == "none" else '"',
        escapechar="\\" if quoting == "backslash" else None,
    )
    return [cell.replace(STAND_IN, separator).strip() for cell in cells]


def _checked(header: Header, lines: list[str], file: DataFile, form: FileFormat) -> Header:
    (names, separator, titles, _), skipped = header, form.skip_rows
    if split_line(lines[titles].rstrip("\n") + separator, separator, form.quoting)[-1]:
        raise InputError(f"{file}: a quote in the header is not closed. The header must be one line.")
    for number, cells in enumerate((split_line(line, separator) for line in lines[:titles]), skipped + 1):
        is_filled = len(cells) == len(names) and 2 * sum(map(bool, cells)) > len(cells)
        if is_filled and any(map(_NUMBER.fullmatch, cells)):
            cause = f"line {number} looks like a row, but the header is on line {skipped + titles + 1}."
            remedy = Remedy.with_keys(f"Move the header up, or set {{skip_rows}} to {skipped + titles}.")
            raise InputError(cause, remedy, file=str(file))
    rows = [split_line(line, separator) for line in lines[titles + 1 :] if line.strip()]
    if len(rows) > 1 and all(len(cells) == len(names) + 1 and not cells[-1] for cells in rows):
        return header._replace(names=[*names, ""])  # each row ends with a separator
    return header


def _headerless(names: list[list[str]], separators: list[str], lines: list[str], file: DataFile) -> Header:
    """Returns the one of these lists of `names`, and the separator, that most lines have the width for."""
    rows = [line.replace('\\"', "") for line in lines if line.strip()]  # Spark's escaped quotes end no cell

    def fit(header: Header) -> float:
        count = sum(len(split_line(row, header.separator)) == len(header.names) for row in rows)
        # Spaces may be padding, while a tab or Hive's \x01 is hardly ever within a cell.
        return count * (0.25 if header.separator == " " else 1.01 if header.separator < " " else 1)

    best = max((Header(some, separator, 0) for some in names for separator in separators), key=fit)
    if rows and not fit(best):
        raise unsupported(file, f"has neither a header nor rows of {len(names[0])} cells")
    titles = next((n for n, line in enumerate(lines) if best.separator in line), 0)
    return best._replace(titles=titles if len(best.names) > 2 else 0)
