"""What the attention kernels share: how they find a row's items, and how they multiply tiles.

Row n has the `lengths[n]` items from `starts[n]` on. Rows may share items in a forward pass, as the
candidates of a ranking share a history. Backward writes each item's gradient without atomics, so there they
must not.
"""

import triton
import triton.language as tl

MIN_TILE = 16  # the least side of a tile that `tl.dot` takes


def tile_side(size: int) -> int:
    """The side of a tile that holds `size` values."""
    return max(triton.next_power_of_2(size), MIN_TILE)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b` in float32, with `a` rounded to the type of `b`. Float32 inputs keep all their bits."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def item_tile(
    first: tl.tensor, left: tl.tensor, DIM: tl.constexpr, ITEMS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The [ITEMS, WIDTH] places of the items from `first` on in an [items, DIM] matrix, and their mask.

    `left` is how many items the row still has.
    """
    nth, column = tl.arange(0, ITEMS)[:, None], tl.arange(0, WIDTH)[None, :]
    return first.to(tl.int64) * DIM + (nth * DIM + column), (nth < left) & (column < DIM)
