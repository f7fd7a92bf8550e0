"""The inner loop of pooling float32 rows on a CPU, written directly in LLVM IR. This module is private.

Numba can neither keep a row's total in SIMD registers, nor vectorise a loop that prefetches. That matters
because a processor looks only so many instructions ahead: the fewer instructions a row takes, the more rows
can wait for memory at once.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ctrflow.pointers import emit_prefetch

AHEAD = 16  # how many rows ahead to prefetch
_WIDTHS = (128, 64, 32, 16, 8, 4, 2, 1)  # the columns of a tile. The widest fills AVX2's registers


@intrinsic
def add_rows(context: Any, addresses: Any, count: Any, dim: Any, target: Any) -> Any:
    """Adds `count` rows of `dim` float32 to the row at the address `target`.

    Only compiled code can call this.

    `addresses` points to the rows' int64 addresses. That list must go on for AHEAD more entries, which are
    prefetched. The columns are cut into tiles, and each tile's total stays in registers over all rows.
    """
    return types.void(*[types.int64] * 4), partial(_generate, adds_to_target=True)


@intrinsic
def sum_rows(context: Any, addresses: Any, count: Any, dim: Any, target: Any) -> Any:
    """As `add_rows`, but the sum replaces the row at `target`."""
    return types.void(*[types.int64] * 4), _generate


@intrinsic
def sum_weighted_rows(context: Any, addresses: Any, count: Any, dim: Any, target: Any, factors: Any) -> Any:
    """As `sum_rows`, but each row is first multiplied by its float32 at the address `factors`."""
    return types.void(*[types.int64] * 5), _generate


def _generate(
    context: Any, builder: Any, signature: Any, arguments: Any, adds_to_target: bool = False
) -> Any:
    addresses, count, dim, target, *factors = arguments
    word, left = dim.type, dim
    for width in _WIDTHS:
        done = builder.sub(dim, left)
        with cgutils.for_range(builder, builder.udiv(left, word(width))) as tiles:
            column = builder.add(done, builder.mul(tiles.index, word(width)))
            byte = builder.mul(column, word(4))
            _add_tile(builder, width, addresses, count, byte, target, adds_to_target, *factors)
        left = builder.urem(left, word(width))
    return context.get_dummy_value()


def _add_tile(
    builder: Any,
    width: int,
    addresses: Any,
    count: Any,
    byte: Any,
    target: Any,
    adds_to_target: bool,
    factors: Any = None,
) -> None:
    """Emits the loop that sums `width` columns of all rows, starting `byte` bytes into each row."""
    tile, word = ir.VectorType(ir.FloatType(), width).as_pointer(), addresses.type
    listed = builder.inttoptr(addresses, word.as_pointer())
    out = builder.inttoptr(builder.add(target, byte), tile)
    total = cgutils.alloca_once_value(
        builder, builder.load(out, align=4) if adds_to_target else tile.pointee(None)
    )
    with cgutils.for_range(builder, count) as rows:
        row, coming = (
            builder.add(builder.load(builder.gep(listed, [at])), byte)
            for at in (rows.index, builder.add(rows.index, word(AHEAD)))
        )
        for line in range(0, 4 * width, 64):
            emit_prefetch(builder, builder.add(coming, word(line)))
        values = builder.load(builder.inttoptr(row, tile), align=4)
        if factors is not None:
            factor = builder.gep(builder.inttoptr(factors, ir.FloatType().as_pointer()), [rows.index])
            first = builder.insert_element(values, builder.load(factor), ir.IntType(32)(0))
            everywhere = ir.Constant(ir.VectorType(ir.IntType(32), width), None)
            values = builder.fmul(values, builder.shuffle_vector(first, first, everywhere))
        builder.store(builder.fadd(builder.load(total), values), total)
    builder.store(builder.load(total), out, align=4)
