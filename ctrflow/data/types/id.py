"""Ids: the values of categorical columns.

An id is text, so that it is the same id from every source: 7, 7.0, "7", "7.0" and "7e+00" all give "7",
while "007" stays itself, and integers of any size stay distinct.
"""

import re
import unicodedata
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.dictionaries import encode, positions
from ctrflow.data.storage.hashing import fnv1a, mix, text_buffers
from ctrflow.data.types.base import ColumnType, DriftKind, WireType
from ctrflow.data.values.cells import (
    BadCells,
    BadColumn,
    BadValue,
    Cells,
    each,
    from_dictionary_errors,
    is_text,
    not_utf8,
    single_values,
    text_of,
    values_of,
)
from ctrflow.data.values.columns import Column
from ctrflow.jit import jit

JSON_TYPES = ["string", "number", "boolean", "null"]  # the types that an id may have in a request

_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.0+", re.ASCII)
# A float with an exponent. It needs a point or a sign in the exponent, since 12e4 may be a hexadecimal id.
_SCIENTIFIC = re.compile(r"-?\d(\.\d*[eE][+-]?|[eE][+-])\d\d?|-?\d(\.\d*)?[eE]\+\d{3}", re.ASCII)
_WITH_PLUS = re.compile(r"-?\d[.,](?P<fraction>\d+)(?P<letter>[eE])\+(?P<exponent>\d\d)", re.ASCII)
_BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_LOST_DIGITS = "is a float so large that it has lost digits", "Store these ids as integers or text."
_ROUNDED = "was rounded when it was written, and has lost digits", "Export these ids again, as text."


class IdType(ColumnType):
    """The type of categorical columns and of groups. The checked form is dictionary-encoded text."""

    holds_ids = is_text = True

    def read_one(self, column: Column, value: object) -> str | None:
        return read_id(column, value)

    def read_many(self, column: Column, cells: Cells) -> pa.Array:
        return to_ids(column, cells)

    def wire_type(self, column: Column) -> WireType:
        return WireType("BYTES", {"description": "An id", "type": JSON_TYPES, "examples": ["7"]})

    def to_raw(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        return cells.cast(pa.string())

    def numbers(self, cells: pa.Array) -> None:
        return None

    def count_distinct(self, cells: pa.Array) -> int:
        return len(cells.dictionary)

    def hashes(self, cells: pa.Array) -> np.ndarray:
        """Returns the 64-bit FNV-1a of each id's text. A null gives 0."""
        return np.append(fnv1a(*text_buffers(cells.dictionary)), np.uint64(0)).take(positions(cells))

    def drift_signals(self, cells: pa.Array) -> dict[DriftKind, np.ndarray]:
        values = mix(np.zeros(len(cells), np.uint64), self.hashes(cells))
        return super().drift_signals(cells) | {"values": values}


def read_id(column: Column, value: object) -> str | None:
    """Returns one value as an id, or None for a null."""
    if isinstance(value, str):
        text = value.strip()
    else:
        if isinstance(value, np.float32 | np.float16) and abs(value) >= 2 << np.finfo(value.dtype).nmant:
            raise BadValue(*_LOST_DIGITS)  # the text would not show how few digits the float has
        text = text_of(value)
    if not text or text in column.nulls:
        return None
    if not (text.isascii() and text.isalnum()) and (text := _normalise(text)) in column.nulls:
        return None
    if column.codes and not (re.fullmatch("0|[1-9][0-9]{0,9}", text) and int(text) < column.codes):
        raise BadValue(
            f"is not a code from 0 to {column.codes - 1:,}", "Encode it as the training rows were."
        )
    return _BOOLEANS.get(text, text)


def to_ids(column: Column, cells: Cells) -> pa.DictionaryArray:
    """Reads a column as `read_id` would, into dictionary-encoded text."""
    if not isinstance(cells, list) and pa.types.is_float16(cells.type):
        cells = values_of(cells)  # `encodable` would widen them, and so hide how few digits they have
    if isinstance(cells, list):
        return pa.array(each(cells, partial(read_id, column)), pa.string()).dictionary_encode()
    encoded = encode(cells if pa.types.is_dictionary(cells.type) else encodable(cells))
    try:
        spelt = _distinct_ids(column, encoded.dictionary)
    except BadCells as bad:
        raise from_dictionary_errors(bad, encoded.indices) from None
    if spelt.null_count or (is_text(encoded.dictionary) and not spelt.equals(encoded.dictionary)):
        merged = spelt.dictionary_encode()  # "7" and "7.0" were two entries
        return pa.DictionaryArray.from_arrays(merged.indices.take(encoded.indices), merged.dictionary)
    return pa.DictionaryArray.from_arrays(encoded.indices, spelt, safe=False)


def _normalise(text: str) -> str:
    """Returns an id's one spelling: accents composed, and 7.0 or 7e+00 as 7. May raise BadValue."""
    if "\0" in text:  # pandas, and so NVTabular, would end the id there
        raise BadValue("holds a NUL character", "Remove it.")
    if not text.isascii():
        if re.search("[\ud800-\udfff]", text):
            raise not_utf8()
        return unicodedata.normalize("NFC", text)
    number = float(text) if _WHOLE_FLOAT.fullmatch(text) or _SCIENTIFIC.fullmatch(text) else None
    if number is not None and abs(number) >= 2**53:
        raise BadValue(*_LOST_DIGITS)
    if "+" in text and _was_rounded(text):
        raise BadValue(*_ROUNDED)
    return text if number is None else str(int(number) if number.is_integer() else number)


def _was_rounded(text: str) -> bool:
    """Returns whether a number with an exponent stops short of its last digit because its writer rounded it.

    A spreadsheet writes numbers of 12 digits or more as 1.23457E+11 or 1.2E+11, and C's %g keeps six digits,
    as in 1.23457e+06. A round number such as R's 1.2e+07 is exact. So is all that Java and Spark write, which
    has no plus sign.
    """
    if not (match := _WITH_PLUS.fullmatch(text)):
        return False
    fraction, exponent = match["fraction"], int(match["exponent"])
    is_from_spreadsheet = match["letter"] == "E" and exponent >= 11
    return len(fraction) < exponent and (is_from_spreadsheet or len(fraction.rstrip("0")) >= 5)


def encodable(cells: pa.Array) -> pa.Array:
    """Returns the cells as single values that can be ids. Raises BadColumn for times and nested values."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_time(cells.type) or pa.types.is_duration(cells.type):
        raise BadColumn(
            f"this holds {cells.type}, which has no one spelling as an id.", "List it under times."
        )
    return single_values(cells)


def _distinct_ids(column: Column, distinct: pa.Array) -> pa.Array:
    """Returns `read_id` of each distinct value. Plain texts skip that call, since they would not change."""
    values = encodable(distinct)
    if pa.types.is_integer(values.type):
        values = values.cast(pa.string())
    if column.codes or not is_text(values):
        return pa.array(each(values_of(values), partial(read_id, column)), pa.string())
    words = special_words(column)
    may_change, is_short = _scan(*text_buffers(values), max(len(word) for word in words))
    if is_short.any():
        may_change[is_short] |= np.asarray(pc.is_in(values.filter(is_short), pa.array(words)))
    if not may_change.any():
        return values
    try:
        respelt = each(values.filter(may_change).to_pylist(), partial(read_id, column))
    except BadCells as bad:
        entries = np.flatnonzero(may_change)
        raise BadCells({int(entries[n]): cause for n, cause in bad.causes.items()}) from None
    return pc.replace_with_mask(values, may_change, pa.array(respelt, pa.string()))


def special_words(column: Column) -> list[str]:
    """Returns the plain texts that `read_id` changes: the spellings of null, and of true and false."""
    return ["", *column.nulls, *_BOOLEANS]


@jit(nogil=True)
def _scan(data: np.ndarray, offsets: np.ndarray, longest_word: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two [texts] bool: which texts `read_id` might respell, and which could be a special word.

    Text n is the UTF-8 bytes `data[offsets[n] : offsets[n + 1]]`.
    """
    may_change, lengths = np.zeros(len(offsets) - 1, np.bool_), offsets[1:] - offsets[:-1]
    for row in range(len(may_change)):
        may_change[row] = may_be_respelt(data, offsets[row], offsets[row + 1])
    return may_change, lengths <= longest_word


@jit(inline="always")
def may_be_respelt(data: np.ndarray, start: int, stop: int) -> bool:
    """Returns whether `read_id` might change the UTF-8 text in `data[start:stop]`, special words apart.

    `read_id` leaves printable ASCII as it is, unless the text is padded, holds "+" or ".0", or is a float
    with an exponent.
    """
    may_change = False
    for at in range(start, stop):
        byte = data[at]
        if not _is_plain(byte):
            may_change |= (
                not ord(" ") <= byte <= ord("~")
                or byte == ord("+")
                or (byte == ord(" ") and (at == start or at == stop - 1))
                or (byte == ord(".") and at + 1 < stop and data[at + 1] == ord("0"))
            )
    return may_change or _may_have_exponent(data, start, stop)


@jit(inline="always")
def _may_have_exponent(data: np.ndarray, start: int, stop: int) -> bool:
    """Returns whether `data[start:stop]` starts as 1.5e7 or 1e-05 does, and ends in an exponent.

    It reads only the two ends of the text, so that long ids such as UUIDs cost no more.
    """
    if stop - start < 4:
        return False
    second, at = start + 1 + (data[start] == ord("-")), stop - 2
    if data[second] != ord(".") and data[second + 1] != ord("-"):
        return False
    while at > second and ord("-") <= data[at] <= ord("9"):
        at -= 1
    return data[at] in (ord("e"), ord("E")) and stop - at <= 4


@jit(inline="always")
def has_only_plain_ids(data: np.ndarray, start: int, stop: int, separator: int) -> bool:
    """Returns True only if `may_be_respelt` is false for every id of the bag in `data[start:stop]`.

    The loop has no branch, so the compiler can take many bytes at once.
    """
    is_plain = True
    for at in range(start, stop):
        is_plain &= _is_plain(data[at]) | (data[at] == np.uint8(separator))
    return is_plain


@jit(inline="always")
def _is_plain(byte: int) -> bool:
    """Returns whether a byte is printable ASCII above ".", and so cannot make `read_id` respell an id."""
    return bool((byte > np.uint8(ord("."))) & (byte <= np.uint8(ord("~"))))
