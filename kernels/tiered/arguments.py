"""What the tiered kernels are given. A machine without Triton can import this."""

from typing import NamedTuple

from torch import Tensor

ALIGN = 128  # elements, at which each table starts in its buffers


class Tiers(NamedTuple):
    """Flat buffers that all tables share. The first three may be pinned; the rest are on the GPU."""

    rows: Tensor  # float32, float16 or uint8
    scales: Tensor | None  # float32 pairs, for uint8
    sums: Tensor  # float32. A table's sums are numbered after its rows
    places: Tensor  # int32 for each row: its cluster's first sum * 8 + its bit, or -1
    hot: Tensor | None  # float32 copies of some rows and sums
    hot_index: Tensor | None  # int32 pairs, for each 32 of them: which are hot, and how many were before


class Line(NamedTuple):
    """One lookup: its number, its first column in the output, and where its table starts in each buffer."""

    number: int
    column: int
    is_mean: int
    rows: int
    sums: int
    first_row: int
    first_scale: int
    first_sum: int
    first_place: int
    first_hot: int
    first_index: int


class Group(NamedTuple):
    """Lookups that one launch serves."""

    lines: Tensor  # [lookups, fields of Line] int64
    dim: int
    is_bag: bool
    is_cached: bool
