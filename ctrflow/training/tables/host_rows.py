"""Rows in host memory, and copying scattered ones to and from a buffer on many cores.

A core can have only so many reads under way, which sets the speed. So rows are whole cache lines, which are
written past the caches: an ordinary write would read its line first.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from torch import Tensor

from ctrflow.jit import jit
from ctrflow.kernels.streams import Event
from ctrflow.pointers import prefetch
from ctrflow.threads import cores

LINE_BYTES, LINE_VALUES = 64, 16
ROWS_AHEAD, SCALARS_AHEAD = 8, 24
CLAIMED_ROWS = 512
SPARE_CORES = 3  # for the trainer, the loader and the thread that sends rows to the GPU


def padded(values: int) -> int:
    return -(-values // LINE_VALUES) * LINE_VALUES


class HostRows:
    """Zeros at first. A buffer of n rows is flat: their [n, width] vectors, and then [n, scalars]."""

    def __init__(self, rows: int, vector_values: int, scalars: int) -> None:
        self.vectors, self.scalars = _zeros(rows, padded(vector_values)), _zeros(rows, scalars)
        self.row_values = self.vectors.shape[1] + scalars

    def gather(self, rows: Tensor, buffer: Tensor, ready: Event) -> Future[None]:
        """Copies run in the order of these calls, each once its arguments are `ready`."""
        return self._submit(rows, buffer, ready, gathers=True)

    def scatter(self, rows: Tensor, buffer: Tensor, ready: Event) -> Future[None]:
        """Rows are distinct, and negative ones are passed over."""
        return self._submit(rows, buffer, ready, gathers=False)

    def _submit(self, rows: Tensor, buffer: Tensor, ready: Event, *, gathers: bool) -> Future[None]:
        """The mover does nothing else in Python, since all its cores would wait meanwhile."""
        count, width = len(rows), self.vectors.shape[1]
        assert len(buffer) == count * self.row_values and buffer.data_ptr() % LINE_BYTES == 0
        scalars = self.scalars.numpy(), buffer[count * width :].view(count, self.scalars.shape[1]).numpy()
        arguments = rows.numpy(), self.vectors.data_ptr(), buffer.data_ptr(), 4 * width, *scalars, gathers

        (mover, threads), claimed = _mover(), np.zeros(1, np.int64)

        def move(held: object = (self.vectors, buffer)) -> None:  # both go by their addresses
            ready.synchronize()
            _copy(*arguments, claimed, threads)

        return mover.submit(move)


@cache
def _mover() -> tuple[ThreadPoolExecutor, int]:
    """The one thread that starts copies, as Numba may allow no two at once, and the threads of each copy."""
    threads = max(min(cores() - SPARE_CORES, numba.config.NUMBA_NUM_THREADS), 1)
    return ThreadPoolExecutor(1, initializer=numba.set_num_threads, initargs=(threads,)), threads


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


@intrinsic
def _claim(context: Any, counter: Any, count: Any) -> Any:
    """Add to the int64 at an address, atomically. Returns its value before."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", address, arguments[1], "monotonic")

    return types.int64(types.int64, types.int64), generate


@jit(nogil=True, parallel=True)
def _copy(
    rows: np.ndarray, table: int, buffer: int, size: int, scalars: np.ndarray, buffered: np.ndarray,
    gathers: bool, claimed: np.ndarray, threads: int,
) -> None:  # fmt: skip
    """Threads claim rows as they go. With equal shares, all would wait for one whose core is shared."""
    counter = np.int64(claimed.ctypes.data)
    for _ in numba.prange(threads):
        _copy_claimed(rows, table, buffer, size, scalars, buffered, gathers, counter)


@jit(nogil=True)
def _copy_claimed(
    rows: np.ndarray, table: int, buffer: int, size: int, scalars: np.ndarray, buffered: np.ndarray,
    gathers: bool, counter: int,
) -> None:  # fmt: skip
    """Vectors have `size` bytes. Scalars go in a pass of their own, or they would hold the lines up."""
    width, first_scalar = scalars.shape[1], np.int64(scalars.ctypes.data)
    start = _claim(counter, CLAIMED_ROWS)
    while start < len(rows):
        stop = min(start + CLAIMED_ROWS, len(rows))
        for at in range(start, stop):
            row, later = table + rows[at] * size, table + rows[min(at + ROWS_AHEAD, stop - 1)] * size
            if gathers:
                for line in range(0, size, LINE_BYTES):
                    prefetch(later + line)
                    _stream_line(buffer + at * size + line, row + line)
            elif rows[at] >= 0:
                for line in range(0, size, LINE_BYTES):
                    _stream_line(row + line, buffer + at * size + line)
        for at in range(start, stop if width else start):
            prefetch(first_scalar + 4 * width * rows[min(at + SCALARS_AHEAD, stop - 1)])
            for column in range(width):
                if gathers:
                    buffered[at, column] = scalars[rows[at], column]
                elif rows[at] >= 0:
                    scalars[rows[at], column] = buffered[at, column]
        start = _claim(counter, CLAIMED_ROWS)
    _finish_streaming()
