"""Rows in host memory, and copying scattered ones to and from a buffer on many cores.

A core can have only so many reads under way, which sets the speed. So rows are whole cache lines, which are
written past the caches: an ordinary write would read its line first.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from torch import Tensor

from ctrflow.addresses import prefetch
from ctrflow.threads import cores

LINE_BYTES, LINE_VALUES = 64, 16
ROWS_AHEAD, THREAD_ROWS = 8, 1024
SPARE_CORES = 3  # for the trainer and the loader


def padded(values: int) -> int:
    return -(-values // LINE_VALUES) * LINE_VALUES


class HostRows:
    """Zeros at first. A buffer of n rows is flat: their [n, width] vectors, and then [n, scalars]."""

    def __init__(self, rows: int, vector_values: int, scalars: int) -> None:
        self.vectors, self.scalars = _zeros(rows, padded(vector_values)), _zeros(rows, scalars)
        self.row_values = self.vectors.shape[1] + scalars

    def gather(self, rows: Tensor, buffer: Tensor) -> None:
        self._run(_gather, rows, buffer)

    def scatter(self, rows: Tensor, buffer: Tensor) -> None:
        """Rows are distinct, and negative ones are passed over."""
        self._run(_scatter, rows, buffer)

    def _run(self, loop: Any, rows: Tensor, buffer: Tensor) -> None:
        count, width = len(rows), self.vectors.shape[1]
        assert len(buffer) == count * self.row_values and buffer.data_ptr() % LINE_BYTES == 0
        most = min(cores() - SPARE_CORES, numba.config.NUMBA_NUM_THREADS, count // THREAD_ROWS)
        numba.set_num_threads(threads := max(most, 1))
        scalars = self.scalars.numpy(), buffer[count * width :].view(count, self.scalars.shape[1]).numpy()
        loop(rows.numpy(), self.vectors.data_ptr(), buffer.data_ptr(), 4 * width, *scalars, threads)


def _zeros(rows: int, width: int) -> Tensor:
    """NumPy asks for huge pages, and torch touches them on all cores."""
    memory = np.empty(rows * width + LINE_VALUES, np.float32)
    start = -memory.ctypes.data % LINE_BYTES // 4
    return torch.from_numpy(memory[start : start + rows * width]).zero_().view(rows, width)


@intrinsic
def _stream_line(context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.FloatType(), LINE_VALUES).as_pointer()
        target, source = (builder.inttoptr(address, line) for address in arguments)
        store = builder.store(builder.load(source, align=LINE_BYTES), target, align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


@intrinsic
def _finish_streaming(context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


@numba.njit(cache=True, nogil=True, parallel=True)
def _gather(
    rows: np.ndarray, table: int, buffer: int, size: int, scalars: np.ndarray, out: np.ndarray, threads: int
) -> None:
    count, first_scalar = len(rows), np.int64(scalars.ctypes.data)
    for thread in numba.prange(threads):
        for at in range(thread * count // threads, (thread + 1) * count // threads):
            row, later = np.int64(rows[at]), np.int64(rows[min(at + ROWS_AHEAD, count - 1)])
            prefetch(first_scalar + 4 * later * out.shape[1])
            for line in range(0, size, LINE_BYTES):
                prefetch(table + later * size + line)
                _stream_line(buffer + at * size + line, table + row * size + line)
            for column in range(out.shape[1]):
                out[at, column] = scalars[row, column]
        _finish_streaming()


@numba.njit(cache=True, nogil=True, parallel=True)
def _scatter(
    rows: np.ndarray, table: int, buffer: int, size: int, scalars: np.ndarray, given: np.ndarray, threads: int
) -> None:
    count, first_scalar = len(rows), np.int64(scalars.ctypes.data)
    for thread in numba.prange(threads):
        for at in range(thread * count // threads, (thread + 1) * count // threads):
            row, later = np.int64(rows[at]), np.int64(rows[min(at + ROWS_AHEAD, count - 1)])
            prefetch(first_scalar + 4 * later * given.shape[1])
            if row >= 0:
                for line in range(0, size, LINE_BYTES):
                    _stream_line(table + row * size + line, buffer + at * size + line)
                for column in range(given.shape[1]):
                    scalars[row, column] = given[at, column]
        _finish_streaming()
