"""Turning the Open Inference Protocol's input tensors into raw columns. See docs/reference/routes.md."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa

from ctrflow.data.values.packed_list import PackedList
from ctrflow.errors import InputError, quote
from ctrflow.jit import jit
from ctrflow.serving.protocol.limits import check_rows, check_values

NULL_INTEGER = "null_integer"  # the request parameter that says which integer stands for a null
VALUES, OFFSETS = "__values", "__offsets"  # the suffixes of the two tensors of a ragged column
DATATYPES = {
    **{
        f"{kind}{bits}": np.dtype(f"<{kind[0].lower()}{bits // 8}")
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
}


class Tensor(NamedTuple):
    """One input tensor as the client sent it, not yet checked."""

    name: str
    datatype: str
    shape: Sequence[int]
    data: list[Any] | bytes  # bytes are in the protocol's binary form


def to_columns(tensors: Iterable[Tensor], null_integer: object = None) -> dict[str, Any]:
    """Check the tensors, and return their values by column name, in a form that the encoder reads.

    A tensor of shape [rows] or [rows, 1] gives one value for each row. One of shape [rows, length], or a
    pair NAME__values and NAME__offsets, gives a list for each row. An integer `null_integer` is a null.
    """
    if null_integer is not None and type(null_integer) is not int:
        raise InputError(f"The parameter {NULL_INTEGER} must be an integer.")
    columns: dict[str, Any] = {}
    total = 0
    for tensor in tensors:
        name, datatype, shape, _ = tensor
        if name in columns:
            raise _bad(name, "it is given twice.")
        if datatype not in DATATYPES:
            raise _bad(name, f"the datatype {quote(datatype)} is not one of {', '.join(DATATYPES)}.")
        if not (1 <= len(shape) <= 2 and type(shape[0]) is type(shape[-1]) is int and min(shape) >= 0):
            raise _bad(name, "its shape must be [rows], [rows, 1], or for bags and vectors [rows, length].")
        total += shape[0] * (max(shape[1], 1) if len(shape) == 2 else 1)
        check_values(total, "The request")
        cells = _flat(tensor)
        if null_integer is not None and "INT" in datatype and not name.endswith(OFFSETS):
            cells = [None if value == null_integer else value for value in cells]
        if len(shape) == 2 and shape[1] != 1:
            check_rows(shape[0], f"Input {quote(name)}")
            cells = _lists(cells, [row * shape[1] for row in range(shape[0] + 1)])
        columns[name] = cells
    for name in [name for name in columns if name.endswith(OFFSETS)]:
        _join_ragged(columns, name.removesuffix(OFFSETS))
    return columns


def check_output(name: object, parameters: Mapping[str, object]) -> str:
    """Return the name of a requested output.

    Raise `InputError` for a form of output that the server lacks.
    """
    if type(name) is not str:
        raise InputError(f"There is no output {quote(name)}. Give each output a name, as text.")
    if parameters.get("classification") or "shared_memory_region" in parameters:
        raise InputError(f"Output {quote(name)}: this server has no classification and no shared memory.")
    return name


def datatype_of(output: np.ndarray) -> str:
    """Return the protocol's name for the type of an output: scores, indices or keys."""
    return {"f": "FP32", "i": "INT64", "O": "BYTES"}[output.dtype.kind]


def to_bytes(output: np.ndarray) -> bytes:
    """Return an output in the protocol's binary form, in which each text follows its length."""
    if output.dtype != object:
        return output.tobytes()
    return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, output))


def _flat(tensor: Tensor) -> Any:
    """Return the tensor's values in one dimension, having checked their number against its shape."""
    name, datatype, shape, data = tensor
    count = math.prod(shape)
    if isinstance(data, list):
        if len(shape) == 2 and data and type(data[0]) is list:
            if not all(type(row) is list and len(row) == shape[1] for row in data):
                raise _bad(name, f"each row of its data must be a list of {shape[1]}, as its shape says.")
            data = list(chain.from_iterable(data))
        if len(data) != count:
            raise _bad(name, f"its shape needs {count:,} values, but its data has {len(data):,}.")
        return data
    if datatype == "BYTES":
        return _texts(name, data, count)
    if len(data) != (needed := count * DATATYPES[datatype].itemsize):
        raise _bad(name, f"its shape needs {needed:,} bytes of {datatype}, but it has {len(data):,}.")
    values = np.frombuffer(data, DATATYPES[datatype])
    if datatype in ("FP16", "FP32"):  # kept narrow, so that an id which has lost digits is refused
        narrow = pa.float16() if datatype == "FP16" else pa.float32()
        return pa.Array.from_buffers(narrow, count, [None, pa.py_buffer(values.copy())])
    return values.tolist()


def decode_texts(name: str, values: Iterable[bytes]) -> list[str]:
    """Decode the values of the BYTES tensor `name`. A value that is not UTF-8 raises `InputError`."""
    texts = []
    try:
        for value in values:
            texts.append(value.decode())
    except UnicodeDecodeError:
        raise _bad(name, f"value {len(texts) + 1} is not UTF-8 text.") from None
    return texts


def _texts(name: str, data: bytes, count: int) -> PackedList | list[str]:
    packed, is_ascii = _as_msgpack(np.frombuffer(data, np.uint8), count)
    if not len(packed):
        raise _bad(name, f"its bytes are not {count:,} values, each after a length of four bytes.")
    if is_ascii:
        return PackedList(packed.tobytes(), count)
    return decode_texts(name, msgpack.unpackb(packed.tobytes(), raw=True))


@jit
def _as_msgpack(data: np.ndarray, count: int) -> tuple[np.ndarray, bool]:
    """Repack `count` length-prefixed texts as a MessagePack array, and say whether all of them are ASCII.

    The encoder reads that array without a Python object for each value. The array is empty if the lengths
    do not add up to the size of `data`.
    """
    packed, at, end, bits = np.empty(len(data) + count + 5, np.uint8), 0, 5, 0
    packed[0] = 0xDD  # "array 32", and then its length in big-endian order
    for byte in range(4):
        packed[4 - byte] = count >> 8 * byte & 255
    for _ in range(count):
        if at + 4 > len(data):
            return packed[:0], False
        packed[end], length = 0xDB, 0  # "str 32"
        for byte in range(4):
            packed[end + 4 - byte] = data[at + byte]
            length |= int(np.int64(data[at + byte]) << 8 * byte)
        at, end = at + 4, end + 5
        if at + length > len(data):
            return packed[:0], False
        for byte in range(length):
            packed[end + byte] = data[at + byte]
            bits |= data[at + byte]
        at, end = at + length, end + length
    return packed[: end if at == len(data) else 0], bits < 128


def _join_ragged(columns: dict[str, Any], name: str) -> None:
    """Replace the columns NAME__values and NAME__offsets with one column of lists."""
    if name + VALUES not in columns:
        return
    if name in columns:
        raise _bad(name, f"it is given twice, once as {quote(name + VALUES)}.")
    values, offsets = columns.pop(name + VALUES), columns.pop(name + OFFSETS)
    check_rows(len(offsets) - 1, f"Input {quote(name + OFFSETS)}")
    are_whole = isinstance(offsets, list) and set(map(type, offsets)) == {int}
    if not are_whole or (offsets[0], offsets[-1]) != (0, len(values)) or offsets != sorted(offsets):
        raise _bad(
            name + OFFSETS, f"give rows + 1 integers that go from 0 to {len(values):,} and never fall."
        )
    columns[name] = _lists(values, offsets)


def _lists(cells: Any, offsets: Sequence[int]) -> Any:
    """A list for each row.

    Narrow floats stay in Arrow, so a vector needs no Python object for each number.
    """
    if isinstance(cells, pa.Array):
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), cells)
    values = cells.tolist() if isinstance(cells, PackedList) else cells
    return [values[start:stop] for start, stop in pairwise(offsets)]


def _bad(name: str, cause: str) -> InputError:
    return InputError(f"Input {quote(name)}: {cause}")
