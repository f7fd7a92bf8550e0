"""`Splice` in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding.triton.rows import aligned

TILE_VALUES = 4096


@triton.jit(do_not_specialize=["samples"])
def splice_kernel(
    lines: tl.tensor, parts: tl.tensor, flat: tl.tensor, pooled: tl.tensor, shares: tl.tensor, samples: int,
    width: int, FORWARD: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns one lookup's vectors of ROWS samples. It reads each value once, and sums in fp32."""
    line = lines + 5 * tl.program_id(1)
    sample, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    exists = (sample < samples) & (column < aligned(tl.load(line + 2).to(tl.int32), ALIGN))
    vectors = pooled + aligned(sample.to(tl.int64) * width + tl.load(line + 1), ALIGN) + column
    share = 1.0
    if shares is not None:
        share = tl.load(shares + tl.load(line) * samples + sample, sample < samples, other=0.0)
    if FORWARD:
        total = tl.zeros([ROWS, WIDTH], tl.float32)
    else:
        total = tl.load(vectors, exists, other=0.0).to(tl.float32) * share
    for number in range(tl.load(line + 3), tl.load(line + 4)):
        part = parts + 3 * number
        first = tl.load(part) * samples + sample * tl.load(part + 1) + tl.load(part + 2)
        if FORWARD:
            total += tl.load(flat + aligned(first, ALIGN) + column, exists, other=0.0).to(tl.float32)
        else:
            tl.store(flat + aligned(first, ALIGN) + column, total, exists)
    if FORWARD:
        tl.store(vectors, total * share, exists)


def splice(
    lines: Tensor,
    parts: Tensor,
    flat: Tensor,
    pooled: Tensor,
    shares: Tensor | None,
    max_dim: int,
    align: int,
    is_forward: bool,
) -> None:
    width = triton.next_power_of_2(max_dim)
    rows = min(max(TILE_VALUES // width, 1), 256)
    splice_kernel[triton.cdiv(len(pooled), rows), len(lines)](
        lines, parts, flat, pooled, shares, *pooled.shape, is_forward, rows, width, align
    )
