"""Tile shapes and launch sizes, tuned on an H100. Only the tables decide what is compiled."""

from functools import cache
from math import gcd
from typing import NamedTuple

from triton import next_power_of_2

from ctrflow.kernels.layout import Layout

POOL_ELEMENTS = 512  # of table rows, in flight in one warp of the forward kernel
SUM_ELEMENTS = 512  # of gradient rows, in one warp of the backward kernel, which holds table rows as well
EDGE_ELEMENTS = 1024
MAX_TILE_ROWS = 32
SORT_WARPS = 4
MAX_DIGIT_BITS = 11
MAX_CHUNK = 128  # sorted lookups that one program sums
PROGRAMS = 8192  # enough to fill a large GPU twice over
SCAN = (64, 32, 4)
SPAN_LOOKUPS = 64
FOLD = 32
RATIO = 8
MAXNREG = SORTREG = None
MOVE_WARPS = 8
SIDE = -1


class Tile(NamedTuple):
    """[rows, width] values in a program's registers. Each row starts on a multiple of `align` elements."""

    rows: int
    width: int
    align: int
    warps: int

    def arguments(self) -> dict[str, int]:
        return {"ROWS": self.rows, "WIDTH": self.width, "ALIGN": self.align, "num_warps": self.warps}


class Group(NamedTuple):
    """Features of similar dim, which share a launch. They are `Layout.order[first : first + count]`."""

    first: int
    count: int
    narrowest: int
    widest: int
    align: int

    def tile(self, elements: int) -> Tile:
        """One warp, so that nothing waits at a barrier, unless a row is too wide for one."""
        width = next_power_of_2(self.widest)
        rows = min(max(elements // width, 2), MAX_TILE_ROWS)
        return Tile(rows, width, self.align, max(width // 512, 1))


def _group(layout: Layout, first: int, count: int) -> Group:
    features = layout.order[first : first + count]
    dims = [layout.tables[layout.features[feature]].dim for feature in features]
    align = gcd(4, layout.width, *dims, *(layout.first_column[feature] for feature in features))
    return Group(first, count, dims[-1], dims[0], align)


def whole(layout: Layout) -> Group:
    return _group(layout, 0, len(layout.order))


def groups(layout: Layout) -> list[Group]:
    """A tile twice too wide costs little, and every further group costs a launch and a compilation."""
    widths = [next_power_of_2(layout.tables[layout.features[feature]].dim) for feature in layout.order]
    starts = [0]
    for place, width in enumerate(widths):
        if width * RATIO <= widths[starts[-1]]:
            starts.append(place)
    return [_group(layout, a, b - a) for a, b in zip(starts, [*starts[1:], len(widths)], strict=True)]
