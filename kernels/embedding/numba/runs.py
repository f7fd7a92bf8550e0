"""Sorting the lookups of a part of one table by row, so that each row's gradients can be summed together."""

from typing import NamedTuple

import numpy as np

from ctrflow.jit import jit
from ctrflow.kernels.embedding.numba.arrays import FEATURE, IS_MEAN, TABLE, BatchArrays, TableArrays
from ctrflow.simd import AHEAD, sum_rows, sum_weighted_rows

MAX_DIGIT_BITS = 11  # of a row's number, that one pass of the radix sort orders by
STRIPE_BITS = 4  # rows are dealt to a table's parts 16 at a time, whose row-wise state fills a cache line
CHANGED_BATCH = "The batch's offsets were changed between forward and backward."


class Runs(NamedTuple):
    """Lookups sorted by row. The lookups of one row form a run."""

    rows: np.ndarray  # [runs]: each run's row in its table
    bounds: np.ndarray  # [runs + 1]: where each run starts
    addresses: np.ndarray  # [lookups + AHEAD]: of each lookup's gradient
    factors: np.ndarray  # [lookups]: what each gradient is multiplied by. It is empty if that is always 1


@jit(inline="always")
def sum_run(runs: Runs, run: int, dim: int, target: int) -> None:
    """Write the sum of a run's gradients to the row of `dim` float32 at the address `target`."""
    start, length = runs.bounds[run], runs.bounds[run + 1] - runs.bounds[run]
    listed = np.int64(runs.addresses.ctypes.data) + 8 * start
    if len(runs.factors):
        sum_weighted_rows(listed, length, dim, target, np.int64(runs.factors.ctypes.data) + 4 * start)
    else:
        sum_rows(listed, length, dim, target)


@jit
def find_runs(
    store: TableArrays, batch: BatchArrays, rows: np.ndarray, table: int, part: int, parts: int
) -> Runs:
    """The runs of one of a table's `parts`, whose number is a power of two. `rows` has each lookup's row."""
    keys, sources, factors = _own_lookups(store, batch, rows, table, part, parts)
    keys, count = _sort_by_row(keys, store.tables[table, 0]), len(keys)
    run_rows, bounds = np.empty(count + 1, np.int64), np.empty(count + 1, np.int64)
    addresses = np.zeros(count + AHEAD, np.int64)
    sorted_factors = np.empty(count if len(factors) else 0, np.float32)
    runs, last = 0, -1
    for at, key in enumerate(keys):
        row, lookup = key >> 32, key & 0xFFFFFFFF
        addresses[at] = np.int64(batch.values.ctypes.data) + 4 * sources[lookup]
        if len(factors):
            sorted_factors[at] = factors[lookup]
        run_rows[runs], bounds[runs] = row, at  # these are overwritten, unless a run starts here
        runs += row != last
        last = row
    bounds[runs] = count
    return Runs(run_rows[:runs], bounds[: runs + 1], addresses, sorted_factors)


@jit
def _own_lookups(
    store: TableArrays, batch: BatchArrays, rows: np.ndarray, table: int, part: int, parts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The part's lookups in the batch's order: their keys, where their gradients start, and their factors.

    The nth key is `row << 32 | n`. The factors are empty if the table has neither weights nor a mean.
    """
    readers, samples = _readers(store, table), batch.samples
    table_rows, _, _, first_row = store.tables[table]
    most, is_weighted = 1, len(batch.weights) > 0 or readers[0, IS_MEAN] != 0
    for feature in readers[:, FEATURE]:
        most += batch.offsets[(feature + 1) * samples] - batch.offsets[feature * samples]
    keys, sources = np.empty(most, np.int64), np.empty(most, np.int64)
    factors, count = np.empty(most * is_weighted, np.float32), 0
    for place in range(len(readers)):
        feature, _, first_column, is_mean = readers[place]
        bounds = batch.offsets[feature * samples :]
        for sample in range(samples):
            start, stop = bounds[sample], bounds[sample + 1]
            source, stride = sample * batch.width + first_column, 0
            share = np.float32(1 / max(stop - start, 1) if is_mean else 1)
            if feature < batch.unpooled:
                source, stride, share = samples * batch.width, batch.item_dim, np.float32(1)
            for at in range(start, stop):
                row = rows[at] - first_row
                if not 0 <= row < table_rows:
                    raise ValueError(CHANGED_BATCH)
                keys[count], sources[count] = row << 32 | count, source + at * stride
                if is_weighted:
                    factors[count] = share * batch.weights[at] if len(batch.weights) else share
                count += (row >> STRIPE_BITS) & (parts - 1) == part  # a branch could not be predicted
    return keys[:count], sources, factors


@jit
def _readers(store: TableArrays, table: int) -> np.ndarray:
    """The rows of `store.features` that read a table. They are neighbours."""
    first, stop = 0, len(store.features)
    while store.features[first, TABLE] != table:
        first += 1
    while store.features[stop - 1, TABLE] != table:
        stop -= 1
    return store.features[first:stop]


@jit
def _sort_by_row(keys: np.ndarray, table_rows: int) -> np.ndarray:
    """A stable radix sort by the keys' upper halves, on only the digits that the table's rows have."""
    bits = 4
    while bits < MAX_DIGIT_BITS and 1 << bits < len(keys):  # few keys are quicker with few bins
        bits += 1
    spare, shift, mask = np.empty_like(keys), 32, (1 << bits) - 1
    while (table_rows - 1) >> (shift - 32):
        starts = np.zeros(mask + 2, np.uint32)
        for key in keys:
            starts[(key >> shift & mask) + 1] += 1
        for digit in range(mask):
            starts[digit + 1] += starts[digit]
        for key in keys:
            spare[starts[key >> shift & mask]] = key
            starts[key >> shift & mask] += 1
        keys, spare, shift = spare, keys, shift + bits
    return keys
