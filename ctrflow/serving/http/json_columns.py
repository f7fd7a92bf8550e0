"""Turning a JSON list of rows into columns, with no Python object for each value.

No JSON library gives columns of mixed types without those objects. So the text comes here after a library has
checked its syntax, and two compiled passes only move its values: one finds them, and the other writes each
column as the MessagePack that the encoder reads. Arrow converts the floats.

The passes read through pointers and test no bounds, so the text must be valid JSON.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from ctrflow.data.values.packed_list import PackedList
from ctrflow.jit import jit
from ctrflow.pointers import pointer

MAX_COLUMNS = 1000  # the request log keeps no more unread columns, and chooses among more by their records

# MessagePack's first bytes. Those for unsigned integers of 2, 4 and 8 bytes follow _UINT8.
_NULL, _FALSE, _TRUE, _FLOAT, _UINT8, _INT64 = 0xC0, 0xC2, 0xC3, 0xCB, 0xCC, 0xD3
_SHORT_TEXT, _TEXT, _LIST = 0xA0, 0xDB, 0xDD
_IS_GAP = np.isin(np.arange(256), list(b" \t\r\n,:"))  # by byte: whether it only separates values
_ENDS_WORD = _IS_GAP | np.isin(np.arange(256), list(b"]}"))  # a word is a number, true, false or null
_ENDS_RUN = np.isin(np.arange(256), list(b'"\\'))  # a run is the part of a text up to its end or an escape


class JsonColumns(NamedTuple):
    """The columns of a JSON list of rows, in the order of each row's values."""

    columns: list[PackedList | list[Any]]
    rows: int
    first_row_stop: int  # the position in the text just after the first row


def to_columns(text: np.ndarray, is_records: bool) -> JsonColumns | None:
    """Return the columns of `text`, which is valid JSON as uint8, or None if it is no plain table.

    A plain table is a list of lists of one length, or with `is_records`, of objects with the same keys in the
    same order. Its cells hold no objects and no lists of lists. A column with an escape, or with an integer
    of more than 64 bits, is parsed into Python values.
    """
    spans, first_row_stop = _find_cells(text, is_records)
    if not spans.size:
        return None
    packed, stops, float_places, float_offsets, float_text = _pack_columns(text, spans)
    if len(float_places):
        buffers = [None, pa.py_buffer(float_offsets), pa.py_buffer(float_text)]
        floats = pa.Array.from_buffers(pa.string(), len(float_places), buffers).cast(pa.float64())
        _write_floats(packed, float_places, floats.to_numpy().view(np.uint64))
    columns, start, view = list[PackedList | list[Any]](), 0, packed.data
    for stop in stops.tolist():
        data, start = bytes(view[start:stop]), stop
        columns.append(PackedList(data, len(spans)) if data[0] == _LIST else from_json(data))
    return JsonColumns(columns, len(spans), first_row_stop)


@jit(forceinline=True)
def _skip_gap(text: np.ndarray, at: int) -> int:
    """Return the first position from `at` on that holds neither white space, a comma nor a colon."""
    while _IS_GAP[text[at]]:
        at += 1
    return at


@jit(forceinline=True)
def _skip_scalar(text: np.ndarray, at: int) -> int:
    """Return the position just after the text or the word that starts at `at`."""
    if text[at] == ord('"'):
        while True:  # as one loop, each step would have to wait for the last byte's test for an escape
            at += 1
            while not _ENDS_RUN[text[at]]:
                at += 1
            at += 1
            if text[at - 1] == ord('"'):
                return at
    while not _ENDS_WORD[text[at]]:
        at += 1
    return at


@jit(nogil=True)
def _find_cells(json: np.ndarray, is_records: bool) -> tuple[np.ndarray, int]:
    """Return each cell's start and stop as [rows, columns, 2] int32, and where the first row stops.

    The array is empty if `json` is no plain table.
    """
    text, opening = pointer(np.int64(json.ctypes.data), np.uint8), ord("{") if is_records else ord("[")
    found = np.empty(len(json), np.int32)  # a cell takes at least two bytes of the text
    nothing = found[:0].reshape(0, 0, 2), 0
    if text[0] != ord("["):
        return nothing
    keys = np.empty((MAX_COLUMNS, 2), np.int64)  # the start and the length of each key of the first record
    spans = pointer(np.int64(found.ctypes.data), np.int32)
    at, rows, cells, width, first_row_stop = _skip_gap(text, 1), 0, 0, MAX_COLUMNS, 0
    while text[at] == opening:
        at, column = _skip_gap(text, at + 1), 0
        while text[at] | 32 != ord("}"):  # or ]
            if column == width:
                return nothing
            if is_records:
                if not rows:
                    keys[column, 0], keys[column, 1] = at, _skip_scalar(text, at) - at
                key, length = keys[column, 0], keys[column, 1]
                for byte in range(length):
                    if text[at + byte] != text[key + byte]:
                        return nothing
                at = _skip_gap(text, at + length)
            spans[2 * cells] = at
            if text[at] | 32 == ord("{"):  # or [
                if text[at] == ord("{"):
                    return nothing
                at = _skip_gap(text, at + 1)
                while text[at] != ord("]"):
                    if text[at] | 32 == ord("{"):
                        return nothing
                    at = _skip_gap(text, _skip_scalar(text, at))
                at += 1
            else:
                at = _skip_scalar(text, at)
            spans[2 * cells + 1] = at
            at, cells, column = _skip_gap(text, at), cells + 1, column + 1
        if not rows:
            width, first_row_stop = column, at + 1
        if column < width:
            return nothing
        at, rows = _skip_gap(text, at + 1), rows + 1
    if text[at] != ord("]"):
        return nothing
    return found[: 2 * cells].reshape(rows, width, 2), first_row_stop


@jit(forceinline=True)
def _write(out: np.ndarray, end: int, tag: int, number: int, size: int) -> int:
    """Write the byte `tag`, then `number` as `size` big-endian bytes, and return the position after them."""
    out[end] = tag
    for byte in range(size):
        out[end + size - byte] = np.uint64(number) >> np.uint64(8 * byte)
    return end + 1 + size


@jit(forceinline=True)
def _pack_text(text: np.ndarray, start: int, stop: int, out: np.ndarray, end: int) -> int:
    """Write the quoted `text[start:stop]` to `out[end:]`. Return the new end, or -1 if it has an escape."""
    length, has_escape = stop - start - 2, False
    end = _write(out, end, _SHORT_TEXT + length, 0, 0) if length < 32 else _write(out, end, _TEXT, length, 4)
    for byte in range(length):
        out[end + byte] = text[start + 1 + byte]
        has_escape |= text[start + 1 + byte] == ord("\\")
    return -1 if has_escape else end + length


@jit(forceinline=True)
def _pack_integer(text: np.ndarray, start: int, stop: int, out: np.ndarray, end: int) -> int:
    """Write the number `text[start:stop]` to `out[end:]`, and return the new end.

    The result is 0 for a float, and -1 for an integer of more than 64 bits.
    """
    is_negative, number, fits = text[start] == ord("-"), np.uint64(0), True
    for at in range(start + is_negative, stop):
        digit = np.uint64(text[at]) - np.uint64(ord("0"))
        if digit > np.uint64(9):
            return 0
        if at - start >= 19:
            fits &= bool(number <= (np.uint64(2**64 - 1) - digit) // np.uint64(10))
        number = np.uint64(10) * number + digit
    if not fits or (is_negative and number > np.uint64(2**63)):
        return -1
    if is_negative:
        return _write(out, end, _INT64, np.uint64(0) - number, 8)
    if number < np.uint64(128):
        return _write(out, end, np.int64(number), 0, 0)
    if number < np.uint64(1 << 16):
        return _write(out, end, _UINT8 + 1, number, 2)
    if number < np.uint64(1 << 32):
        return _write(out, end, _UINT8 + 2, number, 4)
    return _write(out, end, _UINT8 + 3, number, 8)


@jit(nogil=True)
def _pack_columns(json: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, ...]:
    """Write one column after another, from the `spans` of `_find_cells`.

    Returns the columns' uint8 bytes, and where each column stops. A column is a MessagePack list, or a JSON
    list if one of its values cannot be packed. Floats are left blank, so three more arrays follow: where each
    float's first byte is, and the floats' texts as the int32 offsets and the bytes of an Arrow array.
    """
    rows, width, _ = spans.shape
    # A value with its comma grows at most threefold, as -1 or 1.0 does, and each column has a header.
    packed, stops = np.empty(3 * len(json) + 5 * width, np.uint8), np.empty(width, np.int64)
    places, offsets = np.empty(len(json) // 4, np.int32), np.empty(len(json) // 4 + 1, np.int32)
    float_text = np.empty(len(json), np.uint8)
    text, out = pointer(np.int64(json.ctypes.data), np.uint8), pointer(np.int64(packed.ctypes.data), np.uint8)
    digits = pointer(np.int64(float_text.ctypes.data), np.uint8)
    end = floats = offsets[0] = 0
    for column in range(width):
        column_start, earlier_floats = end, floats
        end = _write(out, end, _LIST, rows, 4)
        for row in range(rows):
            at, cell_stop = np.int64(spans[row, column, 0]), np.int64(spans[row, column, 1])
            is_list, header, count = text[at] == ord("["), end, 0
            if is_list:
                at, cell_stop, end = _skip_gap(text, at + 1), cell_stop - 1, end + 5
            while at < cell_stop and end > 0:  # once for a scalar, and once for each value of a list
                stop, first, place = _skip_scalar(text, at) if is_list else cell_stop, text[at], end
                if first == ord('"'):
                    end = _pack_text(text, at, stop, out, end)
                elif first > ord("9"):
                    out[end] = _NULL if first == ord("n") else _TRUE if first == ord("t") else _FALSE
                    end += 1
                else:
                    end = _pack_integer(text, at, stop, out, end)
                if not end:  # a float
                    for byte in range(stop - at):
                        digits[offsets[floats] + byte] = text[at + byte]
                    places[floats], offsets[floats + 1] = place, offsets[floats] + stop - at
                    floats, end = floats + 1, place + 9
                at, count = _skip_gap(text, stop) if is_list else stop, count + 1
            if end < 0:
                floats, end = earlier_floats, _copy_column(json, spans[:, column], packed, column_start)
                break
            if is_list:
                _write(out, header, _LIST, count, 4)
        stops[column] = end
    return packed, stops, places[:floats], offsets, float_text


@jit(nogil=True)
def _copy_column(json: np.ndarray, spans: np.ndarray, out: np.ndarray, end: int) -> int:
    """Write the cells at `spans` [rows, 2] to `out[end:]` as a JSON list, and return the new end."""
    for row in range(len(spans)):
        out[end] = ord(",") if row else ord("[")
        for at in range(spans[row, 0], spans[row, 1]):
            end += 1
            out[end] = json[at]
        end += 1
    out[end] = ord("]")
    return end + 1


@jit(nogil=True)
def _write_floats(packed: np.ndarray, places: np.ndarray, bits: np.ndarray) -> None:
    """Fill in the floats that `_pack_columns` left blank, from their uint64 `bits`."""
    out = pointer(np.int64(packed.ctypes.data), np.uint8)
    for number in range(len(places)):
        _write(out, places[number], _FLOAT, bits[number], 8)
