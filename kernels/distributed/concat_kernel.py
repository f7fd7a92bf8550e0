"""`Concat` in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding.triton.rows import aligned

TILE_VALUES = 4096


@triton.jit(do_not_specialize=["samples"])
def concat_kernel(
    lookups: tl.tensor, parts: tl.tensor, flat: tl.tensor, pooled: tl.tensor, shares: tl.tensor, samples: int,
    width: int, FORWARD: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns one lookup's vectors of ROWS samples, in `pooled` [samples, width] and in `flat`.

    `lookups` [n, 5] and `parts` [m, 3] are `Concat`'s records of where those vectors lie. Forward sums a
    lookup's parts in float32, and backward copies its gradient to each part. One launch serves all lookups,
    and reads each value once.
    """
    info = lookups + 5 * tl.program_id(1)
    sample, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    exists = (sample < samples) & (column < aligned(tl.load(info + 2).to(tl.int32), ALIGN))
    vectors = pooled + aligned(sample.to(tl.int64) * width + tl.load(info + 1), ALIGN) + column
    share = 1.0
    if shares is not None:
        share = tl.load(shares + tl.load(info) * samples + sample, sample < samples, other=0.0)
    if FORWARD:
        total = tl.zeros([ROWS, WIDTH], tl.float32)
    else:
        total = tl.load(vectors, exists, other=0.0).to(tl.float32) * share
    for number in range(tl.load(info + 3), tl.load(info + 4)):
        part = parts + 3 * number
        first = tl.load(part) * samples + sample * tl.load(part + 1) + tl.load(part + 2)
        if FORWARD:
            total += tl.load(flat + aligned(first, ALIGN) + column, exists, other=0.0).to(tl.float32)
        else:
            tl.store(flat + aligned(first, ALIGN) + column, total, exists)
    if FORWARD:
        tl.store(vectors, total * share, exists)


def concat(
    lookups: Tensor,
    parts: Tensor,
    flat: Tensor,
    pooled: Tensor,
    shares: Tensor | None,
    max_dim: int,
    align: int,
    is_forward: bool,
) -> None:
    """Launch the kernel in either direction. All dims and `pooled`'s width are multiples of `align`."""
    width = triton.next_power_of_2(max_dim)
    rows = min(max(TILE_VALUES // width, 1), 256)
    concat_kernel[triton.cdiv(len(pooled), rows), len(lookups)](
        lookups, parts, flat, pooled, shares, *pooled.shape, is_forward, rows, width, align
    )
