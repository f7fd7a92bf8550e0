"""Vectors: lists of numbers that all have one length, such as pretrained embeddings."""

import re
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.hashing import mix_runs
from ctrflow.data.types.base import ColumnType, DriftKind, WireType
from ctrflow.data.types.number import MAX_MAGNITUDE, parse_number
from ctrflow.data.values.cells import (
    LISTS,
    BadColumn,
    BadValue,
    Cells,
    each,
    each_distinct,
    single_values,
    text_of,
)
from ctrflow.data.values.columns import Column
from ctrflow.errors import Remedy

_BRACKETS = ("[]", "{}", "()")
_WRAPPER = re.compile(r"(?:np\.)?(?:array|float\d\d)\(|(?:,\s*dtype=\w+)?\)")  # in what NumPy prints
_EXAMPLE = "Write it as a list, such as [0.1, -0.2]."
_ONE_ROW = " A column with one vector is a list in a list, or a tensor of shape [1, length]."
_NOT_NUMBERS = "is not a list of numbers", _EXAMPLE


class VectorType(ColumnType):
    """The type of vector columns. The checked form is a fixed-size list of float32.

    A row either has all of its numbers, or is null.
    """

    is_text = True
    caption = "norms"

    def read_one(self, column: Column, value: object) -> np.ndarray | None:
        numbers = parse_vector(column, value)
        if numbers is None:
            return None
        if len(numbers) != column.length:
            remedy = Remedy(
                "Give every row the same length. For training, data.max_bad_rows can set such rows aside.",
                client=f"Send {column.length:,} numbers, or null.{_ONE_ROW * (len(numbers) == 1)}",
            )
            raise BadValue(f"is a vector of length {len(numbers):,}, not {column.length:,}", remedy)
        if not (np.abs(numbers) <= MAX_MAGNITUDE).all():
            fault = "lacks some of its numbers" if np.isnan(numbers).any() else "holds a number over 1e38"
            raise BadValue(fault, "Give it finite numbers, or make the whole vector null.")
        return numbers.astype(np.float32)

    def read_many(self, column: Column, cells: Cells) -> pa.Array:
        assert column.length, "the config has not been through resolve_config"
        if isinstance(getattr(cells, "type", None), LISTS):
            if (checked := _plain_lists(cells, column.length)) is not None:
                return checked
            cells = cells.to_pylist()  # type: ignore[union-attr]
        if not isinstance(cells, list):
            if pa.types.is_nested(cells.type):
                raise BadColumn(f"this holds {cells.type}, not lists of numbers.")
            # A log repeats each item's vector, so each distinct text is parsed only once.
            read = partial(self.read_one, column)
            return self.read_many(column, each_distinct(single_values(cells), read, pa.list_(pa.float32())))
        matrix = np.zeros((len(cells), column.length), np.float32)
        vectors = each(cells, partial(self.read_one, column))
        for row, vector in enumerate(vectors):
            if vector is not None:
                matrix[row] = vector
        return _from_matrix(matrix, np.array([vector is None for vector in vectors], bool))

    def wire_type(self, column: Column) -> WireType:
        schema = {
            "description": f"A vector of {column.length:,} numbers",
            "type": ["array", "string", "null"],
            "items": {"type": "number"},
            "examples": [[0.0] * (column.length or 0)],
        }
        return WireType("FP32", schema, column.length)

    def to_raw(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """Returns plain lists, since Parquet cannot read back a fixed-size list that is null."""
        chunks = (_to_lists(chunk) for chunk in cells.chunks)
        return pa.chunked_array(chunks, pa.list_(pa.float32()))

    def numbers(self, cells: pa.Array) -> np.ndarray:
        """Returns each vector's Euclidean norm, rounded by `round_coarsely`."""
        norms = np.sqrt(np.square(as_matrix(cells), dtype=np.float64).sum(axis=1))
        return np.where(self.is_missing(cells), np.nan, round_coarsely(norms))

    def mean_width(self, cells: pa.Array) -> float:
        return float(1 + cells.type.list_size / 32)  # a vector's number costs far less than a lookup

    def hashes(self, cells: pa.Array) -> np.ndarray:
        """Returns `mix` over the float32 bits of each vector's numbers. A null gives 0."""
        bits = as_matrix(cells).view(np.uint32).astype(np.uint64)
        hashes = mix_runs(bits.ravel(), np.arange(len(bits) + 1) * bits.shape[1])
        return np.where(self.is_missing(cells), np.uint64(0), hashes)

    def drift_signals(self, cells: pa.Array) -> dict[DriftKind, np.ndarray]:
        """Adds `values`: each vector projected on a fixed direction, in which every position is 1 or -1."""
        matrix = as_matrix(cells)
        length = matrix.shape[1]
        position_hashes = mix_runs(np.arange(length, dtype=np.uint64), np.arange(length + 1))
        signs = np.where(position_hashes & np.uint64(1 << 40), 1.0, -1.0)
        components = np.where(self.is_missing(cells), np.nan, round_coarsely(matrix @ signs))
        return super().drift_signals(cells) | {"values": components}


def as_matrix(cells: pa.Array) -> np.ndarray:
    """Returns a checked column as a [rows, length] float32 view. The rows of nulls hold arbitrary numbers."""
    length = cells.type.list_size
    values = cells.values.slice(cells.offset * length, len(cells) * length)
    return np.asarray(values.fill_null(0) if values.null_count else values).reshape(len(cells), length)


def round_coarsely(values: np.ndarray) -> np.ndarray:
    """Returns the values as float64, rounded to 11 significant bits.

    Without this, mere rounding errors, such as those among the norms of unit vectors, could look like drift.
    """
    fractions, exponents = np.frexp(values.astype(np.float64))
    return np.asarray(np.ldexp(np.round(fractions * 2048) / 2048, exponents))


def parse_vector(column: Column, value: object) -> np.ndarray | None:
    """Returns the float64 numbers of one raw value, however many they are. Raises BadValue for other values.

    A value is a list, a single number, or text such as [0.1, 0.2], {0.1,0.2}, 0.1|0.2 or 0.1 0.2. A null, an
    empty list and a list of nothing but nulls or NaN all give None.
    """
    items = (
        value
        if isinstance(value, list | tuple) or getattr(value, "shape", None)
        else _split(column, text_of(value))
    )
    try:
        numbers = np.asarray(items, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise BadValue(*_NOT_NUMBERS) from None
    if numbers.ndim != 1:
        raise BadValue(*_NOT_NUMBERS)
    return None if np.isnan(numbers).all() else numbers


def _split(column: Column, text: str) -> list[str | None]:
    """Returns the texts of a written vector's numbers, with None for each null."""
    if text in column.nulls:
        return []
    if "..." in text:
        raise BadValue("was cut short when it was printed", "Save the vectors as lists, with .tolist().")
    text = _WRAPPER.sub("", text) if "array(" in text or "float" in text else text
    text = text[1:-1] if text[:1] + text[-1:] in _BRACKETS else text
    # Only one separator counts, so that a decimal comma is refused and never splits a number in two.
    separator = next((mark for mark in "|;," if mark in text), None)
    items = [item.strip() for item in text.split(separator)]
    # A number in data.nulls, such as -1, is an ordinary number inside a vector, as it is in a Parquet list.
    return [None if item in column.nulls and parse_number(item) is None else item for item in items]


def _plain_lists(cells: pa.Array, length: int) -> pa.Array | None:
    """Returns the checked column if every cell is null, empty or `length` finite numbers. Otherwise None."""
    kind = cells.type.value_type
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        return None
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    if not np.isin(lengths, (0, length)).all():
        return None
    values = pc.list_flatten(cells).to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False).reshape(-1, length)
    if not (np.abs(values) <= MAX_MAGNITUDE).all():
        return None
    if lengths.all():
        return _from_matrix(values, lengths == 0)
    matrix = np.zeros((len(cells), length), np.float32)
    matrix[lengths > 0] = values
    return _from_matrix(matrix, lengths == 0)


def _from_matrix(matrix: np.ndarray, is_null: np.ndarray) -> pa.Array:
    """Returns the checked column for a [rows, length] float32 matrix and a [rows] bool of its nulls."""
    mask = pa.array(is_null) if is_null.any() else None
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1], mask=mask)


def _to_lists(cells: pa.Array) -> pa.Array:
    """Returns fixed-size lists as plain ones, in which a null has no items."""
    is_null = cells.is_null()
    offsets = np.append(0, np.cumsum(~is_null.to_numpy(zero_copy_only=False))) * cells.type.list_size
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), cells.flatten(), mask=is_null)
