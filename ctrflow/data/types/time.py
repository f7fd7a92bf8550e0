"""Times, which are read as seconds since 1970. A time without a zone is in UTC."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.data import TIME_UNITS
from ctrflow.data.types.base import ColumnType, WireType
from ctrflow.data.types.number import cast_numbers, is_null, parse_number
from ctrflow.data.values.cells import (
    Ambiguous,
    BadValue,
    Cells,
    each_distinct,
    is_text,
    refuse_nulls,
    single_values,
    text_of,
    without_nulls,
)
from ctrflow.data.values.columns import Column
from ctrflow.errors import Remedy

# In seconds, from 1973 to 2096. The same range in s, ms, us and ns never overlaps itself, so a number's size
# tells its unit.
EARLIEST, LATEST = 1e8, 4e9

_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_CLOCK = (
    r"(?:[T ,]+(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r" ?(?P<half>[AP]M)? ?(?:Z|UTC|GMT)?(?(minute)(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?))?"
)
_SPELLINGS = [
    re.compile(date + _CLOCK, re.IGNORECASE | re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        r"(?:[a-z]{3}, )?(?P<day>\d\d?)[- /](?P<month>[a-z]{3,9})[- /,]+(?P<year>\d{4})",
        r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
        r"(?P<either>\d\d?)[-/](?P<other>\d\d?)[-/](?P<year>\d{4})",
    )
]
# The common log format of Apache and nginx puts a colon between the date and the clock.
_COMMON_LOG = re.compile(r"^(\d\d?/[A-Za-z]{3}/\d{4}):")
_EITHER_ORDER = re.compile(r"\s*(\d\d?)[-/](\d\d?)[-/]\d{4}")
_SEND_A_TIME = "Send a time such as 2024-01-31T18:00:00Z."
_MISSING = (
    "is not a time",
    Remedy("Give the row one, or set such rows aside with data.max_bad_rows.", client=_SEND_A_TIME),
)
_NO_TIME = (
    "is not a time",
    Remedy("Write it as 2024-01-31 18:00:00, or give its pattern in time_format.", client=_SEND_A_TIME),
)


class TimeType(ColumnType):
    """The type of `data.time` and of calendar features. The checked form is float64 seconds since 1970.

    The values are not a drift signal, since times always move on. Only the share of nulls is watched.
    """

    def read_one(self, column: Column, value: object) -> float | None:
        return read_time(column, value)

    def read_many(self, column: Column, cells: Cells) -> pa.Array:
        return to_times(column, cells)

    def wire_type(self, column: Column) -> WireType:
        schema = {
            "description": "A time",
            "type": ["string", "number", "null"],
            "examples": ["2030-01-31T12:00:00Z"],
        }
        return WireType("BYTES", schema)

    def to_raw(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.floor(pc.multiply(cells, 1e6)).cast(pa.int64()).cast(pa.timestamp("us", "UTC"))

    def count_distinct(self, cells: pa.Array) -> int:
        return len(cells.drop_null().unique())


def read_time(column: Column, value: object, day_first: bool | None = None) -> float | None:
    """Returns one value as seconds, or None for a null feature.

    `day_first` settles dates such as 01/02/2024. The column of `data.time` may also hold a number of no known
    unit, such as a counter, since the split needs only the rows' order.
    """
    number = parse_number(text := text_of(value))
    if is_null(column, text, number):
        if column.role == "time":
            raise BadValue(*_MISSING)
        return None
    if column.time_format and column.time_format not in TIME_UNITS:
        try:
            return _seconds(datetime.strptime(re.sub(r"^(\d+)\.0+$", r"\1", text), column.time_format))
        except ValueError:
            if not re.match(r"\d{4}-\d\d-\d\d", text):
                remedy = Remedy("Fix the value, or check time_format.", client=_SEND_A_TIME)
                raise BadValue(f"does not fit the pattern {column.time_format}", remedy) from None
    if text.lower() in ("true", "false") or number is None:
        return _parse_date(text, day_first)
    if unit := TIME_UNITS.get(column.time_format or ""):
        if not abs(number / unit) < 1e11:
            remedy = Remedy("Check time_format.", client=_SEND_A_TIME)
            raise BadValue(f"is no time since 1970 in {column.time_format}", remedy)
        return number / unit
    for unit in TIME_UNITS.values():
        if EARLIEST <= number / unit < LATEST:
            return number / unit
    if column.role == "time" and np.isfinite(number):
        return number
    remedy = Remedy("Give its unit (s, ms, us, ns) or its pattern in time_format.", client=_SEND_A_TIME)
    raise BadValue("is no time since 1970", remedy)


def to_times(column: Column, cells: Cells) -> pa.Array:
    """Reads a column as `read_time` would, into float64."""
    cells = single_values(cells)
    times = None if isinstance(cells, list) else _read_in_bulk(column, cells)
    if times is None:
        # Only data.time may learn the order of day and month from other rows. A feature's value must not
        # depend on the rest of its batch.
        day_first = _find_order(cells) if column.role == "time" else None
        times = each_distinct(cells, partial(read_time, column, day_first=day_first), pa.float64())
    if column.role == "time":
        refuse_nulls(times, *_MISSING)
    return times


def may_be_digit_dates(batches: Iterable[np.ndarray]) -> bool:
    """Returns whether these seconds could all be misread dates written as digits, such as 202401311805."""
    # Each layout has the factor that brings the digits back, and the fields that follow the year.
    layouts = [(1, "mdH"), (1, "mdHM"), (1000, "mdHM"), (1000, "mdHMS")]
    is_empty = True
    for seconds in filter(len, batches):
        for some in (seconds[:100], seconds):  # a few real times rule out every layout
            layouts = [(unit, fields) for unit, fields in layouts if _fit_layout(some * unit, fields)]
        is_empty = False
        if not layouts:
            return False
    return not is_empty


def _fit_layout(numbers: np.ndarray, fields: str) -> bool:
    """Returns whether each number is a year, followed by these fields of two digits."""
    limits = {"m": (1, 12), "d": (1, 31), "H": (0, 23), "M": (0, 59), "S": (0, 59)}
    digits = np.rint(numbers)
    for low, high in map(limits.__getitem__, reversed(fields)):
        digits, value = np.divmod(digits, 100)
        if value.min() < low or value.max() > high:
            return False
    return bool(((digits >= 10) & (digits < 100) | (digits >= 1980) & (digits < 2100)).all())


def _read_in_bulk(column: Column, cells: pa.Array) -> pa.Array | None:
    """Reads timestamps, ISO 8601 or numbers of one unit with Arrow. Returns None for any other column."""
    if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        return _timestamp_seconds(cells)
    if column.time_format not in (None, *TIME_UNITS) or pa.types.is_boolean(cells.type):
        return None
    if (numbers := cast_numbers(cells, column.nulls)) is not None:
        low, high = (bound.as_py() for bound in pc.min_max(numbers).values())
        if low is None:
            return numbers
        for name, unit in TIME_UNITS.items():
            if name == column.time_format and max(-low, high) / unit < 1e11:
                return pc.divide(numbers, unit)
            if not column.time_format and low / unit >= EARLIEST and high / unit < LATEST:
                return pc.divide(numbers, unit)
        is_counter = column.role == "time" and not column.time_format and -np.inf < low <= high < LATEST
        return numbers if is_counter else None
    # Arrow would take the "-05" of "2024-01-31 18-05" for a zone, so such text is left to `read_time`.
    is_iso = is_text(cells) and not pc.match_substring_regex(cells, r"[T ]\d\d[+-]").true_count
    for zone in (None, "UTC") if is_iso else ():
        try:
            return _timestamp_seconds(without_nulls(cells, column.nulls).cast(pa.timestamp("us", zone)))
        except pa.ArrowInvalid:
            continue
    return None


def _find_order(cells: Cells) -> bool | None:
    """Returns whether the day comes first in 01/02/2024, or None if the other dates here do not show it."""
    values = cells if isinstance(cells, list) else cells.unique().to_pylist()
    matches = [match for value in values if isinstance(value, str) and (match := _EITHER_ORDER.match(value))]
    orders = {int(m[1]) > 12 for m in matches if (int(m[1]) > 12) != (int(m[2]) > 12)}
    return orders.pop() if len(orders) == 1 else None


def _parse_date(text: str, day_first: bool | None) -> float:
    """Returns the seconds of a date, with or without a clock time, that is written in one of _SPELLINGS."""
    text = _COMMON_LOG.sub(r"\1 ", text[1:-1] if text[:1] + text[-1:] == "[]" else text)
    match = next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)), None)
    if not match:
        raise BadValue(*_NO_TIME)
    field = match.groupdict(default="")
    if "either" in field:
        either, other = int(field["either"]), int(field["other"])
        if day_first is None and either != other and max(either, other) <= 12:
            remedy = 'Set time_format, such as "%d/%m/%Y", or write it as 2024-01-31.'
            raise Ambiguous("could have its day or its month first", Remedy(remedy, client=_SEND_A_TIME))
        day, month = (either, other) if day_first or either > 12 else (other, either)
    elif field["month"].isdigit():
        day, month = int(field["day"]), int(field["month"])
    else:
        names = (number for number, name in enumerate(_MONTHS, 1) if name.startswith(field["month"].lower()))
        day, month = int(field["day"]), next(names, 0)
    hour, minute, second, hours, minutes = (
        int(field[name] or 0) for name in ("hour", "minute", "second", "hours", "minutes")
    )
    if field["half"] and hour <= 12:
        hour = hour % 12 + 12 * (field["half"].upper() == "PM")
    micro = int(field["fraction"][:6].ljust(6, "0"))
    try:
        zone = timezone(timedelta(hours=hours, minutes=minutes) * (-1 if field["sign"] == "-" else 1))
        return _seconds(datetime(int(field["year"]), month, day, hour, minute, second, micro, zone))
    except ValueError:
        raise BadValue(*_NO_TIME) from None


def _seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _timestamp_seconds(dates: pa.Array) -> pa.Array:
    microseconds = dates.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)
