"""How every kernel finds and reads table rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from ctrflow.kernels.embedding import arguments
from ctrflow.kernels.embedding.arguments import Store

LOG_DECAY = tl.constexpr(arguments.LOG_DECAY)


class TableLine(NamedTuple):
    rows: tl.tensor
    dim: tl.tensor
    first_element: tl.tensor
    first_row: tl.tensor


@triton.jit
def aligned(value: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """The same value. Knowing it to be a multiple of ALIGN lets the compiler use 16-byte accesses."""
    return value // ALIGN * ALIGN


@triton.jit
def table_line(store: Store, table: tl.tensor, ALIGN: tl.constexpr, DIM: tl.constexpr) -> TableLine:
    at = store.tables + table * 4
    rows, dim = tl.load(at).to(tl.int32), tl.load(at + 1).to(tl.int32)
    if DIM > 0:
        dim = tl.full(dim.shape, DIM, tl.int32)
    return TableLine(rows, aligned(dim, ALIGN), aligned(tl.load(at + 2), ALIGN), tl.load(at + 3))


@triton.jit
def feature_line(store: Store, place: tl.tensor) -> tuple[tl.tensor, ...]:
    """The feature, its table, its first column, and whether it pools by mean."""
    at = store.features + place * 4
    return tl.load(at).to(tl.int32), tl.load(at + 1).to(tl.int32), tl.load(at + 2), tl.load(at + 3) != 0


@triton.jit
def locate(table: TableLine, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """[n, 1] rows -> their [n, WIDTH] elements in the flat buffer, and which of those exist."""
    column = tl.arange(0, WIDTH)[None, :]
    return table.first_element + row.to(tl.int64) * table.dim + column, live & (column < table.dim)


@triton.jit
def read_rows(
    store: Store, table: TableLine, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[n, 1] rows -> their true [n, WIDTH] float32 values, and zeros where not live."""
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
