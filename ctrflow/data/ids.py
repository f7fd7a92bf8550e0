"""Ids and bags of ids from raw cells.

An id is text, so that it is the same id from every source: 7, 7.0, "7" and "7.0" all give "7", while
"007" stays itself, and integers of any size stay distinct.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.cells import BadCell, Cells, convert, is_text, plain, refuse

MAX_BAG_LENGTH = 100_000

_FLOAT_PAST_EXACT = r"^-?(\d(\.\d+)?[eE]\+(1[6-9]|[2-9]\d|\d{3})|\d{16,}\.0+)$"
_LOST_DIGITS = "is a float so large that it has lost digits. Store these ids as integers or text."
_PRINTED_LIST = r"""^(\[\s*['"\d-][^\]]*\]|\[([^\]]*,[^\]]*)?\]|\{([^}]*,[^}]*)?\}|\([^)]*,[^)]*\))$"""
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def to_ids(cells: Cells) -> pa.Array:
    for index, cell in enumerate(cells) if isinstance(cells, list) else []:
        if isinstance(cell, np.float32) and abs(cell) >= 2**24:  # its text would not show its precision
            raise BadCell(index, f"{cell} {_LOST_DIGITS}")
    raw = plain(cells)
    if pa.types.is_timestamp(raw.type) or pa.types.is_time(raw.type) or pa.types.is_duration(raw.type):
        raise BadCell(0, f"this holds {raw.type}, which has no one spelling as an id. Store it as text.")
    if pa.types.is_floating(raw.type):
        raw = _float_text(raw)
    elif pa.types.is_decimal(raw.type):
        raw = plain(raw.to_pylist())
    elif not is_text(raw):
        raw = convert(raw, lambda some: some.cast(pa.string()), "cannot be an id. Store it as text.")
    distinct = raw.dictionary_encode()  # spell each id once, however often it occurs
    try:
        return _spell(distinct.dictionary).take(distinct.indices)
    except BadCell as bad:
        raise BadCell(pc.index(distinct.indices, bad.index).as_py(), bad.cause) from None


def to_bags(cells: Cells, separator: str) -> pa.Array:
    """Lists, or text such as a|b|c. A null bag is empty, and nulls in a bag are no ids."""
    lengths, items = _flatten(cells, separator)
    if len(lengths) and lengths.max() > MAX_BAG_LENGTH:
        cause = f"the bag has {lengths.max():,} ids, and the limit is {MAX_BAG_LENGTH:,}. Keep the latest."
        raise BadCell(int(lengths.argmax()), cause)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    try:
        ids = to_ids(items)
    except BadCell as bad:
        raise BadCell(int(np.searchsorted(offsets, bad.index, side="right")) - 1, bad.cause) from None
    kept_before = np.concatenate([[0], np.cumsum(ids.is_valid().to_numpy(zero_copy_only=False))])
    return pa.ListArray.from_arrays(pa.array(kept_before[offsets], pa.int32()), ids.drop_null())


def _spell(text: pa.Array) -> pa.Array:
    # pandas, and so NVTabular, would take a NUL as the end of the id.
    refuse(text, pc.match_substring(text, "\0"), "holds a NUL character. Remove it.")
    floats = pc.if_else(pc.match_substring_regex(text, _FLOAT_PAST_EXACT), text, None).cast(pa.float64())
    refuse(text, pc.greater_equal(pc.abs(floats), 2.0**53), _LOST_DIGITS)
    text = pc.replace_substring_regex(text, r"^(?:-?(0)|(-?[1-9]\d*))\.0+$", r"\1\2")
    return pc.if_else(pc.match_substring_regex(text, "^(True|TRUE|False|FALSE)$"), pc.ascii_lower(text), text)


def _float_text(floats: pa.Array) -> pa.Array:
    """Spelt as Python spells them, which is also what pandas writes into a CSV file."""
    values = floats.to_numpy(zero_copy_only=False)
    refuse(floats, pa.array(np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)), _LOST_DIGITS)
    distinct, positions = np.unique(values, return_inverse=True)
    return plain([int(value) if value.is_integer() else value for value in distinct]).take(positions)


def _flatten(cells: Cells, separator: str) -> tuple[np.ndarray, Cells]:
    """Each bag's length, and all items in order."""
    if isinstance(cells, list):
        is_list = [isinstance(cell, list | tuple | np.ndarray) for cell in cells]
        if any(is_list):
            others = [None if listed else cell for cell, listed in zip(cells, is_list, strict=True)]
            split = _split(others, separator).to_pylist()
            bags = [c if listed else s or [] for c, s, listed in zip(cells, split, is_list, strict=True)]
            return np.array([len(bag) for bag in bags]), [item for bag in bags for item in bag]
    lists = cells if isinstance(getattr(cells, "type", None), _LISTS) else _split(cells, separator)
    return pc.list_value_length(lists).fill_null(0).to_numpy(), pc.list_flatten(lists)


def _split(cells: Cells, separator: str) -> pa.Array:
    text = plain(cells)
    if not is_text(text):
        text = to_ids(text)
    printed_list = pc.match_substring_regex(text, _PRINTED_LIST)
    refuse(text, printed_list, f"is a printed list. Write it as a{separator}b{separator}c, or use Parquet.")
    return pc.split_pattern(text, separator)
