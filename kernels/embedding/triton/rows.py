"""How every kernel finds and reads table rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from ctrflow.kernels.embedding import arguments
from ctrflow.kernels.embedding.arguments import Store

LOG_DECAY = tl.constexpr(arguments.LOG_DECAY)


class TableInfo(NamedTuple):
    """One table's row of `Layout.table_info`, as scalars in a kernel."""

    rows: tl.tensor
    dim: tl.tensor
    first_element: tl.tensor
    first_row: tl.tensor


@triton.jit
def aligned(value: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Return `value`, a multiple of ALIGN, in a form that tells the compiler so. That allows wide loads."""
    return value // ALIGN * ALIGN


@triton.jit
def load_table_info(store: Store, table: tl.tensor, ALIGN: tl.constexpr, DIM: tl.constexpr) -> TableInfo:
    """Read a table's shape and place. A DIM above 0 is its dim, which is then known at compile time."""
    at = store.tables + table * 4
    rows, dim = tl.load(at).to(tl.int32), tl.load(at + 1).to(tl.int32)
    if DIM > 0:
        dim = tl.full(dim.shape, DIM, tl.int32)
    return TableInfo(rows, aligned(dim, ALIGN), aligned(tl.load(at + 2), ALIGN), tl.load(at + 3))


@triton.jit
def load_feature_info(store: Store, place: tl.tensor) -> tuple[tl.tensor, ...]:
    """The feature at `place` in `Layout.feature_order`, its table, its first column, and is mean."""
    at = store.features + place * 4
    return tl.load(at).to(tl.int32), tl.load(at + 1).to(tl.int32), tl.load(at + 2), tl.load(at + 3) != 0


@triton.jit
def locate(table: TableInfo, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The [n, WIDTH] places of [n, 1] rows in the flat buffer, and the mask of those that exist."""
    column = tl.arange(0, WIDTH)[None, :]
    return table.first_element + row.to(tl.int64) * table.dim + column, live & (column < table.dim)


@triton.jit
def read_rows(
    store: Store, table: TableInfo, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The [n, WIDTH] float32 values of [n, 1] rows, dequantised and decayed. Masked values are 0."""
    element, mask = locate(table, row, live, WIDTH)
    values = tl.load(store.weight + element, mask, other=0).to(tl.float32)
    if store.scales is not None:
        pair = store.scales + (table.first_row + row) * 2
        values = values * tl.load(pair, live, other=0.0) + tl.load(pair + 1, live, other=0.0)
        values = tl.where(mask, values, 0.0)
    if store.stamps is not None:
        now = tl.load(store.settings + LOG_DECAY).to(tl.float32)
        values *= tl.exp(now - tl.load(store.stamps + table.first_row + row, live, other=0.0))
    return values
