"""Dense values, labels and times from raw cells."""

import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.cells import BadCell, Cells, convert, is_text, plain, refuse

MAX_MAGNITUDE = 1e38  # models work in float32

_NULLS = pa.array(["na", "n/a", "nan", "null", "none", "\\n"])
_DATE = r"^\d{4}-\d\d-\d\d"
_ZONED = r"[T ][\d:.]+(Z|[+-]\d\d(:?\d\d)?)$"


def to_numbers(cells: Cells, advice: str) -> pa.Array:
    raw = plain(cells)
    numbers = convert(raw, _parse, f"is not a number. {advice}")
    refuse(
        raw, pc.greater(pc.abs(numbers), MAX_MAGNITUDE), "is too large: the limit is 1e38. Fix or empty it."
    )
    return numbers


def to_labels(cells: Cells) -> pa.Array:
    raw = plain(cells)
    cause = "is not a binary label. Write 1 (or true) for a click, and 0 (or false) for none."
    labels = convert(raw, _parse, cause)
    refuse(raw, pc.invert(pc.or_(pc.equal(labels, 0), pc.equal(labels, 1)).fill_null(False)), cause)
    return labels.cast(pa.int8())


def to_times(cells: Cells) -> pa.Array:
    """Numbers as they are, since only their order matters; dates as seconds since 1970, in UTC."""
    raw = plain(cells)
    cause = "is not a time. Use numbers throughout, or ISO 8601 throughout, such as 2024-01-31 18:00:00."
    is_dates = is_text(raw) and pc.match_substring_regex(raw[:1], _DATE).to_pylist() == [True]
    if pa.types.is_date(raw.type) or pa.types.is_timestamp(raw.type):
        times = _seconds(raw)
    else:
        times = convert(raw, _parse_dates if is_dates else _parse, cause)
    refuse(raw, pc.invert(pc.is_finite(times).fill_null(False)), cause)
    return times


def _parse(raw: pa.Array) -> pa.Array:
    if pa.types.is_temporal(raw.type):
        raise BadCell(0, f"this holds {raw.type}, not numbers. Derive a number from it first.")
    if is_text(raw):
        raw = pc.utf8_lower(raw)
        raw = pc.if_else(pc.is_in(raw, _NULLS), None, raw)
        raw = pc.if_else(pc.equal(raw, "true"), "1", pc.if_else(pc.equal(raw, "false"), "0", raw))
    numbers = raw.cast(pa.float64(), safe=False)
    return pc.if_else(pc.is_nan(numbers), None, numbers)


def _parse_dates(text: pa.Array) -> pa.Array:
    text = pc.replace_substring_regex(text, r"(\.\d{6})\d+", r"\1")
    zoned = pc.match_substring_regex(text, _ZONED)
    with_zone = pc.if_else(zoned, text, None).cast(pa.timestamp("us", "UTC"))
    without = pc.if_else(zoned, None, text).cast(pa.timestamp("us"))
    return pc.coalesce(_seconds(with_zone), _seconds(without))


def _seconds(dates: pa.Array) -> pa.Array:
    microseconds = dates.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)
