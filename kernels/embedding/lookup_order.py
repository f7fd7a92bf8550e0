"""The lookup order, which forward leaves for backward: a batch's lookups, sorted by table and row."""

from typing import NamedTuple

from torch import Tensor

from ctrflow.kernels.embedding.arguments import Lookups
from ctrflow.kernels.embedding.layout import Layout

TILE = 2048  # lookups that one Triton program sorts


class LookupOrder(NamedTuple):
    """Views of one int64 buffer, whose size depends on the batch's size and not on its ids.

    A tile is TILE consecutive entries, all of one table. The Numba and PyTorch back ends use only `fault` and
    `entries`, in which they keep each lookup's row, unsorted.
    """

    fault: Tensor  # [1]: this batch's fault code
    tile_table: Tensor  # [tiles]: each tile's table, or -1 for a spare tile at the end
    spans: Tensor  # [tables, 2]: each table's first tile, and the one after its last
    entries: Tensor  # [tiles * TILE]: `id << 32 | payload`, sorted by table and id
    # A lookup's source is where its gradient starts in the output's, in units of `Layout.unit`. The payload
    # is usually the source. With weights or mean pooling the payload is the lookup's place in `indices`, and
    # `details` holds `source << 32 | factor` there. The factor is a float32: 1 / length for a mean, else 1.
    details: Tensor | None


def _sizes(layout: Layout, batch: Lookups) -> list[int]:
    """The sizes of `entries`, `details`, `spans`, `fault` and `tile_table`, in the buffer's order.

    The first three are even, so that no view's alignment depends on the batch.
    """
    count = batch.indices.shape[0]
    tiles = count // TILE + len(layout.features)
    details = count // 2 * 2 + 2 if batch.weights is not None or layout.has_mean else 0
    return [tiles * TILE, details, 2 * len(layout.tables), 1, tiles]


def order_size(layout: Layout, batch: Lookups) -> int:
    """The number of int64 values that this batch's lookup order needs."""
    return sum(_sizes(layout, batch))


def view_order(layout: Layout, batch: Lookups, buffer: Tensor) -> LookupOrder:
    """See a `buffer` of `order_size` values as the batch's `LookupOrder`. Nothing is copied."""
    sizes = _sizes(layout, batch)
    entries, details, spans, fault, tile_table = buffer.split_with_sizes(sizes)
    return LookupOrder(fault, tile_table, spans, entries, details if sizes[1] else None)
