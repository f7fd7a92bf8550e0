"""The fused backward on a CPU: sum the gradients of each table row, and step the row once.

A task is a part of one table's rows, so no two threads write to the same row. A row's gradients are summed in
the batch's order, so the result does not depend on the number of threads.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from ctrflow.jit import jit
from ctrflow.kernels.embedding.layout import MAX_DIM
from ctrflow.kernels.embedding.numba.arrays import FEATURE, TABLE, BatchArrays, TableArrays
from ctrflow.kernels.embedding.numba.runs import find_runs
from ctrflow.kernels.embedding.numba.threads import take_task
from ctrflow.kernels.embedding.numba.update import run_stepper
from ctrflow.kernels.optim.base import Rule, StepSettings

TASKS_PER_THREAD = 4  # so that a thread that is slow, or has longer runs, delays the step less


@jit
def table_parts(store: TableArrays, batch: BatchArrays, threads: int) -> np.ndarray:
    """The [tasks, 3] tasks, large ones first: a table, a part of it, and its number of parts.

    Each part of a table reads all of the table's ids to find its own. So a table has no more parts than there
    are threads, rounded up to a power of two. A table's tasks are neighbours, in the order of its parts.
    """
    lookups, parts = np.zeros(len(store.tables), np.int64), np.ones(len(store.tables), np.int64)
    for place in range(len(store.features)):
        first_bag, table = store.features[place, FEATURE] * batch.samples, store.features[place, TABLE]
        lookups[table] += batch.offsets[first_bag + batch.samples] - batch.offsets[first_bag]
    fair_share, count = batch.offsets[-1] // (TASKS_PER_THREAD * threads), 0
    tasks = np.empty((2 * threads * len(lookups), 3), np.int64)
    for is_large in (True, False):
        for table in range(len(lookups)):
            while parts[table] < threads and lookups[table] > parts[table] * fair_share:
                parts[table] *= 2
            if (2 * lookups[table] > parts[table] * fair_share) == is_large:
                for part in range(parts[table]):
                    tasks[count, 0], tasks[count, 1], tasks[count, 2] = table, part, parts[table]
                    count += 1
    return tasks[:count]


@cache
def part_stepper(rule: Rule) -> Callable[..., None]:
    """The compiled function that takes tasks, and steps their rows by this rule."""
    step_runs = run_stepper(rule)

    @jit(nogil=True)
    def step_parts(
        taken: np.ndarray,
        store: TableArrays,
        batch: BatchArrays,
        rows: np.ndarray,
        threads: int,
        settings: StepSettings,
    ) -> None:
        tasks, task = table_parts(store, batch, threads), take_task(taken)
        total = np.empty(MAX_DIM, np.float32)  # a row's summed gradient
        while task < len(tasks):
            table, part, parts = tasks[task]
            step_runs(store, table, find_runs(store, batch, rows, table, part, parts), total, settings)
            task = take_task(taken)

    return step_parts
