"""The inner loop of pooling float32 rows on a CPU, written in LLVM's own terms.

Numba cannot keep a row's total in vector registers, nor vectorise a loop that prefetches. It matters since a
processor looks only so many instructions ahead: the fewer a row takes, the more rows it waits for at once.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ctrflow.pointers import emit_prefetch

AHEAD = 16  # rows
_WIDTHS = (128, 64, 32, 16, 8, 4, 2, 1)  # columns of a strip. The widest fills AVX2's registers


@intrinsic
def add_rows(context: Any, places: Any, count: Any, dim: Any, target: Any) -> Any:
    """In compiled code, adds `count` rows to the one at the address `target`, a strip of columns at a time.

    `places` is the address of a list of their addresses, which goes on with the AHEAD that are wanted next.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        places, count, dim, target = arguments
        word, left = dim.type, dim
        for width in _WIDTHS:
            done = builder.sub(dim, left)
            with cgutils.for_range(builder, builder.udiv(left, word(width))) as strips:
                column = builder.add(done, builder.mul(strips.index, word(width)))
                _add_strip(builder, width, places, count, builder.mul(column, word(4)), target)
            left = builder.urem(left, word(width))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), generate


def _add_strip(builder: Any, width: int, places: Any, count: Any, byte: Any, target: Any) -> None:
    strip, word = ir.VectorType(ir.FloatType(), width).as_pointer(), places.type
    listed, out = (
        builder.inttoptr(places, word.as_pointer()),
        builder.inttoptr(builder.add(target, byte), strip),
    )
    total = cgutils.alloca_once_value(builder, builder.load(out, align=4))
    with cgutils.for_range(builder, count) as rows:
        row, coming = (
            builder.add(builder.load(builder.gep(listed, [at])), byte)
            for at in (rows.index, builder.add(rows.index, word(AHEAD)))
        )
        for line in range(0, 4 * width, 64):
            emit_prefetch(builder, builder.add(coming, word(line)))
        values = builder.load(builder.inttoptr(row, strip), align=4)
        builder.store(builder.fadd(builder.load(total), values), total)
    builder.store(builder.load(total), out, align=4)
