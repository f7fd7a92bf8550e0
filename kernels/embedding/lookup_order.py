"""What forward leaves for backward: a batch's lookups, in the order in which a back end wants them."""

from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from ctrflow.kernels.embedding.arguments import Lookups
from ctrflow.kernels.embedding.layout import Layout

TILE = 2048  # lookups that one Triton program sorts


class LookupOrder(NamedTuple):
    """All of it is int64 and lies in one buffer, whose size does not depend on the ids' values.

    The PyTorch back end uses only `fault` and `entries`, in which it keeps each lookup's row.
    """

    fault: Tensor  # [1]: this batch's fault code
    tile_table: Tensor  # [tiles]: each tile's table, or -1 for a spare tile at the end
    spans: Tensor  # [tables, 2]: each table's first tile, and the one after its last
    entries: Tensor  # [tiles * TILE]: `id << 32 | payload`, sorted by table and id
    # The payload is the lookup's source: where its gradient starts, in units of Layout.unit. With weights
    # or mean pooling it is the lookup's place in `indices`, and this holds `source << 32 | 1 / length`.
    details: Tensor | None


def _sizes(layout: Layout, batch: Lookups) -> list[int]:
    count = batch.indices.shape[0]
    tiles = count // TILE + len(layout.features)
    details = count + 1 if batch.weights is not None or layout.has_mean else 0
    return [1, tiles, 2 * len(layout.tables), tiles * TILE, details]


def _padded(size: int) -> int:
    return (size + 15) // 16 * 16


def tile_size(plan: LookupOrder) -> int:
    return len(plan.entries) // len(plan.tile_table)


def order_size(layout: Layout, batch: Lookups) -> int:
    return sum([_padded(size) for size in _sizes(layout, batch)])


def open_order(layout: Layout, batch: Lookups, buffer: Tensor) -> LookupOrder:
    sizes = _sizes(layout, batch)
    starts = accumulate(map(_padded, sizes), initial=0)
    fault, tables, spans, entries, details = (buffer[a : a + n] for a, n in zip(starts, sizes, strict=False))
    return LookupOrder(fault, tables, spans, entries, details if len(details) else None)
