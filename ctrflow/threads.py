"""Running work that releases the GIL in threads, with few results in memory. This module is private."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from ctrflow.memory_maps import host_bytes

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 32  # more would mostly wait for the GIL
THREAD_BYTES = 1 << 30  # each thread holds a few partitions, so a machine needs this much memory for each
SHORT_SWITCH_SECONDS = 1e-4  # see `in_background`
_share: int | None = None  # see `use_cores`


def cores() -> int:
    """Returns the number of CPU cores that this process may use, within its container's CPU quota."""
    import joblib

    return joblib.cpu_count()


def use_cores(count: int) -> None:
    """Limits the threads of this process and of its Arrow to `count`, since others share the cores."""
    import pyarrow

    global _share
    _share = count
    pyarrow.set_cpu_count(count)


def thread_count() -> int:
    """Returns how many threads work on partitions at once."""
    return min(cores(), MAX_THREADS, _share or MAX_THREADS, _affordable_threads())


def in_threads(function: Callable[[T], R], items: Iterable[T], most: int = MAX_THREADS) -> Iterator[R]:
    """Yields `function(item)` for each item, in order, and works ahead in at most `most` threads.

    Errors keep their order too: if `items` raises, the results of the items before that are yielded first.
    """
    count, faults = min(thread_count(), most), list[Exception]()
    if 1 in (_share, most):
        yield from map(function, items)
        return

    def until_fault() -> Iterator[T]:
        try:
            yield from items
        except Exception as error:
            faults.append(error)

    with ThreadPoolExecutor(count) as pool:
        yield from results_in_order((pool.submit(function, item) for item in until_fault()), lambda: count)
    if faults:
        raise faults.pop()


def results_in_order(futures: Iterable[Future[R]], most_waiting: Callable[[], int]) -> Iterator[R]:
    """Yields each future's result. The next future is taken only while at most `most_waiting()` are unread.

    So if `futures` submits the work lazily, few results are in memory at a time. Each result that is read
    makes room for one more future at once, so the work goes on while the caller is busy with that result.
    """
    waiting: deque[Future[R]] = deque()
    for future in futures:
        waiting.append(future)
        del future  # which would keep its result in memory after that has been yielded
        surplus = len(waiting) - most_waiting()  # more than one if the limit has fallen
        for _ in range(max(surplus, 1 if waiting[0].done() else 0)):
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def for_each(function: Callable[[T], object], items: Iterable[T], most: int = MAX_THREADS) -> None:
    """Calls `function` for each item in threads, and returns when all calls have ended."""
    deque(in_threads(function, items, most), maxlen=0)


def ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Yields the items, while a thread makes the next one in the background. No item may be None."""
    if _share == 1:
        yield from items
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


@contextmanager
def in_background(function: Callable[[], object]) -> Iterator[None]:
    """Calls `function` in a thread during the block, and then waits for it. Its error, if any, is dropped.

    The function may be pure Python, which gives up the GIL only every 5 ms. The block would wait that long
    after each of its calls into NumPy or Arrow, so the interval is shortened until the function returns.
    """
    usual = sys.getswitchinterval()
    with ThreadPoolExecutor(1) as pool:
        sys.setswitchinterval(min(usual, SHORT_SWITCH_SECONDS))
        running = pool.submit(function)
        if usual > SHORT_SWITCH_SECONDS:  # otherwise another such block has shortened it, and restores it
            running.add_done_callback(lambda _: sys.setswitchinterval(usual))
        yield


@cache
def _affordable_threads() -> int:
    return max(host_bytes() // THREAD_BYTES, 2)
