"""Raw cells, their text, and the errors for cells that cannot be read.

Each type has one function that reads a single value, and that function defines the type. Arrow arrays take
short cuts for plain values, and give the rest to that function, once for each distinct value.
"""

import datetime
import decimal
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.dictionaries import encode
from ctrflow.errors import InputError, Remedy, quote

Cells: TypeAlias = pa.Array | list[Any]  # a list holds Python values, of any mix of types
T = TypeVar("T")
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)

# At most this many bad cells are found at a time, so that a column that is all wrong is refused quickly.
MAX_CAUSES = 2000


class BadValue(Exception):
    """One value cannot be read. `fault` completes a sentence about the value, as "is not a number" does."""

    def __init__(self, fault: str, remedy: Remedy | str = "") -> None:
        super().__init__(fault)
        self.fault, self.remedy = fault, remedy

    def about(self, subject: str) -> InputError:
        """Returns the error for the user, whose sentence starts with `subject`. It has no location yet."""
        return InputError(f"{subject} {self.fault}.", self.remedy)


class Ambiguous(BadValue):
    """A value can be read in two ways. The run stops, since setting such rows aside would bias the data."""


class BadCells(Exception):
    """Some cells of a column cannot be read. The caller knows their file and rows, and reports them."""

    def __init__(self, causes: dict[int, InputError], stops: bool = False) -> None:
        self.causes = causes  # by the cell's position
        self.stops = stops  # whether the run must stop, even if data.max_bad_rows has room


class BadColumn(InputError):
    """The column's type is wrong, so none of its rows can be read. The caller adds the location."""


def not_utf8() -> BadValue:
    """Returns the error for a value that is not valid UTF-8."""
    remedy = Remedy(
        "Fix the value, or set data.encoding.",
        flags="Fix the value, or set --encoding.",
        client="Send it as UTF-8.",
    )
    return BadValue("is not UTF-8", remedy)


def each(values: Sequence[Any], read: Callable[[Any], T]) -> list[T]:
    """Returns `read` of every value. Raises BadCells for the values for which `read` raises BadValue."""
    results, causes = [], {}
    for position, value in enumerate(values):
        try:
            results.append(read(value))
        except Ambiguous as bad:
            raise BadCells({position: bad.about(show(value))}, stops=True) from None
        except BadValue as bad:
            causes[position] = bad.about(show(value))
            if len(causes) == MAX_CAUSES:
                break
    if causes:
        raise BadCells(causes)
    return results


def each_distinct(cells: Cells, read: Callable[[Any], Any], kind: pa.DataType) -> pa.Array:
    """Returns `read` of every cell, as an array of type `kind`. An Arrow array's nulls stay null.

    For an Arrow array, `read` is called once for each distinct value.
    """
    if isinstance(cells, list):
        return pa.array(each(cells, read), kind)
    encoded = encode(cells)
    try:
        return pa.array(each(values_of(encoded.dictionary), read), kind).take(encoded.indices)
    except BadCells as bad:
        raise from_dictionary_errors(bad, encoded.indices) from None


def refuse_nulls(values: pa.Array, fault: str, remedy: Remedy | str) -> None:
    """Raises BadCells for the nulls among `values`. `fault` and `remedy` are as in BadValue."""
    if values.null_count:
        rows = values.is_null().to_numpy(zero_copy_only=False).nonzero()[0][:MAX_CAUSES]
        raise BadCells(dict.fromkeys(rows.tolist(), BadValue(fault, remedy).about(show(None))))


def from_dictionary_errors(bad: BadCells, indices: pa.Array) -> BadCells:
    """Turns errors about a dictionary's entries into errors about the cells that use those entries."""
    entries = indices.fill_null(-1).to_numpy()
    rows = np.flatnonzero(np.isin(entries, [*bad.causes]))
    return BadCells({int(row): bad.causes[entries[row]] for row in rows}, bad.stops)


def values_of(cells: pa.Array) -> list[Any]:
    """Returns Python values. Narrow floats keep their NumPy type, which says how many digits count."""
    if pa.types.is_floating(cells.type):
        return list(cells.to_numpy(zero_copy_only=False))
    try:
        return list(cells.to_pylist())
    except (OverflowError, ValueError) as error:
        raise BadColumn(f"one of its values cannot be read: {error}.") from None


def single_values(cells: Cells) -> Cells:
    """Returns a column of single values in a plain Arrow type. Raises BadColumn for lists and structs.

    Text becomes `pa.string()` if it is UTF-8, and `pa.binary()` if some of it is not.
    """
    if isinstance(cells, list):
        return cells
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if cells.type == pa.uuid():
        return pa.array([value and str(value) for value in cells.to_pylist()], pa.string())
    if pa.types.is_float16(cells.type):
        return cells.cast(pa.float32())
    if pa.types.is_nested(cells.type):
        raise BadColumn(
            f"this holds {cells.type}, not single values.", "A list belongs under multi_hot or vectors."
        )
    if pa.types.is_null(cells.type) or "string" in str(cells.type) or "binary" in str(cells.type):
        try:
            return cells.cast(pa.string())
        except pa.ArrowInvalid:
            return cells.cast(pa.binary())
    return cells.storage if isinstance(cells, pa.ExtensionArray) else cells


def is_text(cells: Cells) -> bool:
    """Returns whether the cells are an array of `pa.string()`."""
    return not isinstance(cells, list) and bool(pa.types.is_string(cells.type))


def without_nulls(text: pa.Array, nulls: Sequence[str]) -> pa.Array:
    """Returns the texts with a real null in place of each empty text and each of `nulls`."""
    return pc.if_else(pc.is_in(text, pa.array(["", *nulls])), None, text)


def text_of(value: object) -> str:
    """Returns the trimmed text that a CSV file would hold for this value. A null gives ""."""
    if isinstance(value, str):
        return value.strip()
    if value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):  # without pandas
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode().strip()
        except UnicodeDecodeError:
            raise not_utf8() from None
    if isinstance(value, float | np.floating):
        # NumPy would write a float32 million as 1e+06.
        return "" if value != value else str(float(value) if value.is_integer() else value)
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"
    if isinstance(value, datetime.date):
        return str(value).removesuffix(" 00:00:00")  # pandas holds dates as midnights
    if isinstance(value, int | np.number | np.bool_ | np.datetime64 | uuid.UUID):
        try:
            return str(value)
        except ValueError:
            raise BadValue("has too many digits") from None
    raise BadValue(f"is a {type(value).__name__}, but this takes a number or text")


def show(value: object) -> str:
    """Returns a raw value as the subject of an error's sentence."""
    if value is None or (isinstance(value, str | bytes) and not value.strip()):
        return "an empty value"
    if isinstance(value, int) and value.bit_length() > 1000:
        return "this number"
    return quote(value.decode(errors="replace") if isinstance(value, bytes) else value)
