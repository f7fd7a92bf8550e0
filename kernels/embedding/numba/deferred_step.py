"""The deferred step on a CPU: step the row of each slot of `SummedGradients`.

A task is a block of neighbouring slots. A row has only one slot, so no two threads write to the same row.
Each slot is treated as a run of one lookup whose factor is the step's scale, so that the fused step's loop
serves here too.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from ctrflow.jit import jit
from ctrflow.kernels.embedding.layout import MAX_DIM
from ctrflow.kernels.embedding.numba.arrays import TableArrays
from ctrflow.kernels.embedding.numba.runs import Runs
from ctrflow.kernels.embedding.numba.threads import take_task
from ctrflow.kernels.embedding.numba.update import run_stepper
from ctrflow.kernels.optim.base import Rule, StepSettings
from ctrflow.simd import AHEAD

BLOCK_SLOTS = 1024  # that one task steps


@cache
def slot_stepper(rule: Rule) -> Callable[..., None]:
    """The compiled function that takes tasks, and steps their slots' rows by this rule."""
    step_runs = run_stepper(rule)

    @jit(nogil=True)
    def step_slots(
        taken: np.ndarray,
        store: TableArrays,
        keys: np.ndarray,
        sums: np.ndarray,
        scale: np.float32,
        settings: StepSettings,
    ) -> None:
        total, first = np.empty(MAX_DIM, np.float32), BLOCK_SLOTS * take_task(taken)
        while first < len(keys):
            stop = min(first + BLOCK_SLOTS, len(keys))
            while first < stop:
                table, runs, first = _next_runs(store, keys, sums, scale, first, stop)
                if len(runs.rows):
                    step_runs(store, table, runs, total, settings)
            first = BLOCK_SLOTS * take_task(taken)

    return step_slots


@jit
def _next_runs(
    store: TableArrays, keys: np.ndarray, sums: np.ndarray, scale: np.float32, first: int, stop: int
) -> tuple[int, Runs, int]:
    """Read the slots from `first` until `stop`, or until the table changes.

    Returns their table, their runs, and the first slot that is left. A slot whose key names no row, such as
    an unused slot, gets no run.
    """
    rows, addresses = np.empty(stop - first, np.int64), np.zeros(stop - first + AHEAD, np.int64)
    own_table, count = -1, 0
    for slot in range(first, stop):
        table, row = keys[slot] >> 32, keys[slot] & 0xFFFFFFFF
        if not (0 <= table < len(store.tables) and row < store.tables[table, 0]):
            continue
        if count and table != own_table:
            stop = slot
            break
        rows[count], addresses[count] = row, np.int64(sums.ctypes.data) + 4 * slot * sums.shape[1]
        own_table, count = table, count + 1
    return own_table, Runs(rows[:count], np.arange(count + 1), addresses, np.full(count, scale)), stop
