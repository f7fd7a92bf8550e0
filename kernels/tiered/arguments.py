"""What the kernels in `pooling` are given. A machine without Triton can import this module."""

from typing import NamedTuple

from torch import Tensor

ALIGN = 128  # elements, at which each table starts in its buffers


class Tiers(NamedTuple):
    """Flat buffers that all tables share.

    `rows`, `scales` and `sums` may be in pinned host memory, and the rest are on the GPU. `hot` is a cache
    there of the most read rows and sums.

    A rank index describes a subset of a table's ids in a quarter of a byte for each id. For each 32 ids it
    has two int32: the bit mask of those in the subset, and how many of the subset come before them.
    """

    rows: Tensor  # float32, float16 or uint8
    scales: Tensor | None  # float32 pairs, for uint8
    sums: Tensor  # float32. A table's sums are numbered after its rows
    # The rank index of a table's clustered rows, and then an int32 for each of them: its cluster's first
    # sum * 8 + its number in the cluster.
    places: Tensor
    hot: Tensor | None  # float32 copies of some rows and sums
    hot_index: Tensor | None  # the rank index of those rows and sums


class LookupInfo(NamedTuple):
    """One lookup, which is one feature's read of one table: its output columns and its table's places."""

    number: int  # its place among the batch's features
    column: int  # its first in the output
    is_mean: int
    rows: int  # how many rows its table has
    sums: int  # and how many partial sums
    # The element at which its table starts in each buffer of `Tiers`, in their order:
    first_row: int
    first_scale: int
    first_sum: int
    first_place: int
    first_hot: int
    first_index: int


class LookupGroup(NamedTuple):
    """Lookups of one kind and dim, which one launch serves."""

    lookups: Tensor  # [lookups, fields of LookupInfo] int64
    dim: int
    is_bag: bool  # False if each sample has exactly one id
    is_cached: bool  # whether bags are rewritten to read partial sums
