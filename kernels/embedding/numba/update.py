"""The optimiser's step of table rows on a CPU. The fused and the deferred step both use it."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ctrflow.jit import jit
from ctrflow.kernels.embedding.numba.arrays import TableArrays
from ctrflow.kernels.embedding.numba.runs import Runs, sum_run
from ctrflow.kernels.optim.base import Rule, StepSettings
from ctrflow.pointers import pointer, prefetch

RUNS_AHEAD = 8  # how far ahead a table row is prefetched


@jit(fastmath={"reassoc"})  # the freedom to reorder lets the sum be vectorised
def sum_of_squares(values: int, dim: int) -> np.float32:
    """The squared norm of the row of `dim` float32 at the address `values`."""
    row, total = pointer(values, np.float32), np.float32(0)
    for column in range(dim):
        total += row[column] * row[column]
    return total


@cache
def run_stepper(rule: Rule) -> Callable[..., None]:
    """The compiled function that sums each of a table's runs, and steps the run's row by this rule.

    Its argument `total` is scratch space for one row's summed gradient.
    """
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

            sum_run(runs, run, dim, summed)
            row, byte = first_row + runs.rows[run], 4 * (first_element + runs.rows[run] * dim)
            decay = np.float32(1)
            if len(store.stamps):
                decay, store.stamps[row] = np.exp(settings.log_decay - store.stamps[row]), settings.log_decay
            mean_square = sum_of_squares(summed, dim) / np.float32(dim) if by_row else zero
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

    return step_runs
