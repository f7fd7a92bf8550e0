"""Tile shapes and launch sizes, tuned on an H100. No batch size decides what is compiled."""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from triton import next_power_of_2

from ctrflow.kernels.embedding.layout import Layout

PROGRAMS = 8192  # enough to fill a large GPU twice over; small batches are cut finely to come near it
ELEMENTS = 512  # of rows, in flight in one warp. More take registers, and so warps, and gain nothing
EDGE_ELEMENTS = 1024  # for the kernels that hold little else
MAX_TILE_ROWS = 32
GROUP_RATIO = 8  # a tile that is too wide costs less than a further launch and compilation, up to this
SPAN_LOOKUPS = 64  # that one program pools, on average
MAX_CHUNK = 128  # sorted lookups that one program sums
FOLD = 32  # chunks
SUM_REGISTERS = 96  # for each thread; a few more would cost a fifth of the warps
MAX_DIGIT_BITS = 11
SORT_WARPS = 8
TOTAL_TILES, TOTAL_BINS = 64, 16


class Tile(NamedTuple):
    """[rows, width] values in a program's registers."""

    rows: int
    width: int
    align: int  # each row starts on a multiple of this many elements
    dim: int  # of every table, which makes addresses cheaper, or 0 if they differ
    warps: int

    def arguments(self) -> dict[str, int]:
        return dict(zip(("ROWS", "WIDTH", "ALIGN", "DIM", "num_warps"), self, strict=True))


class Group(NamedTuple):
    """Features of similar dim, which share a launch. They are `Layout.order[first : first + size]`."""

    first: int
    size: int
    narrowest: int
    widest: int
    align: int

    def tile(self, elements: int) -> Tile:
        """One warp, so that nothing waits at a barrier, unless a row is too wide for one."""
        width = next_power_of_2(self.widest)
        rows = min(max(elements // width, 2), MAX_TILE_ROWS)
        dim = self.widest if self.narrowest == self.widest else 0
        return Tile(rows, width, self.align, dim, max(width // 512, 1))


def _group(layout: Layout, first: int, size: int) -> Group:
    features = layout.order[first : first + size]
    dims = [layout.tables[layout.features[feature]].dim for feature in features]
    align = gcd(4, layout.width, *dims, *(layout.first_column[feature] for feature in features))
    return Group(first, size, dims[-1], dims[0], align)


@lru_cache
def whole(layout: Layout) -> Group:
    return _group(layout, 0, len(layout.order))


@lru_cache
def groups(layout: Layout) -> list[Group]:
    widths = [next_power_of_2(layout.tables[layout.features[feature]].dim) for feature in layout.order]
    starts = [0]
    for place, width in enumerate(widths):
        if width * GROUP_RATIO <= widths[starts[-1]]:
            starts.append(place)
    return [_group(layout, a, b - a) for a, b in zip(starts, [*starts[1:], len(widths)], strict=True)]
