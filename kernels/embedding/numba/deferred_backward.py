"""The deferred backward on a CPU: sum the gradients of each table row into a slot of `SummedGradients`.

The tasks are those of the fused backward, and the threads pass over them twice. The first pass sorts each
task's lookups, which tells how many rows have a gradient. The second sums into exactly that many slots, so
the sums take memory for each distinct row and not for each lookup. The slots are in the order of their keys,
whatever the number of threads.

Between the passes, `found` holds each task's `Runs`. Only compiled code uses that list, since Numba would
compile its methods anew in every process that called them from Python.
"""

import numpy as np
from numba.typed import List

from ctrflow.jit import jit
from ctrflow.kernels.embedding.numba.arrays import BatchArrays, TableArrays
from ctrflow.kernels.embedding.numba.runs import Runs, find_runs, sum_run
from ctrflow.kernels.embedding.numba.threads import take_task
from ctrflow.kernels.embedding.numba.update import sum_of_squares


@jit
def no_runs(tasks: int) -> list[Runs]:
    """A list with an empty `Runs` for each task. Threads can replace its items, but cannot safely append."""
    found, empty = List(), np.empty(0, np.int64)
    for _ in range(tasks):
        found.append(Runs(empty, empty, empty, np.empty(0, np.float32)))
    return found


@jit(nogil=True)
def sort_parts(
    taken: np.ndarray,
    store: TableArrays,
    batch: BatchArrays,
    rows: np.ndarray,
    tasks: np.ndarray,
    found: list[Runs],
) -> None:
    """Take tasks, and put their runs in `found`. The runs point into `batch`, which must outlive them."""
    task = take_task(taken)
    while task < len(tasks):
        table, part, parts = tasks[task]
        found[task] = find_runs(store, batch, rows, table, part, parts)
        task = take_task(taken)


@jit
def first_slots(tasks: np.ndarray, found: list[Runs], tables: int) -> np.ndarray:
    """[tables + 1] int64: each table's first slot, and then the number of all slots."""
    starts = np.zeros(tables + 1, np.int64)
    for task in range(len(tasks)):
        starts[tasks[task, 0] + 1] += len(found[task].rows)
    for table in range(tables):
        starts[table + 1] += starts[table]
    return starts


@jit(nogil=True)
def sum_parts(
    taken: np.ndarray,
    store: TableArrays,
    tasks: np.ndarray,
    found: list[Runs],
    starts: np.ndarray,
    keys: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Take tasks, and fill their rows' slots. `starts` is the result of `first_slots`."""
    task = take_task(taken)
    while task < len(tasks):
        table, part, parts = tasks[task]
        runs, dim = found[task], store.tables[table, 1]
        ranks = np.zeros(len(runs.rows), np.int64)  # of each row, among those of all the table's parts
        for sibling in range(task - part, task - part + parts):
            _count_lower_rows(runs.rows, found[sibling].rows, ranks)
        for run in range(len(ranks)):
            slot = starts[table] + ranks[run]
            target = np.int64(sums.ctypes.data) + 4 * slot * sums.shape[1]
            sum_run(runs, run, dim, target)
            keys[slot], squares[slot] = table << 32 | runs.rows[run], sum_of_squares(target, dim)
        task = take_task(taken)


@jit
def _count_lower_rows(rows: np.ndarray, others: np.ndarray, counts: np.ndarray) -> None:
    """Add to each row's count the number of `others` that are below it. Both arrays of rows are sorted."""
    lower = 0
    for at, row in enumerate(rows):
        while lower < len(others) and others[lower] < row:
            lower += 1
        counts[at] += lower
