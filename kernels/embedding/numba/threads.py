"""Sharing a step's tasks among torch's own threads.

After each of its operations, torch's threads spin for some milliseconds in wait for the next. Threads of our
own would compete with them for the cores, so the work is handed to the OpenMP runtime that torch has loaded.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

Result = TypeVar("Result")

THREAD_VALUES = 1 << 15  # with fewer table values for each thread, starting the threads would not pay
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# What GCC compiles `#pragma omp parallel` to. LLVM's and Intel's runtimes have it too.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def thread_count(values: int) -> int:
    """The threads for a batch of this many values: one or all, since OpenMP is slow to resize a team."""
    threads = torch.get_num_threads()
    return threads if _parallel and values >= threads * THREAD_VALUES else 1


def in_torch_threads(threads: int, work: Callable[..., Result], *arguments: object) -> list[Result]:
    """Call `work(taken, *arguments)` once in each thread, and return the results in any order.

    `work` is compiled code that releases the GIL. It gets its tasks from `take_task(taken)`.
    """
    taken, results, errors = np.zeros(1, np.int64), [], []
    if threads == 1 or not _parallel:
        return [work(taken, *arguments)]

    def run(_: int) -> None:
        try:
            results.append(work(taken, *arguments))
        except BaseException as error:  # ctypes would only print it, even if it is a KeyboardInterrupt
            errors.append(error)

    _parallel(_Callback(run), None, threads, 0)
    if errors:
        raise errors[0]
    return results


@intrinsic
def take_task(context: Any, taken: Any) -> Any:
    """In compiled code, the next task's number, which no other thread gets. It may be past the last."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = context.make_array(taken)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", count, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(taken), generate
