"""Reading ids and bags of ids from raw cells.

An id is text, so that it is the same id from every source: 7, 7.0, "7" and "7.0" all give "7", while "007"
stays itself, and integers of any size stay distinct.
"""

import json
import re
import unicodedata
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.dictionaries import encode
from ctrflow.data.storage.hashing import text_buffers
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

MAX_BAG_LENGTH = 100_000

_WHOLE_FLOAT = re.compile(r"(?:-?(0)|(-?[1-9]\d*))\.0+", re.ASCII)
_LARGE_FLOAT = re.compile(r"-?(\d(\.\d+)?[eE]\+(1[5-9]|[2-9]\d|\d{3})|\d{16,}\.0+)", re.ASCII)
_BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_LOST_DIGITS = "is a float so large that it has lost digits", "Store these ids as integers or text."
_LONG_BAG = f"is a bag of more than {MAX_BAG_LENGTH:,} ids, which is the limit", "Keep the latest."
_PRINTED_LIST = (
    r"""^(\[\s*(['"\d-]|null|None|nan)(?s:.)*\]|\[\s*\]|\[[^\],]*,[^\]]*\]"""
    r"|\{([^},]*,[^}]*)?\}|\([^),]*,[^)]*\))$"
)
_ITEM = r""""(?:[^"\\]|\\.)*+"|'[^'\\]*+'|-?\d++(?:\.\d*+)?|null|None|nan"""
_WRITTEN_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})(?:\s*+,\s*+|\s++|(?=\])))*+\]")  # by JSON, Python or NumPy
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def read_id(column: Column, value: object) -> str | None:
    """Returns one value as an id, or None for a null."""
    if isinstance(value, str):
        text = value.strip()
    else:
        if isinstance(value, np.float32 | np.float16) and abs(value) >= 2 << np.finfo(value.dtype).nmant:
            raise BadValue(*_LOST_DIGITS)  # its text would not show its precision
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


def read_bag(column: Column, value: object) -> list[str]:
    """Returns the ids in a list, or in text such as a|b|c or ["a", "b"]. Nulls give no ids."""
    ids = [read_id(column, item) for item in _items(column, value)]
    return [item for item in ids if item is not None]


def to_ids(column: Column, cells: Cells) -> pa.DictionaryArray:
    """Reads a column as `read_id` would, into dictionary-encoded text."""
    if isinstance(cells, list):
        return pa.array(each(cells, partial(read_id, column)), pa.string()).dictionary_encode()
    encoded = encode(cells if pa.types.is_dictionary(cells.type) else _encodable(cells))
    try:
        spelt = _distinct_ids(column, encoded.dictionary)
    except BadCells as bad:
        raise from_dictionary_errors(bad, encoded.indices) from None
    if spelt.null_count or (is_text(encoded.dictionary) and not spelt.equals(encoded.dictionary)):
        merged = spelt.dictionary_encode()  # "7" and "7.0" were two entries
        return pa.DictionaryArray.from_arrays(merged.indices.take(encoded.indices), merged.dictionary)
    return pa.DictionaryArray.from_arrays(encoded.indices, spelt, safe=False)


def to_bags(column: Column, cells: Cells) -> pa.ListArray:
    """Reads a column as `read_bag` would, into lists of dictionary-encoded text."""
    lengths, items = _flatten(column, cells)
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    try:
        ids = to_ids(column, items)
    except BadCells as bad:
        rows = np.searchsorted(offsets, [*bad.causes], side="right") - 1
        raise BadCells(dict(zip(rows.tolist(), bad.causes.values(), strict=True))) from None
    if ids.null_count:
        offsets = np.concatenate([[0], np.cumsum(ids.is_valid().to_numpy(zero_copy_only=False))])[offsets]
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), ids.drop_null())


def _normalise(text: str) -> str:
    if "\0" in text:  # pandas, and so NVTabular, would take it for the end of the id
        raise BadValue("holds a NUL character", "Remove it.")
    if not text.isascii():
        if re.search("[\ud800-\udfff]", text):
            raise not_utf8()
        return unicodedata.normalize("NFC", text)
    if _LARGE_FLOAT.fullmatch(text) and abs(float(text)) >= 2**53:
        raise BadValue(*_LOST_DIGITS)
    return (whole[1] or whole[2]) if (whole := _WHOLE_FLOAT.fullmatch(text)) else text


def _encodable(cells: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(cells.type) or pa.types.is_time(cells.type) or pa.types.is_duration(cells.type):
        raise BadColumn(
            f"this holds {cells.type}, which has no one spelling as an id.", "List it under times."
        )
    return single_values(cells)


def _distinct_ids(column: Column, distinct: pa.Array) -> pa.Array:
    """Returns `read_id` of each distinct value. Plain texts are returned without calling it."""
    values = _encodable(distinct)
    if pa.types.is_integer(values.type):
        values = values.cast(pa.string())
    if column.codes or not is_text(values):
        return pa.array(each(values_of(values), partial(read_id, column)), pa.string())
    words = special_words(column)
    is_odd, is_short = _scan(*text_buffers(values), max(len(word) for word in words))
    if is_short.any():
        is_odd[is_short] |= np.asarray(pc.is_in(values.filter(is_short), pa.array(words)))
    if not is_odd.any():
        return values
    try:
        respelt = each(values.filter(is_odd).to_pylist(), partial(read_id, column))
    except BadCells as bad:
        places = np.flatnonzero(is_odd)
        raise BadCells({int(places[n]): cause for n, cause in bad.causes.items()}) from None
    return pc.replace_with_mask(values, is_odd, pa.array(respelt, pa.string()))


def special_words(column: Column) -> list[str]:
    """Returns the plain texts that `read_id` changes: the spellings of null, and of true and false."""
    return ["", *column.nulls, *_BOOLEANS]


@jit(nogil=True)
def _scan(data: np.ndarray, offsets: np.ndarray, short: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns which texts `read_id` might respell, and which are short enough to be a special word."""
    is_odd, lengths = np.zeros(len(offsets) - 1, np.bool_), offsets[1:] - offsets[:-1]
    for row in range(len(is_odd)):
        is_odd[row] = may_be_respelt(data, offsets[row], offsets[row + 1])
    return is_odd, lengths <= short


@jit(inline="always")
def may_be_respelt(data: np.ndarray, start: int, stop: int) -> bool:
    """Returns whether `read_id` might change the text in `data[start:stop]`, if it is no special word.

    `read_id` leaves printable ASCII as it is, unless the text is padded, or holds "+" or ".0".
    """
    is_odd = False
    for at in range(start, stop):
        byte = data[at]
        if not _is_plain(byte):
            is_odd |= (
                not ord(" ") <= byte <= ord("~")
                or byte == ord("+")
                or (byte == ord(" ") and (at == start or at == stop - 1))
                or (byte == ord(".") and at + 1 < stop and data[at + 1] == ord("0"))
            )
    return is_odd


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
    return bool((byte > np.uint8(ord("."))) & (byte <= np.uint8(ord("~"))))


def _items(column: Column, value: object) -> list[object]:
    items: list[object]
    if isinstance(value, list | tuple | np.ndarray):
        items = list(value)
    elif isinstance(value, str | bytes):
        text, separator = text_of(value), column.separator
        if _WRITTEN_LIST.fullmatch(text):
            items = [_unquoted(item) for item in re.findall(_ITEM, text)]
        elif re.match(_PRINTED_LIST, text):
            raise BadValue("is a printed list", f"Write it as a{separator}b{separator}c, or as a JSON array.")
        else:
            items = [] if text in column.nulls else list(text.split(separator, MAX_BAG_LENGTH))
    else:
        items = [value]
    if len(items) > MAX_BAG_LENGTH:
        raise BadValue(*_LONG_BAG)
    return items


def _unquoted(item: str) -> str | None:
    if item.startswith('"'):
        try:
            return str(json.loads(item))
        except ValueError:
            raise BadValue("is a list with an escape that JSON does not have") from None
    return item[1:-1] if item.startswith("'") else None if item.isalpha() else item.removesuffix(".")


def _flatten(column: Column, cells: Cells) -> tuple[np.ndarray, Cells]:
    """Returns each bag's length, and the raw items of all bags in order."""
    lists = cells if isinstance(getattr(cells, "type", None), _LISTS) else None
    if lists is None:
        cells = cells if isinstance(cells, list) else _encodable(cells)
        if is_text(cells):
            text = pc.utf8_trim_whitespace(cells)
            if not pc.match_substring_regex(text, _PRINTED_LIST).true_count:
                text = pc.if_else(pc.is_in(text, pa.array(column.nulls, pa.string())), None, text)
                lists = pc.split_pattern(text, column.separator, max_splits=MAX_BAG_LENGTH)
    if lists is not None:
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        if lengths.max(initial=0) <= MAX_BAG_LENGTH:
            return lengths, pc.list_flatten(lists)
        cause = BadValue(*_LONG_BAG).about("this")
        raise BadCells(dict.fromkeys(np.flatnonzero(lengths > MAX_BAG_LENGTH).tolist(), cause))
    bags = each(cells if isinstance(cells, list) else values_of(cells), partial(_items, column))
    return np.array([len(bag) for bag in bags], np.int64), [item for bag in bags for item in bag]
