"""Finding a delimited file's separator, its header, and where its rows begin."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ctrflow.config.data import FileFormat
from ctrflow.data.readers.text import MAX_ROW_BYTES, TOO_LONG, LineTooLong, blocks
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.values.columns import MAX_COLUMNS, fold
from ctrflow.errors import InputError, Remedy, quote

CRITEO_COLUMNS = ("label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))
SEPARATORS = (",", "\t", ";", "|", "::", "\x01", "^", " ")
MAX_TITLE_LINES = 30
STAND_IN = "\x1f"  # for a separator of several bytes, which neither Arrow nor csv takes

# This limit is process-wide, so it is only ever raised.
csv.field_size_limit(max(csv.field_size_limit(), 3 * MAX_ROW_BYTES))


class Header(NamedTuple):
    """How a delimited file is laid out."""

    names: list[str]
    separator: str
    lines: int  # how many lines come before the first row
    titles: int = 0  # how many of those lines are a title, which the user is told of


def find_header(file: DataFile, form: FileFormat, wanted: Sequence[str], optional: Sequence[str]) -> Header:
    """Returns the layout in which a line near the top has most of the `wanted` names.

    If no line has enough of them, the names are `form.columns`, with either all of the `optional` ones or
    none.
    """
    lines = _first_lines(file, form)
    given = form.columns or (CRITEO_COLUMNS if form.format == "criteo" else None)
    separators = list(dict.fromkeys([*filter(None, [form.separator]), *SEPARATORS]))
    known = set(map(fold, [*wanted, *(given or ())]))
    # From the top, and then from past `skip_rows`: files to score need not have the logs' preamble.
    places = [*range(form.skip_rows, len(lines)), *range(min(form.skip_rows, MAX_TITLE_LINES, len(lines)))]
    candidates = [
        Header(names, separator, place + 1, max(place - form.skip_rows, 0))
        for place in places
        for separator in separators
        if lines[place].strip() and (separator in lines[place] or separator == separators[0])
        if (names := split_line(lines[place], separator))
    ]
    best = max(candidates, key=lambda header: _matches(header, known), default=None)
    if best and _matches(best, known) >= (max(min(len(wanted), len(given) // 2), 1) if given else 1):
        return _checked(best, lines, file, form)
    if given:
        return _headerless(given, optional, lines, separators, file, form)
    if not candidates:
        raise InputError(f"{file} has no header: it is empty, and its first line should name the columns.")
    widest = max(candidates, key=lambda header: (header.separator != " ", len(header.names)))
    if wanted and any(map(_is_number, widest.names)):
        raise InputError(
            f"{file} has no header with the column {quote(wanted[0])}: it starts "
            f"{quote(lines[widest.lines - 1])}.",
            Remedy(
                "If it has no header, name its columns in data.columns.",
                flags="If it has no header, name its columns in --columns.",
            ),
        )
    return widest


def split_line(line: str, separator: str) -> list[str]:
    """Returns the trimmed cells of one line."""
    if line.count(separator) > 10 * MAX_COLUMNS:
        return [""] * (line.count(separator) + 1)
    return [cell.strip() for cell in next(parse(iter([line]), separator), [])]


def parse(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    """Yields the rows of `lines` as RFC 4180 defines them, but allows spaces before an opening quote."""
    if len(separator.encode()) == 1:
        return csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows = parse((line.replace(separator, STAND_IN) for line in lines), STAND_IN)
    return ([cell.replace(STAND_IN, separator) for cell in row] for row in rows)


def _first_lines(file: DataFile, form: FileFormat) -> list[str]:
    lines: list[str] = []
    try:
        for block in blocks(file, form.encoding, size=1 << 16):
            lines += block.decode(errors="replace").split("\n")[:-1]
            if len(lines) > form.skip_rows + MAX_TITLE_LINES or sum(map(len, lines)) > MAX_ROW_BYTES:
                break
    except LineTooLong:
        if not lines:
            raise InputError(f"{file}, line 1: {TOO_LONG}") from None
    return lines[: form.skip_rows + MAX_TITLE_LINES + 1]


def _matches(header: Header, known: set[str]) -> float:
    # A space comes between the words of a title too, so it needs more to show for it.
    return len(set(map(fold, header.names)) & known) - 0.5 * (header.separator == " ")


def _checked(header: Header, lines: list[str], file: DataFile, form: FileFormat) -> Header:
    names, separator = header.names, header.separator
    if len(list(parse(iter([lines[header.lines - 1] + "\n", "x\n"]), separator))) < 2:
        raise InputError(f"{file}: a quote in the header is not closed. The header must be one line.")
    for number, line in enumerate(lines[form.skip_rows : header.lines - 1], form.skip_rows + 1):
        cells = split_line(line, separator)
        if (
            len(cells) == len(names)
            and 2 * sum(map(bool, cells)) > len(cells)
            and any(map(_is_number, cells))
        ):
            raise InputError(
                f"line {number} looks like a row, but the header is on line {header.lines}.",
                Remedy(
                    f"Move the header up, or set data.skip_rows to {header.lines - 1}.",
                    flags=f"Move the header up, or set --skip-rows to {header.lines - 1}.",
                ),
                file=str(file),
            )
    rows = [split_line(line, separator) for line in lines[header.lines :] if line.strip()]
    if len(rows) > 1 and all(len(cells) == len(names) + 1 and not cells[-1] for cells in rows):
        return header._replace(names=[*names, ""])  # each row ends with a separator
    return header


def _headerless(
    given: Sequence[str],
    optional: Sequence[str],
    lines: list[str],
    separators: list[str],
    file: DataFile,
    form: FileFormat,
) -> Header:
    # A row's width cannot tell which one of two is missing.
    layouts = [list(given), [name for name in given if fold(name) not in map(fold, optional)]]
    rows = [line for line in lines[form.skip_rows :] if line.strip()]

    def fit(header: Header) -> float:
        count = sum(len(split_line(line, header.separator)) == len(header.names) for line in rows)
        return count / 4 if header.separator == " " != form.separator else count  # padding is spaces too

    best = max(
        (Header(names, separator, form.skip_rows) for names in layouts for separator in separators), key=fit
    )
    if rows and not fit(best):
        cells = max(len(split_line(rows[-1], separator)) for separator in separators[:-1])
        raise InputError(
            f"{file} has no header with the columns that are needed, and has rows of {cells} cells, not the "
            f"{len(given)} from {quote(given[0])} to {quote(given[-1])}.",
            Remedy("Check data.columns and data.separator.", flags="Check --columns and --separator."),
        )
    titles = 0
    while len(best.names) > 2 and rows and best.separator not in lines[form.skip_rows + titles]:
        titles += 1
    return best._replace(lines=form.skip_rows + titles, titles=form.skip_rows + titles)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"-?\d+([.,]\d+)?", cell) is not None
