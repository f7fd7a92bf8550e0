"""Forward on a CPU: check the ids, and pool their rows. A task is a block of neighbouring samples."""

import math

import numpy as np

from ctrflow.jit import jit
from ctrflow.kernels.embedding.id_errors import BAD_OFFSETS
from ctrflow.kernels.embedding.layout import MAX_DIM
from ctrflow.kernels.embedding.numba.arrays import BatchArrays, TableArrays
from ctrflow.kernels.embedding.numba.threads import take_task
from ctrflow.pointers import pointer
from ctrflow.simd import AHEAD, sum_rows, sum_weighted_rows


@jit
def offsets_fault(offsets: np.ndarray, count: int) -> int:
    """The fault code of the last bad bag in a batch of `count` ids, or 0 if all offsets are valid."""
    fault = 0
    for bag in range(len(offsets) - 1):
        start, stop = offsets[bag], offsets[bag + 1]
        if start < 0 or stop < start or stop > count or (bag == 0 and start != 0):
            fault = BAD_OFFSETS << 32 | bag
    return fault


@jit(nogil=True)
def pool_blocks(
    taken: np.ndarray,
    store: TableArrays,
    batch: BatchArrays,
    indices: np.ndarray,
    rows: np.ndarray,
    log_decay: float,
    block: int,
) -> int:
    """Take tasks of `block` samples, and fill their output. Returns the highest code of a bad id, or 0.

    The offsets must be valid. Unless `rows` is empty, it gets each lookup's row, numbered across tables.
    """
    fault, first = 0, block * take_task(taken)
    zeros = np.zeros(MAX_DIM, np.float32)  # the row that a bad id reads
    while first < batch.samples:
        stop = min(first + block, batch.samples)
        fault = max(fault, _pool_samples(store, batch, indices, rows, zeros, log_decay, first, stop))
        first = block * take_task(taken)
    return fault


@jit
def _pool_samples(
    store: TableArrays,
    batch: BatchArrays,
    indices: np.ndarray,
    rows: np.ndarray,
    zeros: np.ndarray,
    log_decay: float,
    first: int,
    stop: int,
) -> int:
    fault, is_weighted = 0, len(batch.weights) > 0 or len(store.stamps) > 0
    for place in range(len(store.features)):
        feature, table, first_column, is_mean = store.features[place]
        table_rows, dim, first_element, first_row = store.tables[table]
        bounds = batch.offsets[feature * batch.samples + first : feature * batch.samples + stop + 1]
        start, count = bounds[0], bounds[-1] - bounds[0]
        addresses, factors = np.zeros(count + AHEAD, np.int64), np.ones(count * is_weighted, np.float32)
        matrix = np.int64(store.weight.ctypes.data) + 4 * first_element
        for nth, index in enumerate(indices[start : start + count]):
            if not 0 <= index < table_rows:
                fault, addresses[nth] = max(fault, (feature + 1) << 32 | start + nth), zeros.ctypes.data
                continue
            addresses[nth] = matrix + 4 * dim * index
            if len(rows):
                rows[start + nth] = first_row + index
            if len(store.stamps):
                factors[nth] = math.exp(np.float32(log_decay) - store.stamps[first_row + index])
            if len(batch.weights):
                factors[nth] *= batch.weights[start + nth]

        if feature < batch.unpooled:  # each item is a bag by itself
            bounds, stride = np.arange(start, start + count + 1), batch.item_dim
            target, is_mean = batch.samples * batch.width + start * stride, 0
        else:
            target, stride = first * batch.width + first_column, batch.width
        _pool_bags(addresses, factors, bounds, batch.values[target:], stride, dim, is_mean)
    return fault


@jit
def _pool_bags(
    addresses: np.ndarray,
    factors: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
    stride: int,
    dim: int,
    is_mean: int,
) -> None:
    for bag in range(len(bounds) - 1):
        done, length = bounds[bag] - bounds[0], bounds[bag + 1] - bounds[bag]
        target = np.int64(out.ctypes.data) + 4 * bag * stride
        listed = np.int64(addresses.ctypes.data) + 8 * done
        if len(factors):
            sum_weighted_rows(listed, length, dim, target, np.int64(factors.ctypes.data) + 4 * done)
        else:
            sum_rows(listed, length, dim, target)
        for column in range(dim if is_mean and length > 1 else 0):
            pointer(target, np.float32)[column] *= np.float32(1 / length)
