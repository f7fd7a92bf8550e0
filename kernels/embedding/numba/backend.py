"""The Numba back end: how a step is cut into tasks.

It leaves the same lookup order as the PyTorch back end, which therefore serves what is rarer on a CPU:
tables of under 32 bits, and the gradients of per-sample weights.
"""

import numpy as np
import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import LOG_DECAY, Lookups, Store, SummedGradients, is_frozen
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.numba.arrays import BatchArrays, TableArrays, borrowed
from ctrflow.kernels.embedding.numba.backward import TASKS_PER_THREAD, part_stepper, table_parts
from ctrflow.kernels.embedding.numba.deferred_backward import first_slots, no_runs, sort_parts, sum_parts
from ctrflow.kernels.embedding.numba.deferred_step import slot_stepper
from ctrflow.kernels.embedding.numba.forward import offsets_fault, pool_blocks
from ctrflow.kernels.embedding.numba.runs import CHANGED_BATCH
from ctrflow.kernels.embedding.numba.threads import in_torch_threads, thread_count
from ctrflow.kernels.embedding.pytorch import backend as pytorch
from ctrflow.kernels.embedding.pytorch.backend import weight_gradients
from ctrflow.kernels.embedding.pytorch.rows import count_step
from ctrflow.kernels.huge_pages import prefer_huge_pages
from ctrflow.kernels.optim.base import Rule, StepSettings

__all__ = ["apply_gradients", "backward", "forward", "weight_gradients"]

BLOCK_VALUES = 1 << 20  # of the output, that one task of forward fills at most


def forward(layout: Layout, store: Store, batch: Lookups, out: Tensor, order: LookupOrder | None) -> None:
    """Pool the batch into `out`, and fill `order` if backward will follow."""
    if store.weight.dtype != torch.float32:
        return pytorch.forward(layout, store, batch, out, order)
    sums = prefer_huge_pages(out).float()
    tables, bags = TableArrays.of(store), BatchArrays.of(layout, batch, sums)
    fault = offsets_fault(bags.offsets, batch.indices.shape[0])
    if fault or layout.unpooled:
        sums.zero_()
    if not fault:
        # The compiled loops check no bound, and `TrainerEmbedding` takes the number of items on trust.
        items = bags.offsets[layout.unpooled * bags.samples]
        assert bags.samples * layout.width + items * layout.item_dim <= len(bags.values)
        rows = prefer_huge_pages(order.entries).numpy() if order else np.empty(0, np.int64)
        threads = thread_count(max(batch.indices.shape[0] * layout.max_dim, out.numel()))
        block = min(bags.samples // (TASKS_PER_THREAD * threads), BLOCK_VALUES // max(layout.width, 1)) + 1
        arguments = tables, bags, borrowed(batch.indices), rows, float(store.settings[LOG_DECAY]), block
        fault = max(in_torch_threads(threads, pool_blocks, *arguments))
    if sums is not out:
        out.copy_(sums)
    return pytorch.record_fault(store, order, fault)


def backward(
    layout: Layout, store: Store, batch: Lookups, order: LookupOrder, grad: Tensor, rule: Rule | None
) -> SummedGradients | None:
    """Sum the output's `grad` by table row, and step those rows by `rule`.

    Without a rule, no row changes and the sums are returned. A batch with a bad id or offset changes nothing.
    """
    if store.weight.dtype != torch.float32 or order.fault or (rule and is_frozen(store)):
        return pytorch.backward(layout, store, batch, order, grad, rule)
    tables, bags = TableArrays.of(store), BatchArrays.of(layout, batch, grad.float())
    if offsets_fault(bags.offsets, batch.indices.shape[0]):  # autograd misses a change made through NumPy
        raise ValueError(CHANGED_BATCH)
    rows, threads = order.entries.numpy(), thread_count(int(bags.offsets[-1]) * layout.max_dim)
    if rule is None:
        return _sum_by_row(layout, store, tables, bags, rows, threads)
    in_torch_threads(threads, part_stepper(rule), tables, bags, rows, threads, _next_settings(store, rule))
    return None


def _sum_by_row(
    layout: Layout, store: Store, tables: TableArrays, bags: BatchArrays, rows: np.ndarray, threads: int
) -> SummedGradients:
    """The batch's gradients, with one slot for each row that it read, in the order of the keys."""
    tasks = table_parts(tables, bags, threads)
    found = no_runs(len(tasks))
    in_torch_threads(threads, sort_parts, tables, bags, rows, tasks, found)
    starts = first_slots(tasks, found, len(layout.tables))
    slots = int(starts[-1])
    keys, squares = store.tables.new_empty(slots), store.weight.new_empty(slots)
    summed = SummedGradients(keys, store.weight.new_empty(slots, layout.max_dim), squares)
    arrays = (prefer_huge_pages(tensor).numpy() for tensor in summed)
    in_torch_threads(threads, sum_parts, tables, tasks, found, starts, *arrays)
    return summed


def apply_gradients(
    layout: Layout, store: Store, rule: Rule, summed: SummedGradients, scale: Tensor, skip: Tensor
) -> None:
    """Step the rows by their `summed` gradients times `scale`, unless `skip` is true. Both are scalars."""
    if store.weight.dtype != torch.float32:
        return pytorch.apply_gradients(layout, store, rule, summed, scale, skip)
    if skip:
        return None
    keys, sums = borrowed(summed.keys.contiguous()), borrowed(summed.sums.float().contiguous())
    assert sums.shape == (len(keys), layout.max_dim)  # the compiled loops read the sums by address
    arguments = TableArrays.of(store), keys, sums, np.float32(scale.item()), _next_settings(store, rule)
    in_torch_threads(thread_count(sums.size), slot_stepper(rule), *arguments)
    return None


def _next_settings(store: Store, rule: Rule) -> StepSettings:
    """Count a step, and return its settings as float32."""
    return StepSettings(*np.array(count_step(store, rule), np.float32))
