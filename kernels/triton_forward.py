"""Forward pooling in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.layout import Layout, Lookups, Storage


@triton.jit
def describe(description: tl.tensor, table: tl.tensor) -> tuple[tl.tensor, ...]:
    """A table's line of `Layout.describe`: rows, dim, is mean, first element, first row, first column."""
    at = description + table * 6
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit(do_not_specialize=["batch", "count"])
def pool_kernel(
    description: tl.tensor,
    weight: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    lookup_row: tl.tensor,
    lookup_bag: tl.tensor,
    lookup_scale: tl.tensor,
    fault: tl.tensor,
    batch: int,
    count: int,
    width: int,
    BAGS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One program pools BAGS neighbouring bags of one table into a [BAGS, DIM] tile of `out` [batch, width].

    Each turn of the loop takes the next id of every bag, so BAGS independent row loads are in flight,
    and the sums stay in registers until the one store. The ids pass through here anyway, so this also
    checks them and writes the lookups that backward sorts.
    """
    table, tables = tl.program_id(1).to(tl.int64), tl.num_programs(1).to(tl.int64)
    rows, dim, is_mean, first_element, first_row, first_column = describe(description, table)
    sample = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    in_batch = sample < batch
    column = tl.arange(0, DIM)[None, :]

    bag = table * batch + sample
    start = tl.load(offsets + bag, in_batch, other=0).to(tl.int64)
    stop = tl.load(offsets + bag + 1, in_batch, other=0).to(tl.int64)
    broken = (start < 0) | (stop < start) | (stop > count)
    broken |= in_batch & (((bag == 0) & (start != 0)) | ((bag == tables * batch - 1) & (stop != count)))
    length = tl.where(broken, 0, stop - start)
    scale = tl.where(is_mean == 1, 1.0 / tl.maximum(length, 1).to(tl.float32), 1.0)
    faults = tl.where(broken, tables + 1, 0)

    total = tl.zeros([BAGS, DIM], tl.float32)
    longest = tl.max(length)
    turn = tl.zeros_like(longest)
    while turn < longest:
        live = turn < length
        index = tl.load(indices + start + turn, live, other=0).to(tl.int64)
        valid = (index >= 0) & (index < rows)
        faults = tl.where(valid, faults, table + 1)
        live &= valid
        total += tl.load(
            weight + first_element + index[:, None] * dim + column, live[:, None] & (column < dim), other=0.0
        )
        tl.store(lookup_row + start + turn, first_row + index, live)
        tl.store(lookup_bag + start + turn, bag, live)
        tl.store(lookup_scale + start + turn, scale, live)
        turn += 1

    target = out + sample[:, None] * width + first_column + column
    tl.store(target, total * scale[:, None], in_batch[:, None] & (column < dim))
    worst = tl.max(faults).to(tl.int32)
    if worst > 0:
        tl.atomic_max(fault, worst)


def tile_shape(layout: Layout) -> tuple[int, int]:
    """Rows and columns of a program's tile: about 2,048 floats, which four warps keep in registers."""
    columns = triton.next_power_of_2(layout.max_dim)
    return max(1, min(64, 2048 // columns)), columns


def pool(storage: Storage, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Lookups]:
    layout, count = storage.layout, len(indices)
    batch = (len(offsets) - 1) // len(layout.tables)
    out = storage.weight.new_empty(batch, layout.first_column[-1])
    narrow = max(layout.first_row[-1], len(offsets)) < 2**31  # 32-bit keys halve the sort's passes
    row = indices.new_empty(count, dtype=torch.int32 if narrow else torch.int64)
    lookups = Lookups(row, torch.empty_like(row), out.new_empty(count), torch.zeros_like(storage.fault))
    if batch:
        bags, dim = tile_shape(layout)
        pool_kernel[triton.cdiv(batch, bags), len(layout.tables)](
            storage.description, storage.weight, indices, offsets, out, *lookups,
            batch, count, out.shape[1], BAGS=bags, DIM=dim,
        )  # fmt: skip
        torch.maximum(storage.fault, lookups.fault, out=storage.fault)
    return out, lookups
