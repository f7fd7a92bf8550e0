"""How far a long piece of work has got. Stages report here, and a terminal or Prefect shows it. Private.

    with progress("split: reading", total_rows) as advance:
        for table in tables:
            ...
            advance(len(table))

`advance` only counts. Each listener reads the count from a thread of its own, so no display slows a stage.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Protocol, TypeVar

S = TypeVar("S", bound=Sized)


class Advance(Protocol):
    """Adds `rows` to those that are done. A `total` replaces the earlier one. Any thread may call it."""

    def __call__(self, rows: int, total: int | None = None) -> None: ...


class Work:
    """A piece of work that is under way, as listeners see it. `progress` explains the arguments."""

    def __init__(self, title: str, total: int | None, unit: str, done: int, is_upper_bound: bool) -> None:
        self.title, self.total, self.unit, self.done = title, total, unit, done
        self.is_upper_bound = is_upper_bound
        self.ended = threading.Event()
        self.has_succeeded = False
        self._started = self._advanced = time.monotonic()
        self._done_at_start = done
        self._lock = threading.Lock()

    def advance(self, rows: int, total: int | None = None) -> None:
        """See `Advance`."""
        with self._lock:
            self.done += int(rows)
            self.total = self.total if total is None else int(total)
            self._advanced = time.monotonic()

    @property
    def share(self) -> float:
        """The share of the work that is done, from 0 to 1. It is 0 while the total is unknown."""
        if self.has_succeeded:
            return 1.0
        return min(self.done / self.total, 1.0) if self.total else 0.0

    def describe(self) -> str:
        """The count and the time, as in "1.20M of 8.00M rows, 02:15 left".

        The time left follows from the mean speed. Where it is unknown, the time so far takes its place.
        """
        from tqdm import tqdm

        def number(count: int) -> str:
            return f"{count:,}" if count < 1_000_000 else tqdm.format_sizeof(count)

        # This takes no lock: a signal handler that waits for a display may interrupt the lock's holder.
        done, total, seconds = self.done, self.total, self._advanced - self._started
        elapsed = tqdm.format_interval(time.monotonic() - self._started)
        if self.has_succeeded:
            return f"{number(done)} {self.unit}, done in {elapsed}"
        bound = "at most " if self.is_upper_bound else ""
        of_total = f" of {bound}{number(total)}" if total and total >= done else ""
        count = f"{number(done)}{of_total} {self.unit}"
        if self.ended.is_set():
            return f"{count}, stopped after {elapsed}"
        if not (total and self._done_at_start < done < total):
            return f"{count}, {elapsed} so far"
        left = seconds * (total - done) / (done - self._done_at_start)
        return f"{count}, {bound}{tqdm.format_interval(max(left, 1))} left"


# A listener is called as each work starts, in the thread that starts it. It must return at once.
Listener = Callable[[Work], None]

_listeners: list[Listener] = []  # not a context variable, which the threads of a pool would not inherit


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tells `listener` of each work that starts in this process during the block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def progress(
    title: str, total: int | None, *, unit: str = "rows", done: int = 0, is_upper_bound: bool = False
) -> Iterator[Advance]:
    """Yields a function to call with each number of rows that are done.

    Args:
        title: The stage's name, and its step if it has several, as in "split: reading".
        total: How many rows there are, or None if that is unknown.
        unit: What is counted, for work that does not go through rows.
        done: How many rows an earlier run has done. They do not count towards the speed.
        is_upper_bound: Whether the work may finish before it reaches the total.
    """
    work = Work(title, total, unit, done, is_upper_bound)
    try:
        for listener in tuple(_listeners):
            listener(work)
        yield work.advance
        work.has_succeeded = True
    finally:
        work.ended.set()


def reporting_rows(tables: Iterable[S], advance: Advance) -> Iterator[S]:
    """Yields the tables, and reports each one's rows as it is taken."""
    for table in tables:
        advance(len(table))
        yield table
