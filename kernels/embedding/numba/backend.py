"""The Numba back end: how a step is cut into tasks.

It leaves the same lookup order as the PyTorch back end, which therefore serves what is rarer on a CPU:
tables of under 32 bits, deferred steps, and the gradients of per-sample weights.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import LOG_DECAY, Lookups, Store, SummedGradients
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.numba.arrays import BatchArrays, TableArrays
from ctrflow.kernels.embedding.numba.backward import find_runs, run_stepper
from ctrflow.kernels.embedding.numba.forward import pool_samples
from ctrflow.kernels.embedding.numba.threads import run_tasks, thread_count
from ctrflow.kernels.embedding.pytorch import backend as pytorch
from ctrflow.kernels.embedding.pytorch.backend import apply_gradients, weight_gradients
from ctrflow.kernels.embedding.pytorch.rows import count_step
from ctrflow.kernels.optim.base import Rule, StepSettings

__all__ = ["apply_gradients", "backward", "forward", "weight_gradients"]

TASKS_PER_THREAD = 4  # so that a thread that is slow, or has longer bags, delays the step less
BLOCK_VALUES = 1 << 20  # of the output, that one task of forward fills at most


def forward(layout: Layout, store: Store, batch: Lookups, out: Tensor, order: LookupOrder | None) -> None:
    """Pool the batch into `out`, and fill `order` if backward will follow."""
    if store.weight.dtype != torch.float32:
        return pytorch.forward(layout, store, batch, out, order)
    fault, sums = pytorch.offsets_fault(batch), out if out.dtype == torch.float32 else out.float()
    if fault or layout.unpooled:
        sums.zero_()
    if not fault:
        tables, bags = TableArrays.of(store), BatchArrays.of(layout, batch, sums)
        items = bags.offsets[layout.unpooled * bags.samples]
        assert bags.samples * layout.width + items * layout.item_dim <= len(bags.values)  # the loops check no bound
        rows = order.entries.numpy() if order else np.empty(0, np.int64)
        shared = (tables, bags, batch.indices.numpy(), rows, float(store.settings[LOG_DECAY]))
        threads, samples = thread_count(max(batch.indices.shape[0], len(bags.offsets))), bags.samples
        block = min(math.ceil(samples / (TASKS_PER_THREAD * threads)), BLOCK_VALUES // max(layout.width, 1) + 1)
        starts = range(0, samples, block)
        fault = max(run_tasks(lambda at: pool_samples(*shared, at, min(at + block, samples)), starts, threads))
    if sums is not out:
        out.copy_(sums)
    return pytorch.record_fault(store, order, fault)


def backward(
    layout: Layout, store: Store, batch: Lookups, order: LookupOrder, grad: Tensor, rule: Rule | None
) -> SummedGradients | None:
    """Sum the output's `grad` by table row, and step those rows by `rule`.

    Without a rule, no row changes and the sums are returned. A batch with a bad id or offset changes nothing.
    """
    if rule is None or store.weight.dtype != torch.float32 or order.fault:
        return pytorch.backward(layout, store, batch, order, grad, rule)
    settings, step_runs = StepSettings(*np.array(count_step(store, rule), np.float32)), run_stepper(rule)
    tables, bags, rows = TableArrays.of(store), BatchArrays.of(layout, batch, grad.float()), order.entries.numpy()

    def step(task: tuple[int, int, int]) -> None:
        step_runs(tables, task[0], find_runs(tables, bags, rows, *task), settings)

    lookups = np.bincount(layout.features, np.diff(bags.offsets[:: bags.samples]))
    threads = thread_count(int(lookups.sum()))
    run_tasks(step, _table_parts(lookups, threads), threads)
    return None


def _table_parts(lookups: np.ndarray, threads: int) -> list[tuple[int, int, int]]:
    """Backward's tasks, largest first: a table, a part of it, and its number of parts.

    `lookups` has each table's count. Each part of a table reads all of the table's ids to find its own, so a
    table has no more parts than there are threads, rounded up to a power of two.
    """
    wanted = np.clip(lookups * TASKS_PER_THREAD * threads / max(lookups.sum(), 1), 1, threads)
    parts = 2 ** np.ceil(np.log2(wanted)).astype(int)
    by_size = np.argsort(-lookups / parts).tolist()
    return [(table, part, int(parts[table])) for table in by_size if lookups[table] for part in range(parts[table])]
