"""Telling whether a column holds times, and how well it would serve to split by."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.inference.sample import MAX_BAD_SHARE
from ctrflow.data.types.time import LATEST, to_times
from ctrflow.data.values.cells import BadCells, BadColumn
from ctrflow.data.values.columns import Column

_WORDS = {"time", "timestamp", "stamp", "ts", "date", "datetime", "dt", "at", "hour", "day", "epoch", "when"}
_OF_THE_EVENT = {"time", "timestamp", "ts", "datetime", "event", "impression", "request", "log"}
_OF_SOMETHING_ELSE = r"birth|dob|born|sign|regist|join|releas|launch|first|last|expir|start|end|publish|since"
# Patterns of dates that are written as one number, by their count of digits.
_PACKED = {
    8: ("%Y%m%d", "%y%m%d%H"),
    10: ("%Y%m%d%H",),
    12: ("%Y%m%d%H%M",),
    14: ("%Y%m%d%H%M%S",),
}
_SINCE_1990 = 6.3e8


class Dates(NamedTuple):
    """A sampled column, read as times."""

    seconds: np.ndarray  # NaN for a null
    time_format: str | None
    is_real: bool = True  # whether these are seconds since 1970, and not a counter that is merely in order
    doubt: str = ""  # what the user should check, if anything


def read_dates(
    name: str, words: set[str], texts: Sequence[str | None], numbers: np.ndarray | None
) -> Dates | None:
    """Returns the column as times, or None if it holds none.

    `words` are the words of the column's name. `numbers` are its values if it is numeric, and otherwise None.
    """
    if numbers is None:
        return _from_text(name, texts)
    known, is_named = numbers[~np.isnan(numbers)], bool(words & _WORDS)
    patterns = _PACKED.get(len(f"{known.max():.0f}"), ()) if is_named else ()
    for pattern in patterns[::-1] if "hour" in words else patterns:
        seconds = _parse(name, texts, pattern)
        if seconds is not None and np.nanmin(seconds) > _SINCE_1990 and np.nanmax(seconds) < LATEST:
            return Dates(seconds, pattern)
    rises = (
        len(known) > 100 and (np.diff(known) >= 0).all() and "id" not in words and np.diff(known).max() > 1
    )
    if (
        (is_named or rises)
        and (seconds := _parse(name, texts, None)) is not None
        and np.nanmin(seconds) > _SINCE_1990
    ):
        return Dates(seconds, None)
    if words <= {"time", "timestamp", "ts"} and words and len(np.unique(known)) > 24:
        return Dates(numbers, None, is_real=False)
    return None


def why_unfit(name: str, dates: Dates) -> str | None:
    """Returns why the rows cannot be split by this column, or None if they can."""
    is_null = np.isnan(dates.seconds)
    if is_null.mean() > MAX_BAD_SHARE:
        return f"is null in {is_null.mean():.0%} of the rows"
    if len(np.unique(dates.seconds[~is_null])) < 3:
        return "has fewer than three different times"
    return None if fitness(name, set(), dates) > 0 else "seems to be the time of something else"


def fitness(name: str, words: set[str], dates: Dates) -> float:
    """Returns a score that is higher the more the column looks like the time of the logged event."""
    seconds = dates.seconds[~np.isnan(dates.seconds)]
    is_in_order = (np.diff(seconds) >= 0).mean() > 0.95
    is_of_other = re.search(_OF_SOMETHING_ELSE, name.lower()) is not None
    return (
        1
        + 2 * is_in_order
        + bool(words & _OF_THE_EVENT)
        - 2.5 * is_of_other
        + len(np.unique(seconds)) / len(seconds) / 4
    )


def follows_time(values: Sequence[Any], dates: Dates) -> bool:
    """Returns whether each value has one stretch of time to itself, as the day of a partition has."""
    ordered = [
        values[row] for row in np.argsort(dates.seconds, kind="stable") if not np.isnan(dates.seconds[row])
    ]
    stretches = 1 + sum(earlier != later for earlier, later in pairwise(ordered))
    return stretches == len(set(ordered))


def calendar_parts(dates: Dates) -> list[str]:
    """Returns which of "hour" and "weekday" the times span enough to be learnt from."""
    seconds = dates.seconds[~np.isnan(dates.seconds)]
    if not dates.is_real:
        return []
    days = (seconds.max() - seconds.min()) / 86_400
    return ["hour"] * bool(days >= 2 and len(np.unique(seconds // 3600 % 24)) > 2) + ["weekday"] * bool(
        days >= 14
    )


def _from_text(name: str, texts: Sequence[str | None]) -> Dates | None:
    first = next(text for text in texts if text)
    if not (match := re.match(r"\d\d?([-/])\d\d?[-/]\d{4}", first)):
        seconds = _parse(name, texts, None) if _parse(name, [first], None) is not None else None
        return None if seconds is None else Dates(seconds, None)
    clocks = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
    patterns = (
        order.replace("/", match[1]) + clock for order in ("%d/%m/%Y", "%m/%d/%Y") for clock in clocks
    )
    fits = [Dates(seconds, p) for p in patterns if (seconds := _parse(name, texts, p)) is not None]
    if len(fits) < 2:
        return fits[0] if fits else None
    shortest = min(fits, key=lambda dates: np.nanmax(dates.seconds) - np.nanmin(dates.seconds))
    return shortest._replace(doubt="check this: day and month could be the other way round")


def _parse(name: str, texts: Sequence[Any], pattern: str | None) -> np.ndarray | None:
    column = Column(name=name, role="calendar", time_format=pattern)
    try:
        return np.asarray(to_times(column, pa.array(texts, pa.string())).to_numpy(zero_copy_only=False))
    except (BadCells, BadColumn):
        return None
