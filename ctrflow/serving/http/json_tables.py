"""Finding the rows in a body of POST /invocations, and reading them as columns if they are a plain table."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from ctrflow.data.values.packed_list import PackedList
from ctrflow.pointers import address
from ctrflow.serving.http.bodies import check_long_json
from ctrflow.serving.http.json_columns import to_columns
from ctrflow.serving.protocol.limits import MAX_ROWS

# A body with fewer bytes or rows is read sooner as Python values.
MIN_BYTES, MIN_ROWS = 8 << 10, 32
_SAMPLE_BYTES = 128 << 10  # rows are counted only this far into a body

_ABSENT = msgspec.Raw()


class _Split(msgspec.Struct):
    data: msgspec.Raw = _ABSENT


class _Body(msgspec.Struct):
    """Where a body has its rows. msgspec checks the syntax of a `Raw`, and gives a view of its bytes."""

    dataframe_split: _Split | None = None
    dataframe_records: msgspec.Raw = _ABSENT
    instances: msgspec.Raw = _ABSENT
    inputs: None = None  # this form holds columns already, so the decoder stops as soon as it meets one


_DECODER = msgspec.json.Decoder(_Body)


class JsonTable(NamedTuple):
    """A body whose rows have been read as columns."""

    columns: list[PackedList | list[Any]]  # in the order of each row's values
    first_row_body: bytes  # the body without any row but the first


def has_many_rows(body: bytes) -> bool:
    """Guess from its opening brackets whether a body is worth reading as a table."""
    if len(body) < MIN_BYTES:
        return False
    sample = np.frombuffer(body, np.uint8)[:_SAMPLE_BYTES]
    return int(np.count_nonzero(sample | 32 == ord("{"))) >= MIN_ROWS  # or [


def read_table(body: bytes) -> JsonTable | None:
    """Return the body's rows as columns, or None unless they are a plain table in strict JSON and UTF-8.

    `to_columns` says what a plain table is. Strict JSON has no NaN, no byte order mark and no lone surrogate.
    """
    check_long_json(body)
    try:
        found = _DECODER.decode(body)
        if not body.isascii():
            body.decode()  # msgspec does not check the UTF-8 of a `Raw`
        split = found.dataframe_split
        if not (raw := split.data if split else found.dataframe_records or found.instances):
            return None
        text = np.frombuffer(raw, np.uint8)
        table = to_columns(text, is_records=not split)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if not table or table.rows > MAX_ROWS:
        return None
    start = address(text) - address(np.frombuffer(body, np.uint8))
    return JsonTable(table.columns, body[: start + table.first_row_stop] + body[start + len(text) - 1 :])
