"""Worker processes, for work on partitions that makes too many short calls to gain from threads. Private.

Each call into Arrow or NumPy hands the GIL to another thread, so a dozen threads that go through 40 columns
mostly wait for one another. `multiprocessing` is not used, since it would run a user's script again in each
worker, or else fork a process that has threads and a GPU. Calls and results travel on private pipes, and are
never stored.
"""

import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from threading import Lock
from typing import Any, TypeVar

from ctrflow import threads
from ctrflow.errors import TransientError

T = TypeVar("T")
R = TypeVar("R")

MIN_WORKERS = 4  # fewer threads hardly wait for the GIL
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # The C library and Arrow keep freed memory, instead of taking each new array from the system again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MIMALLOC_PURGE_DELAY": "1000",
}
_parent: Connection | None = None  # set in a worker
_sending = Lock()


class Workers:
    """Runs functions in `count` processes, or in at most `most` threads if `count` is 0."""

    def __init__(self, connections: Sequence[Connection] = (), most: int = threads.MAX_THREADS) -> None:
        self._most = most
        self.count, self._idle = len(connections), SimpleQueue[Connection]()
        for connection in connections:
            self._idle.put(connection)

    def map(
        self, function: Callable[[T], R], items: Sequence[T], listener: Callable[..., object] | None = None
    ) -> Iterator[R]:
        """Yields `function(item)` for each item, in order. The function must be one that pickle can name.

        `listener` is called in a thread of this process with the arguments of each `tell_parent`.
        """
        if not self.count:
            yield from threads.in_threads(function, items, self._most)
            return
        cores, pool = max(self.count // max(len(items), 1), 1), ThreadPoolExecutor(self.count)
        try:
            calls = (pool.submit(self._call, function, item, cores, listener) for item in items)
            yield from threads.results_in_order(calls, lambda: 3 * self.count)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # after an error, `started` ends the workers

    def _call(self, function: Callable[[T], R], item: T, cores: int, listener: Any) -> R:
        connection = self._idle.get()
        try:
            try:
                connection.send((function, item, cores))
                while (reply := connection.recv())[0] == "told":
                    listener(*reply[1])
            except (EOFError, ConnectionError):
                raise TransientError("A worker process ended, as happens when memory runs out.") from None
        finally:
            self._idle.put(connection)
        if reply[0] == "raised":
            raise reply[1]
        result: R = reply[1]
        return result


@contextmanager
def started(are_wanted: bool, most: int = threads.MAX_THREADS) -> Iterator[Workers]:
    """Yields at most `most` workers for a block.

    They are processes if those `are_wanted` and the machine has the cores, and otherwise threads. A process
    needs a second or two to start. It ends with the block, or when this process dies.
    """
    count, connections = threads.thread_count(), []
    with ExitStack() as stack:
        for _ in range(min(count, most) if are_wanted and count >= MIN_WORKERS else 0):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    start_new_session=True,  # Ctrl-C must reach only this process, which ends the workers
                )
            stack.enter_context(process)
            stack.callback(process.kill)
            connections.append(ours)
        yield Workers(connections, most)


@contextmanager
def meanwhile(function: Callable[[T], object], item: T, is_wanted: bool) -> Iterator[None]:
    """Runs `function(item)` in a worker during the block, if `started` gives one, and then waits for it.

    The result and any error are dropped, so this suits a stage that the caller runs again after the block.
    """
    with ThreadPoolExecutor(1) as pool, started(is_wanted, most=1) as workers:
        running = [pool.submit(list, workers.map(function, [item]))] if workers.count else []
        yield
        wait(running)


def tell_parent(*arguments: object) -> bool:
    """Sends the arguments to the listener of the worker's current call. Returns False outside a worker."""
    if _parent:
        with _sending:
            _parent.send(("told", arguments))
    return _parent is not None


def serve(descriptor: int) -> None:
    """The main function of a worker, which answers the calls that come on this file descriptor."""
    global _parent
    _parent = Connection(descriptor)
    # The parent never writes to stdin, so this read ends only when the parent does.
    ThreadPoolExecutor(1).submit(os.read, 0, 1).add_done_callback(lambda _: os._exit(1))
    try:
        _answer_calls(_parent)
    except (EOFError, ConnectionError):
        pass  # the parent has ended
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # a usual exit would wait for the read above, and the parent would wait for an answer


def _answer_calls(parent: Connection) -> None:
    while True:
        function, item, cores = parent.recv()
        threads.use_cores(cores)
        try:
            reply = "returned", function(item)
        except Exception as error:
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
            reply = "raised", error
        with _sending:
            parent.send(reply)
