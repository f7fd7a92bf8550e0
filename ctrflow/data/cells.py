"""Raw cells, their text, and finding the one that is wrong."""

import datetime
import decimal
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.errors import quote

Cells: TypeAlias = pa.Array | list[Any]  # a list holds Python values, of any mix of types


class BadCell(Exception):
    def __init__(self, index: int, cause: str) -> None:
        self.index, self.cause = index, cause


def plain(cells: Cells) -> pa.Array:
    """An Arrow array of single values, in which text is `pa.string()`, trimmed, and null when empty."""
    if isinstance(cells, list):
        texts = [_text(value, index) for index, value in enumerate(cells)]
        cells = pa.array(texts, pa.binary())
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_nested(cells.type):
        raise BadCell(0, f"this holds {cells.type}, not single values. A list belongs under multi_hot.")
    if pa.types.is_null(cells.type) or "string" in str(cells.type) or "binary" in str(cells.type):
        text = convert(cells, lambda some: some.cast(pa.string()), "is not UTF-8. Save the data as UTF-8.")
        text = pc.utf8_trim_whitespace(text)
        return pc.if_else(pc.equal(text, ""), None, text)
    return cells


def is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type))


def refuse(cells: pa.Array, where: pa.Array, cause: str) -> None:
    """Raise for the first cell at which `where` is true."""
    if pc.any(where).as_py():
        index = pc.index(where, True).as_py()
        raise BadCell(index, f"{_show(cells[index])} {cause}")


def convert(cells: pa.Array, function: Callable[[pa.Array], pa.Array], cause: str) -> pa.Array:
    """`function(cells)`. Arrow does not say which cell it failed on, so halve the array to find out."""
    failures = (pa.ArrowInvalid, pa.ArrowNotImplementedError)
    try:
        return function(cells)
    except failures:
        good, bad = 0, len(cells)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            function(cells[good:middle])
            good = middle
        except failures:
            bad = middle
    raise BadCell(good, f"{_show(cells[good])} {cause}")


def _show(cell: pa.Scalar) -> str:
    value = cell.as_py()
    if value is None:
        return "an empty value"
    return quote(value.decode(errors="replace") if isinstance(value, bytes) else value)


def _text(value: object, index: int) -> bytes | None:
    """What a CSV file would hold for this value. Bytes, so that invalid text is found with its row."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if value is None or isinstance(value, bytes):
        return value
    if type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):  # without importing pandas
        return None
    if isinstance(value, float | np.floating) and np.isnan(value):
        return None
    if isinstance(value, np.floating) and value.is_integer():
        value = float(value)  # NumPy would write a float32 million as 1e+06
    if isinstance(value, decimal.Decimal):
        return f"{value:f}".encode()
    if isinstance(value, datetime.date):
        return str(value).removesuffix(" 00:00:00").encode()  # pandas holds dates as midnights
    if isinstance(value, int | np.number | np.bool_ | float):
        return str(value).encode()
    raise BadCell(index, f"{quote(value)} is a {type(value).__name__}, but this takes a number or text.")
