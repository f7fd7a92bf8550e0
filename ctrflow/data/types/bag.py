"""Bags: the lists of ids in multi-hot columns."""

import json
import re
from collections.abc import Collection
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.hashing import mix_runs
from ctrflow.data.types.base import ColumnType, DriftKind, WireType
from ctrflow.data.types.id import JSON_TYPES, IdType, encodable, read_id, to_ids
from ctrflow.data.values.cells import (
    LISTS,
    BadCells,
    BadColumn,
    BadValue,
    Cells,
    each,
    is_text,
    text_of,
    values_of,
)
from ctrflow.data.values.columns import Column

MAX_BAG_LENGTH = 100_000

_LONG_BAG = f"is a bag of more than {MAX_BAG_LENGTH:,} ids, which is the limit", "Keep the latest."
_NESTED = "is nested, but a bag cannot hold lists or records", "Give each row one flat list of ids."
# Text that looks like a list of any length. It is refused, and never split, unless it also matches
# WRITTEN_LIST. Round brackets need a comma, since "(no genres listed)" is an id.
_PRINTED_LIST = (
    r"""^(\[[ \t\r\n]*(['"0-9\[({-]|null|None|nan|np\.)(?s:.)*\]|\[[^\]]*\]|\{[^}]*\}"""
    r"|\([^),]*,[^)]*\)|\(np\.(?s:.)*\))$"
)
_NUMBER = r"-?\d++(?:\.\d*+(?:[eE][+-]?\d++)?|[eE][+-]\d++)?"
_VALUE = rf""""(?:[^"\\]|\\.)*+"|'[^'\\]*+'|{_NUMBER}|null|None|nan"""
_ITEM = rf"np\.\w++\((?:{_VALUE})\)|{_VALUE}"  # NumPy 2 prints a scalar as np.int64(7)
# A list that can be read back, as JSON, Python or NumPy writes it.
WRITTEN_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})(?:\s*+,\s*+|\s++|(?=\])))*+\]")


class BagType(ColumnType):
    """The type of multi-hot columns. The checked form is a list of dictionary-encoded text.

    A checked column has no nulls, since a missing bag becomes an empty one.
    """

    holds_ids = is_text = True
    caption = "ids in a bag"

    def read_one(self, column: Column, value: object) -> list[str]:
        return read_bag(column, value)

    def read_many(self, column: Column, cells: Cells) -> pa.Array:
        return to_bags(column, cells)

    def wire_type(self, column: Column) -> WireType:
        schema = {"description": "A bag of ids", "type": ["array", *JSON_TYPES], "examples": [["3", "7"]]}
        return WireType("BYTES", schema)

    def to_raw(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        return cells.cast(pa.list_(pa.string()))

    def is_missing(self, cells: pa.Array) -> np.ndarray:
        return np.asarray(self.numbers(cells) == 0)

    def numbers(self, cells: pa.Array) -> np.ndarray:
        """Returns the length of each bag."""
        return np.asarray(pc.list_value_length(cells).fill_null(0), np.float64)

    def count_distinct(self, cells: pa.Array) -> int:
        return len(cells.values.dictionary)

    def mean_width(self, cells: pa.Array) -> float:
        return 1 + float(self.numbers(cells).mean())

    def hashes(self, cells: pa.Array) -> np.ndarray:
        """Returns `mix` over the hashes of each bag's ids, in order, starting from 0."""
        offsets = cells.offsets.to_numpy()
        return np.asarray(mix_runs(IdType().hashes(cells.flatten()), offsets - offsets[0]))

    def drift_signals(self, cells: pa.Array) -> dict[DriftKind, np.ndarray]:
        return {"lengths": self.numbers(cells)}


def read_bag(column: Column, value: object) -> list[str]:
    """Returns the ids in a list, or in text such as a|b|c or ["a", "b"]. Nulls give no ids."""
    ids = [read_id(column, item) for item in _items(column, value)]
    return [item for item in ids if item is not None]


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


def _items(column: Column, value: object) -> list[object]:
    """Returns the raw items of one bag, before they are read as ids."""
    items: list[object]
    if isinstance(value, list | tuple | np.ndarray):
        items = list(value)
        if not {list, tuple, dict, np.ndarray}.isdisjoint(map(type, items)):
            raise BadValue(*_NESTED)
    elif isinstance(value, str | bytes):
        text, separator = text_of(value), column.separator
        if text in column.nulls:
            items = []
        elif WRITTEN_LIST.fullmatch(text):
            items = [_unquoted(item) for item in re.findall(_ITEM, text)]
        elif re.match(_PRINTED_LIST, text):
            if re.match(r"\[ *[\[({]", text):
                raise BadValue(*_NESTED)
            raise BadValue("is a printed list", f"Write it as a{separator}b{separator}c, or as a JSON array.")
        else:
            items = list(text.split(separator, MAX_BAG_LENGTH))
    elif isinstance(value, Collection):
        raise BadValue(
            f"is a {type(value).__name__}, but a bag takes a list of ids",
            'Give a list, such as ["a", "b"] or [].',
        )
    else:
        items = [value]
    if len(items) > MAX_BAG_LENGTH:
        raise BadValue(*_LONG_BAG)
    return items


def _unquoted(item: str) -> object:
    """Returns the raw value of one item of a written list, or None for null, None and nan."""
    if item.startswith("np."):
        kind, item = item[3:-1].split("(", 1)
        if kind in ("float16", "float32") and re.fullmatch(_NUMBER, item):
            with np.errstate(over="ignore"):
                return np.dtype(kind).type(item)  # kept narrow, so that an id without its digits is refused
    if item.startswith('"'):
        try:
            return str(json.loads(item))
        except ValueError:
            raise BadValue("is a list with an escape that JSON does not have") from None
    return item[1:-1] if item.startswith("'") else None if item.isalpha() else item.removesuffix(".")


def _flatten(column: Column, cells: Cells) -> tuple[np.ndarray, Cells]:
    """Returns each bag's length, and the raw items of all bags in order."""
    lists = cells if isinstance(getattr(cells, "type", None), LISTS) else None
    if lists is not None and pa.types.is_nested(lists.type.value_type):  # type: ignore[union-attr]
        raise BadColumn(f"this {_NESTED[0]}.", _NESTED[1])
    if lists is None:
        cells = cells if isinstance(cells, list) else encodable(cells)
        if is_text(cells):
            text = pc.utf8_trim_whitespace(cells)
            text = pc.if_else(pc.is_in(text, pa.array(column.nulls, pa.string())), None, text)
            if not pc.match_substring_regex(text, _PRINTED_LIST).true_count:
                lists = pc.split_pattern(text, column.separator, max_splits=MAX_BAG_LENGTH)
    if lists is not None:
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        if lengths.max(initial=0) <= MAX_BAG_LENGTH:
            return lengths, pc.list_flatten(lists)
        cause = BadValue(*_LONG_BAG).about("this")
        raise BadCells(dict.fromkeys(np.flatnonzero(lengths > MAX_BAG_LENGTH).tolist(), cause))
    bags = each(cells if isinstance(cells, list) else values_of(cells), partial(_items, column))
    return np.array([len(bag) for bag in bags], np.int64), [item for bag in bags for item in bag]
