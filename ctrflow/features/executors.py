"""Where the work on each partition runs: in this process, or on a Dask cluster."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ctrflow import __version__
from ctrflow.errors import CtrflowError, InputError
from ctrflow.threads import in_threads, results_in_order

T = TypeVar("T")
R = TypeVar("R")

CONNECT_SECONDS = 30
EMPTY_SECONDS = 300.0  # how long a cluster may be without workers, as while it scales up


@dataclass(frozen=True)
class Executor:
    """Runs a function on each partition, in this process's threads or on a Dask cluster."""

    client: Any = None  # a Dask client, or None to use threads

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yields the function's result for each item, in order. Only a few items are in flight at a time.

        Dask runs a lost task again, so the function must be safe to repeat.
        """
        if self.client is None:
            return in_threads(function, items)
        tasks = (self.client.submit(function, item, pure=False) for item in items)
        return results_in_order(tasks, lambda: 2 * sum(self.client.nthreads().values()))  # as it scales


@contextmanager
def open_executor(address: str | None, shared: Path) -> Iterator[Executor]:
    """Yields an executor for the Dask scheduler at `address`, or for local threads if that is None.

    `shared` is a folder that every Dask worker must be able to see. A failure of the cluster inside the block
    becomes a CtrflowError.
    """
    if address is None:
        yield Executor()
        return
    from distributed import Client, KilledWorker

    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except ValueError as error:
        raise InputError(f"features.cluster is no address of a Dask scheduler: {error}.") from None
    except OSError:
        raise CtrflowError(f"No Dask scheduler answers at {address}. Check features.cluster.") from None
    done, empty = threading.Event(), threading.Event()
    threading.Thread(target=_close_when_empty, args=(client, done, empty), daemon=True).start()
    try:
        _check_cluster(client, shared)
        yield Executor(client)
    except KilledWorker as error:
        raise CtrflowError("Dask workers died again and again on one task. Give them more memory.") from error
    except (Exception, CancelledError) as error:
        if empty.is_set() or client.status != "running" or isinstance(error, CancelledError):
            cause = f"had no workers for {EMPTY_SECONDS:.0f} s" if empty.is_set() else "went away"
            raise CtrflowError(
                f"The Dask cluster at {address} {cause}. Run again once it is back."
            ) from error
        raise
    finally:
        done.set()
        client.close()


def _check_cluster(client: Any, shared: Path) -> None:
    """Raises InputError unless the whole cluster has this release, and every worker can see `shared`."""

    # Dask sends a local function's code along, so this one also runs where ctrflow is not installed.
    def look() -> tuple[str | None, bool]:
        try:
            import ctrflow
        except ImportError:
            return None, False
        return ctrflow.__version__, shared.is_dir()

    if client.run_on_scheduler(look)[0] != __version__:
        raise InputError(
            f"The Dask scheduler {client.scheduler.address} lacks ctrflow {__version__}. Install it there."
        )
    client.submit(int, pure=False).result()  # waits for a first worker
    for worker, answer in client.run(look, on_error="ignore").items():
        if answer[0] != __version__:
            raise InputError(f"The Dask worker {worker} lacks ctrflow {__version__}. Install it there.")
        if not answer[1]:
            raise InputError(
                f"The Dask worker {worker} cannot see {shared.parent}. "
                "Put CTRFLOW_HOME on a file system that every worker mounts at the same path."
            )


def _close_when_empty(client: Any, done: threading.Event, empty: threading.Event) -> None:
    """Sets `empty` and closes the client once the cluster has had no workers for EMPTY_SECONDS.

    Dask itself would wait for ever. Closing the client cancels the tasks that are waiting.
    """
    last_seen = time.monotonic()
    while not done.wait(1):
        with suppress(Exception):  # if the scheduler is gone, the thread that waits for results reports it
            if client.nthreads():
                last_seen = time.monotonic()
        if time.monotonic() - last_seen > EMPTY_SECONDS:
            empty.set()
            client.close()
            return
