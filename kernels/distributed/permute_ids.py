"""Copying runs of ids into another order."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK, PROGRAMS = 1024, 32


@triton.jit(do_not_specialize_on_alignment=["values", "starts", "sizes"])
def runs_kernel(
    values: tl.tensor,
    starts: tl.tensor,
    sizes: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The programs of one run take turns at its blocks. No index is made for each id, as torch would need."""
    run = tl.program_id(0)
    size = tl.load(sizes + run)
    source, target = values + tl.load(starts + run), out + tl.load(ends + run) - size
    for first in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < size), at < size)


def copy_runs(values: Tensor, starts: Tensor, sizes: Tensor, total: int) -> Tensor:
    """`values[start : start + size]` of each, one after another. `total` is the sum of `sizes`."""
    out = values.new_empty(total)
    if total:
        grid = len(sizes), min(triton.cdiv(total, BLOCK), PROGRAMS)
        runs_kernel[grid](values, starts.contiguous(), sizes.contiguous(), sizes.cumsum(0), out, BLOCK)
    return out
