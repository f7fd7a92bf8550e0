"""Copying runs of ids into another order."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK, PROGRAMS = 1024, 32


@triton.jit(do_not_specialize_on_alignment=["values", "starts", "sizes"])
def copy_runs_kernel(
    values: tl.tensor,
    starts: tl.tensor,
    sizes: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program owns every n-th block of BLOCK values of one run, in a grid of [runs, n].

    A run ends at `ends[run]` in `out`. Reads and writes are contiguous, and no index is made for each value,
    as a gather in torch would need.
    """
    run = tl.program_id(0)
    size = tl.load(sizes + run)
    source, target = values + tl.load(starts + run), out + tl.load(ends + run) - size
    for first in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < size), at < size)


def copy_runs(values: Tensor, starts: Tensor, sizes: Tensor, total: int) -> Tensor:
    """Concatenate `values[start : start + size]` for each start and size. `total` is the sum of `sizes`."""
    out = values.new_empty(total)
    if total:
        grid = len(sizes), min(triton.cdiv(total, BLOCK), PROGRAMS)
        copy_runs_kernel[grid](values, starts.contiguous(), sizes.contiguous(), sizes.cumsum(0), out, BLOCK)
    return out
