"""Backward on a CPU: sum the gradients of each table row, and step the row once.

A task is a part of one table's rows, so no two threads write to the same row. A row's gradients are summed in
the batch's order, so the result does not depend on the number of threads.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from ctrflow.jit import jit
from ctrflow.kernels.embedding.layout import MAX_DIM
from ctrflow.kernels.embedding.numba.arrays import FEATURE, TABLE, BatchArrays, TableArrays
from ctrflow.kernels.embedding.numba.runs import Runs, find_runs
from ctrflow.kernels.embedding.numba.threads import take_task
from ctrflow.kernels.optim.base import Rule, StepSettings
from ctrflow.pointers import pointer, prefetch
from ctrflow.simd import sum_rows, sum_weighted_rows

TASKS_PER_THREAD = 4  # so that a thread that is slow, or has longer runs, delays the step less
RUNS_AHEAD = 8  # how far ahead a table row is prefetched


@jit
def _table_parts(store: TableArrays, batch: BatchArrays, threads: int) -> np.ndarray:
    """The [tasks, 3] tasks, large ones first: a table, a part of it, and its number of parts.

    Each part of a table reads all of the table's ids to find its own. So a table has no more parts than there
    are threads, rounded up to a power of two.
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


@jit(fastmath={"reassoc"})  # the freedom to reorder lets the sum be vectorised
def _sum_of_squares(values: int, dim: int) -> np.float32:
    row, total = pointer(values, np.float32), np.float32(0)
    for column in range(dim):
        total += row[column] * row[column]
    return total


@cache
def part_stepper(rule: Rule) -> Callable[..., None]:
    """The compiled function that takes tasks, and steps their rows by this rule."""
    update = jit(inline="always", error_model="numpy")(rule.update)
    has_moments, by_row, by_element = rule.moments, rule.squares == "row", rule.squares == "element"

    @jit(error_model="numpy")
    def step_runs(
        store: TableArrays, table: int, runs: Runs, total: np.ndarray, settings: StepSettings
    ) -> None:
        _, dim, first_element, first_row = store.tables[table]
        zero = np.float32(0)
        summed, weights = np.int64(total.ctypes.data), np.int64(store.weight.ctypes.data)
        all_moments, all_squares = np.int64(store.moments.ctypes.data), np.int64(store.squares.ctypes.data)
        for run in range(len(runs.rows)):
            coming = runs.rows[min(run + RUNS_AHEAD, len(runs.rows) - 1)]
            first_byte = 4 * (first_element + coming * dim)
            for byte in range(first_byte, first_byte + 4 * dim, 64):
                prefetch(weights + byte)
                if has_moments:
                    prefetch(all_moments + byte)
                if by_element:
                    prefetch(all_squares + byte)
            if by_row:
                prefetch(all_squares + 4 * (first_row + coming))
            if len(store.stamps):
                prefetch(np.int64(store.stamps.ctypes.data) + 4 * (first_row + coming))

            start, length = runs.bounds[run], runs.bounds[run + 1] - runs.bounds[run]
            listed = np.int64(runs.addresses.ctypes.data) + 8 * start
            if len(runs.factors):
                sum_weighted_rows(listed, length, dim, summed, np.int64(runs.factors.ctypes.data) + 4 * start)
            else:
                sum_rows(listed, length, dim, summed)

            row, byte = first_row + runs.rows[run], 4 * (first_element + runs.rows[run] * dim)
            decay = np.float32(1)
            if len(store.stamps):
                decay, store.stamps[row] = np.exp(settings.log_decay - store.stamps[row]), settings.log_decay
            mean_square = _sum_of_squares(summed, dim) / np.float32(dim) if by_row else zero
            row_square = square = store.squares[row] if by_row else zero
            grads, values = pointer(summed, np.float32), pointer(weights + byte, np.float32)
            moments = pointer(all_moments + byte, np.float32)
            squares = pointer(all_squares + byte, np.float32)
            for column in range(dim):
                grad = grads[column]
                step, moment, square = update(
                    settings,
                    grad,
                    mean_square if by_row else grad * grad,
                    moments[column] if has_moments else zero,
                    squares[column] if by_element else row_square,
                )
                values[column] = values[column] * decay - step
                if has_moments:
                    moments[column] = moment
                if by_element:
                    squares[column] = square
            if by_row:
                store.squares[row] = square

    @jit(nogil=True)
    def step_parts(
        taken: np.ndarray,
        store: TableArrays,
        batch: BatchArrays,
        rows: np.ndarray,
        threads: int,
        settings: StepSettings,
    ) -> None:
        tasks, task = _table_parts(store, batch, threads), take_task(taken)
        total = np.empty(MAX_DIM, np.float32)  # a row's summed gradient
        while task < len(tasks):
            table, part, parts = tasks[task]
            step_runs(store, table, find_runs(store, batch, rows, table, part, parts), total, settings)
            task = take_task(taken)

    return step_parts
