"""How the dense layers' elementwise kernels divide a [batch, width] matrix among their programs.

A program owns a block of rows, COLUMNS wide, and walks down it a tile at a time. So it can also sum the
block's columns, which is its share of a bias's gradient.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS = 32, 128  # a tile
PROGRAMS = 2048


class RowBlocks(NamedTuple):
    """The division of one matrix into row blocks."""

    grid: tuple[int, int]  # blocks across, and blocks down
    height: int  # rows in a block

    @classmethod
    def of(cls, matrix: Tensor) -> "RowBlocks":
        """Divide a matrix into at most about PROGRAMS blocks, each a whole number of tiles high."""
        across, tiles = triton.cdiv(matrix.shape[1], COLUMNS), triton.cdiv(len(matrix), ROWS)
        height = ROWS * max(triton.cdiv(tiles * across, PROGRAMS), 1)
        return cls((across, triton.cdiv(len(matrix), height)), height)

    def new_sums(self, matrix: Tensor) -> Tensor:
        """An empty [blocks down, width] float32 tensor, for each block's column sums."""
        return matrix.new_empty(self.grid[1], matrix.shape[1], dtype=torch.float32)


@triton.jit
def open_row_block(samples: int, height: int, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's first row, the one after its last, and its [1, COLUMNS] columns."""
    first = tl.program_id(1) * height
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return first, tl.minimum(first + height, samples), column


@triton.jit
def store_sums(sums: tl.tensor, column: tl.tensor, width: int, total: tl.tensor) -> None:
    """Write the column sums of `total` to this program's row of `sums` [blocks down, width]."""
    tl.store(sums + tl.program_id(1) * width + column, tl.sum(total, 0, keep_dims=True), column < width)


def by_rows(matrix: Tensor) -> Tensor:
    """The matrix with each row contiguous. Kernels take any stride between rows, so a slice is not copied."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
