"""Copying many Arrow arrays of numbers into one buffer, in one compiled call.

A call for each array would hand the GIL to another thread each time, which takes longer than the copy.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numba.cpython.unsafe.numbers import trailing_zeros

from ctrflow.jit import jit
from ctrflow.pointers import address, pointer

# The types that can be read, by their number in `_convert`.
_KINDS = {
    kind: number
    for number, kind in enumerate(
        map(pa.type_for_alias, ("u1", "i1", "u2", "i2", "u4", "i4", "i8", "float32", "float64"))
    )
}
_TARGETS = {np.dtype(kind): number for number, kind in enumerate((np.uint8, np.int32, np.int64, np.float64))}


class Gathering:
    """A list of copies, which `run` makes. The buffers must stay alive until then."""

    def __init__(self) -> None:
        self._copies: list[tuple[int, ...]] = []

    def add(self, cells: pa.Array, out: np.ndarray, plus: int = 0, null: int = 0) -> None:
        """Has the numbers, or a dictionary array's indices, copied to `out`, which is as long as they are.

        `plus` is added to each. A null becomes NaN in floats, and otherwise `null`.
        """
        valid, data = cells.buffers()
        kind = cells.type.index_type if isinstance(cells, pa.DictionaryArray) else cells.type
        self.add_buffer(data, kind, cells.offset, out, plus, valid if cells.null_count else None, null)

    def add_buffer(
        self,
        data: pa.Buffer,
        kind: pa.DataType,
        first: int,
        out: np.ndarray,
        plus: int = 0,
        valid: pa.Buffer | None = None,
        null: int = 0,
    ) -> None:
        """Has `out` filled with a buffer's numbers from index `first` on. `valid` is a bitmap of Arrow's."""
        if len(out):
            assert (first + len(out)) * kind.byte_width <= data.size
            source = data.address, _KINDS[kind], first, valid.address if valid else 0
            self._copies.append((*source, address(out), _TARGETS[out.dtype], len(out), plus, null))

    def run(self) -> None:
        """Makes the copies."""
        _copy_all(np.array(self._copies, np.int64).reshape(-1, 9))


def filled(cells: pa.Array, kind: type, null: int = 0) -> np.ndarray:
    """Returns what `Gathering.add` copies, as a new read-only array of this type."""
    out: np.ndarray = np.empty(len(cells), kind)
    (gathering := Gathering()).add(cells, out, null=null)
    gathering.run()
    out.flags.writeable = False  # as Arrow's own arrays are, so that Numba compiles each loop once
    return out


def number_matrix(columns: Sequence[pa.Array]) -> np.ndarray:
    """Returns equally long arrays of numbers as [columns, rows] float64, with NaN for a null."""
    matrix, gathering = np.empty((len(columns), len(columns[0]))), Gathering()
    for cells, out in zip(columns, matrix, strict=True):
        gathering.add(cells, out)
    gathering.run()
    return matrix


@jit(nogil=True)
def _copy_all(copies: np.ndarray) -> None:
    for data, kind, first, valid, out, target, count, plus, null in copies:
        if target == 0:
            _loop(pointer(data, np.uint8), first, pointer(out, np.uint8), count, 0)
        elif target == 1:
            _convert(data, kind, first, valid, pointer(out, np.int32), count, plus, null)
        elif target == 2:
            _convert(data, kind, first, valid, pointer(out, np.int64), count, plus, null)
        else:  # adding -0.0 changes no number, not even -0.0
            _convert(data, kind, first, valid, pointer(out, np.float64), count, -0.0, np.nan)


@jit
def _convert(
    data: int, kind: int, first: int, valid: int, out: np.ndarray, count: int, plus: float, null: float
) -> None:
    if kind == 0:
        _loop(pointer(data, np.uint8), first, out, count, plus)
    elif kind == 1:
        _loop(pointer(data, np.int8), first, out, count, plus)
    elif kind == 2:
        _loop(pointer(data, np.uint16), first, out, count, plus)
    elif kind == 3:
        _loop(pointer(data, np.int16), first, out, count, plus)
    elif kind == 4:
        _loop(pointer(data, np.uint32), first, out, count, plus)
    elif kind == 5:
        _loop(pointer(data, np.int32), first, out, count, plus)
    elif kind == 6:
        _loop(pointer(data, np.int64), first, out, count, plus)
    elif kind == 7:
        _loop(pointer(data, np.float32), first, out, count, plus)
    else:
        _loop(pointer(data, np.float64), first, out, count, plus)
    for byte in range(first >> 3, (first + count + 7) >> 3 if valid else 0):
        nulls = ~np.int64(pointer(valid, np.uint8)[byte]) & 0xFF
        while nulls:  # each turn takes the lowest bit that is set
            row = 8 * byte + trailing_zeros(nulls) - first
            if 0 <= row < count:
                out[row] = null
            nulls &= nulls - 1


@jit
def _loop(values: np.ndarray, first: int, out: np.ndarray, count: int, plus: float) -> None:
    for row in range(count):
        out[row] = values[first + row] + plus
