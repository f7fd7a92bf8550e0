"""Table rows in host memory, and copying scattered rows to and from a buffer on many cores.

The speed is set by how many memory reads a core can have under way. So each row is padded to whole cache
lines, and lines are written with non-temporal stores, since an ordinary store would first read its line.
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

LINE_BYTES, LINE_VALUES = 64, 16  # a cache line, in bytes and in float32 values
ROWS_AHEAD, SCALARS_AHEAD = 8, 24  # how many rows ahead the copy prefetches, in each of its two passes
CLAIMED_ROWS = 512  # a thread takes this many rows at a time
SPARE_CORES = 3  # cores left for the trainer, the loader and the thread that sends rows to the GPU


def padded(values: int) -> int:
    """Round a number of float32 values up to whole cache lines."""
    return -(-values // LINE_VALUES) * LINE_VALUES


class HostRows:
    """The float32 state of many table rows in host memory, which starts as zeros.

    `vectors` is [rows, padded(vector_values)], with each row's weights and per-element optimiser state side
    by side. `scalars` is [rows, scalars], with the state that has one value for each row. A transfer buffer
    of n rows is flat: their n rows of `vectors`, and then their n rows of `scalars`.
    """

    def __init__(self, rows: int, vector_values: int, scalars: int) -> None:
        self.vectors, self.scalars = _zeros(rows, padded(vector_values)), _zeros(rows, scalars)
        self.row_values = self.vectors.shape[1] + scalars

    def gather(self, rows: Tensor, buffer: Tensor, ready: Event) -> Future[None]:
        """Start to copy the rows with the numbers `rows` into `buffer`.

        Gathers and scatters run in the order of their calls, and each waits until its event `ready` is
        reached.
        """
        return self._submit(rows, buffer, ready, gathers=True)

    def scatter(self, rows: Tensor, buffer: Tensor, ready: Event) -> Future[None]:
        """Start to copy `buffer` into the rows with the numbers `rows`, which differ.

        Negative ones are skipped.
        """
        return self._submit(rows, buffer, ready, gathers=False)

    def _submit(self, rows: Tensor, buffer: Tensor, ready: Event, *, gathers: bool) -> Future[None]:
        """Queue a copy.

        Its arguments are prepared here, since all cores would wait for the copy thread's Python.
        """
        count, width = len(rows), self.vectors.shape[1]
        assert len(buffer) == count * self.row_values and buffer.data_ptr() % LINE_BYTES == 0
        scalars = self.scalars.numpy(), buffer[count * width :].view(count, self.scalars.shape[1]).numpy()
        arguments = rows.numpy(), self.vectors.data_ptr(), buffer.data_ptr(), 4 * width, *scalars, gathers

        executor, threads = _copy_executor()
        claimed = np.zeros(1, np.int64)

        # The copy gets only the addresses of these two tensors, so the default argument keeps them alive.
        def move(keep_alive: object = (self.vectors, buffer)) -> None:
            ready.synchronize()
            _copy(*arguments, claimed, threads)

        return executor.submit(move)


@cache
def _copy_executor() -> tuple[ThreadPoolExecutor, int]:
    """The single thread that starts all copies, and the number of Numba threads that each copy uses.

    Some of Numba's threading layers do not allow two parallel calls at once.
    """
    threads = max(min(cores() - SPARE_CORES, numba.config.NUMBA_NUM_THREADS), 1)
    return ThreadPoolExecutor(1, initializer=numba.set_num_threads, initargs=(threads,)), threads


def _zeros(rows: int, width: int) -> Tensor:
    """A [rows, width] matrix of zeros that starts on a cache line.

    NumPy allocates it, because NumPy asks for huge pages. torch zeroes it, because torch uses all cores.
    """
    memory = np.empty(rows * width + LINE_VALUES, np.float32)
    start = -memory.ctypes.data % LINE_BYTES // 4
    return torch.from_numpy(memory[start : start + rows * width]).zero_().view(rows, width)


@intrinsic
def _stream_line(context: Any, target: Any, source: Any) -> Any:
    """Copy one cache line between two aligned addresses, with a non-temporal store."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.FloatType(), LINE_VALUES).as_pointer()
        target, source = (builder.inttoptr(address, line) for address in arguments)
        store = builder.store(builder.load(source, align=LINE_BYTES), target, align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


@intrinsic
def _finish_streaming(context: Any) -> Any:
    """Make this thread's non-temporal stores visible to the other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def _claim(context: Any, counter: Any, count: Any) -> Any:
    """Add `count` to the int64 at the address `counter`, atomically, and return its value before."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", address, arguments[1], "monotonic")

    return types.int64(types.int64, types.int64), generate


@jit(nogil=True, parallel=True)
def _copy(
    rows: np.ndarray, table: int, buffer: int, size: int, scalars: np.ndarray, buffered: np.ndarray,
    gathers: bool, claimed: np.ndarray, threads: int,
) -> None:  # fmt: skip
    """Gather or scatter `rows` on several threads, which each claim CLAIMED_ROWS rows at a time.

    With equal shares, all threads would wait for one whose core is busy with other work.
    """
    counter = np.int64(claimed.ctypes.data)
    for _ in numba.prange(threads):
        _copy_claimed(rows, table, buffer, size, scalars, buffered, gathers, counter)


@jit(nogil=True)
def _copy_claimed(
    rows: np.ndarray, table: int, buffer: int, size: int, scalars: np.ndarray, buffered: np.ndarray,
    gathers: bool, counter: int,
) -> None:  # fmt: skip
    """One thread's part of `_copy`. `table` and `buffer` are addresses of rows that have `size` bytes each.

    The scalars are copied in a pass of their own, since they would slow the streaming of whole lines.
    """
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
