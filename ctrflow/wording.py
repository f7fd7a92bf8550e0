"""How times, shares, paths and summaries are written for people. This module is private."""

import shlex
from collections.abc import Container, Iterable, Sequence
from datetime import datetime
from pathlib import Path


def moment(time: datetime) -> str:
    """Writes a UTC time to the minute."""
    return f"{time:%Y-%m-%d %H:%M} UTC"


def period(start: datetime, end: datetime) -> str:
    """Writes "from START to END" for two UTC times, and names a day that they share once.

    Two times of the same minute give "at START".
    """
    if moment(start) == moment(end):
        return f"at {moment(start)}"
    last = f"{end:%H:%M} UTC" if start.date() == end.date() else moment(end)
    return f"from {start:%Y-%m-%d %H:%M} to {last}"


def length_of_time(seconds: float) -> str:
    """Writes a rounded length of time, such as "3 hours", in the largest unit that fits in it twice."""
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
    unit, size = next((pair for pair in units if seconds >= 2 * pair[1]), units[-1])
    return f"{seconds / size:,.0f} {unit}"


def percent(share: float) -> str:
    """Writes a share to a tenth of a percent, but never rounds some to none, or most to all."""
    text = f"{share:.1%}"
    if 0 < share < 1:
        return {"0.0%": "under 0.1%", "100.0%": "over 99.9%"}.get(text, text)
    return text


def counted(number: int, one: str, several: str | None = None) -> str:
    """Writes a number with the words that agree with it, such as "1 file" or "1,200 files".

    `several` is needed where the plural is not `one` with an s, as in "row is" and "rows are".
    """
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def sentence(clause: str) -> str:
    """Gives a clause a capital and a full stop."""
    return clause[:1].upper() + clause[1:] + "." * (not clause.endswith((".", "?")))


def log_time(time: float | datetime) -> str:
    """Returns a row's time, which is a plain number if the log's time column is only a counter."""
    return moment(time) if isinstance(time, datetime) else f"the time {time:.15g}"


def short_path(path: Path) -> str:
    """Returns a path as one would type it in a shell: quoted, and relative if it is under this folder."""
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def unused_name(name: str, taken: Container[str]) -> str:
    """Returns `name`, with as many underscores after it as it takes to differ from the user's names."""
    while name in taken:
        name += "_"
    return name


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a table's lines, with each column as wide as its longest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def titled(lines: Iterable[tuple[str, str]]) -> str:
    """Returns lines of a title and a text, with the texts aligned."""
    return "\n".join(f"{title:<9} {text}" for title, text in lines)
