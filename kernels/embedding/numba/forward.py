"""Forward on a CPU: check the ids, and pool their rows. A task is a block of neighbouring samples."""

import math

import numpy as np

from ctrflow.jit import jit
from ctrflow.kernels.embedding.numba.arrays import BatchArrays, TableArrays
from ctrflow.pointers import pointer
from ctrflow.simd import AHEAD, add_rows, add_weighted_rows


@jit(nogil=True)
def pool_samples(
    store: TableArrays,
    batch: BatchArrays,
    indices: np.ndarray,
    rows: np.ndarray,
    log_decay: float,
    first: int,
    stop: int,
) -> int:
    """Fill the output of the samples from `first` to before `stop`. Returns the code of any bad id, else 0.

    The offsets must be valid. Unless `rows` is empty, it gets each lookup's row, numbered across tables.
    """
    fault, is_weighted = 0, len(batch.weights) > 0 or len(store.stamps) > 0
    for place in range(len(store.features)):
        feature, table, first_column, is_mean = store.features[place]
        table_rows, dim, first_element, first_row = store.tables[table]
        bounds = batch.offsets[feature * batch.samples + first : feature * batch.samples + stop + 1]
        start, count = bounds[0], bounds[-1] - bounds[0]
        addresses, factors = np.zeros(count + AHEAD, np.int64), np.ones(count * is_weighted, np.float32)
        matrix, zeros = np.int64(store.weight.ctypes.data) + 4 * first_element, np.zeros(dim, np.float32)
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
        _pool_bags(addresses, factors, bounds, batch.values[target:], stride, dim, is_mean, zeros)
    return fault


@jit(nogil=True)
def _pool_bags(
    addresses: np.ndarray,
    factors: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
    stride: int,
    dim: int,
    is_mean: int,
    zeros: np.ndarray,
) -> None:
    for bag in range(len(bounds) - 1):
        done, length = bounds[bag] - bounds[0], bounds[bag + 1] - bounds[bag]
        target, listed = np.int64(out.ctypes.data) + 4 * bag * stride, np.int64(addresses.ctypes.data) + 8 * done
        total = pointer(target, np.float32)
        for column in range(dim):
            total[column] = 0
        if len(factors):
            add_weighted_rows(listed, length, dim, target, np.int64(factors.ctypes.data) + 4 * done)
        else:
            add_rows(listed, length, dim, target)
        for column in range(dim if is_mean and length > 1 else 0):
            total[column] *= np.float32(1 / length)
