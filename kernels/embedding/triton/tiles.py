"""Tile shapes and launch sizes, tuned on an H100 and an H200. No batch size decides what is compiled."""

from math import gcd
from typing import NamedTuple

from triton import next_power_of_2

from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.launching import register_limit

PROGRAMS = 8192  # enough to fill a large GPU twice over; small batches are cut finely to come near it
ELEMENTS = 512  # row values in flight in one warp. More would take registers, and gain nothing
EDGE_ELEMENTS = 1024  # the same, for the kernels that hold little else in registers
MAX_TILE_ROWS = 32
GROUP_RATIO = 8  # a tile that is too wide costs less than a further launch and compilation, up to this
SPAN_LOOKUPS = 64  # lookups that one program pools, on average
SHORT_LOOKUPS = 16  # and the fewest, in a large batch of very short bags
LONG_BAG = 256  # ids. A longer bag may go to `long_bag_kernel`
LONG_PROGRAMS, LONG_WARPS = 264, 16
POOL_REGISTERS = 72  # for each thread. Left to itself, the compiler saves a few by loading rows in turn
MAX_CHUNK = 128  # sorted lookups that one program sums
FOLD = 32  # chunks that one program of `fold_kernel` sums
DEPTH = 2  # gradients that each lane of `sum_kernel` has in flight
SUM_REGISTERS = 64  # for each thread, so that a multiprocessor holds as many programs as it ever can
MAX_DIGIT_BITS = 11  # of an id, that one pass of the radix sort orders by
SORT_WARPS, MOVE_WARPS = 8, 4
TOTAL_TILES, TOTAL_BINS = 64, 16  # the tile of `total_kernel`


class Tile(NamedTuple):
    """The shape of the [rows, width] values that a program holds in its registers."""

    rows: int
    width: int
    align: int  # each row starts on a multiple of this many elements
    dim: int  # the dim that all tables share, which makes addresses cheaper, or 0 if dims differ
    warps: int

    def register_limit(self, registers: int) -> dict[str, int]:
        """The option that limits a thread's registers. It is left out for wide rows."""
        return register_limit(registers) if self.width <= 128 else {}

    def arguments(self) -> dict[str, int]:
        """The tile as keyword arguments of a kernel's launch."""
        return dict(zip(("ROWS", "WIDTH", "ALIGN", "DIM", "num_warps"), self, strict=True))


class FeatureGroup(NamedTuple):
    """Features of similar dim, which share a launch: `Layout.feature_order[first : first + size]`."""

    first: int
    size: int
    narrowest: int  # the least and the greatest dim
    widest: int
    align: int

    def tile(self, elements: int) -> Tile:
        """A tile of about `elements` values for these features.

        It has one warp, so that nothing waits at a barrier, unless a row is too wide for one.
        """
        width = next_power_of_2(self.widest)
        rows = min(max(elements // width, 2), MAX_TILE_ROWS)
        dim = self.widest if self.narrowest == self.widest else 0
        return Tile(rows, width, self.align, dim, max(width // 512, 1))

    def lanes(self) -> Tile:
        """A tile with just enough rows to give each thread of a warp its own columns, or with one row."""
        tile = self.tile(ELEMENTS)
        return tile._replace(rows=min(max(32 * self.align // tile.width, 1), MAX_TILE_ROWS))


def _group(layout: Layout, first: int, size: int) -> FeatureGroup:
    features = layout.feature_order[first : first + size]
    dims = [layout.tables[layout.features[feature]].dim for feature in features]
    align = gcd(
        4, layout.width, layout.item_dim, *dims, *(layout.first_column[feature] for feature in features)
    )
    return FeatureGroup(first, size, dims[-1], dims[0], align)


def all_features(layout: Layout) -> FeatureGroup:
    """One group of all features, for the kernels that are launched once whatever the dims."""
    return _group(layout, 0, len(layout.feature_order))


def unpooled_features(layout: Layout) -> FeatureGroup:
    """The smallest group that holds all unpooled features. Pooled ones may lie between them."""
    places = [place for place, feature in enumerate(layout.feature_order) if feature < layout.unpooled]
    return _group(layout, places[0], places[-1] + 1 - places[0])


def groups(layout: Layout) -> list[FeatureGroup]:
    """Split the features into groups, so that none is served by a tile GROUP_RATIO times too wide."""
    widths = [
        next_power_of_2(layout.tables[layout.features[feature]].dim) for feature in layout.feature_order
    ]
    starts = [0]
    for place, width in enumerate(widths):
        if width * GROUP_RATIO <= widths[starts[-1]]:
            starts.append(place)
    return [_group(layout, a, b - a) for a, b in zip(starts, [*starts[1:], len(widths)], strict=True)]
