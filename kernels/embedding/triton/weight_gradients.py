"""The gradients of per-sample weights in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels import streams
from ctrflow.kernels.embedding import lookup_order
from ctrflow.kernels.embedding.arguments import Lookups, Store
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.triton import tiles
from ctrflow.kernels.embedding.triton.entries import NO_ROW, open_chunk, payload_at, read_gradients, row_at
from ctrflow.kernels.embedding.triton.rows import load_table_info, read_rows


@triton.jit
def weight_kernel(
    store: Store, order: LookupOrder, grad: tl.tensor, out: tl.tensor, UNIT: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns ROWS sorted lookups, and takes the dot product of each one's row and gradient.

    Each result goes to the lookup's original place in `out` [ids]. Sorted lookups of one row are neighbours,
    so the row is read from the cache.
    """
    start = tl.program_id(0).to(tl.int64) * ROWS
    number, _, _ = open_chunk(order, start, TILE)
    if number >= 0:
        table = load_table_info(store, number, ALIGN, DIM)
        at = start + tl.arange(0, ROWS)[:, None]
        row, place = row_at(order, at, True), payload_at(order, at)
        products = read_gradients(order, grad, None, place, row != NO_ROW, table.dim, UNIT, WIDTH, ALIGN)
        products *= read_rows(store, table, row, row != NO_ROW, WIDTH)
        tl.store(out + place.to(tl.int64), tl.sum(products, 1, keep_dims=True), row != NO_ROW)


def weight_gradients(
    layout: Layout, store: Store, batch: Lookups, order: LookupOrder, grad: Tensor, out: Tensor
) -> None:
    """Write each per-sample weight's gradient to `out` [ids]. Call this before the rows are stepped."""
    streams.join("tables", grad.device)
    tile = tiles.all_features(layout).tile(tiles.EDGE_ELEMENTS)
    grid = (len(order.entries) // tile.rows,)
    weight_kernel[grid](store, order, grad, out, layout.unit, lookup_order.TILE, **tile.arguments())
