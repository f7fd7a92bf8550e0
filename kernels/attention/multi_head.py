"""Multi-head dot-product attention from one candidate over a row's items, forward and backward.

An item's key and value are the same vector: its embedding, followed by a few constant *traits*. The traits
are the sum of a row of `code_traits`, chosen by the item's code, and a row of `place_traits`, chosen by how
many items follow it. Every softmax also has a null item, of score 0 and value 0, so a row may have no item at
all.

Both kernels read each item once, and write no score or weight to memory. The heads are padded to 16, so that
all products run on the tensor cores.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.attention.rows import item_tile, product, tile_side

MAX_DIM = 256  # a tile of items and a row's sums must fit in registers
FORWARD_TILE, BACKWARD_TILE = 1024, 1024  # the values in a tile of items, for each warp


class History(NamedTuple):
    """The rows' items, and all that is constant about them."""

    items: Tensor  # [items, DIM]
    codes: Tensor  # [items] int32
    starts: Tensor  # [batch] int32
    lengths: Tensor  # [batch] int32
    code_traits: Tensor  # [codes, TRAITS] in the items' type. A code beyond its rows counts as the last one
    place_traits: Tensor  # [longest, TRAITS] in the items' type, with the newest item's first


@triton.jit
def _head_tiles(
    row: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, TRAITS: tl.constexpr, TALL: tl.constexpr,
    WIDTH: tl.constexpr, NARROW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The places and masks of a row's two parts in a [batch, HEADS, DIM + TRAITS] tensor.

    They are [TALL, WIDTH] for the embeddings' columns, and [TALL, NARROW] for the traits'.
    """
    head, column, trait = tl.arange(0, TALL)[:, None], tl.arange(0, WIDTH), tl.arange(0, NARROW)
    first = (row.to(tl.int64) * HEADS + head) * (DIM + TRAITS)
    wide, narrow = first + column[None, :], first + DIM + trait[None, :]
    return wide, (head < HEADS) & (column[None, :] < DIM), narrow, (head < HEADS) & (trait[None, :] < TRAITS)


@triton.jit
def _load_traits(
    history: History, first: tl.tensor, left: tl.tensor, codes: int, TRAITS: tl.constexpr,
    ITEMS: tl.constexpr, NARROW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The [ITEMS, NARROW] traits of the items from `first` on, of which the row has `left`."""
    nth, trait = tl.arange(0, ITEMS)[:, None], tl.arange(0, NARROW)[None, :]
    code = tl.minimum(tl.load(history.codes + first + nth, nth < left, other=0), codes - 1)
    live = (nth < left) & (trait < TRAITS)
    by_code = tl.load(history.code_traits + code * TRAITS + trait, live, other=0.0)
    return by_code + tl.load(history.place_traits + (left - 1 - nth) * TRAITS + trait, live, other=0.0)


@triton.jit(do_not_specialize=["codes"])
def attention_kernel(
    history: History, queries: tl.tensor, out: tl.tensor, log_sums: tl.tensor, codes: int,
    HEADS: tl.constexpr, DIM: tl.constexpr, TRAITS: tl.constexpr, TALL: tl.constexpr, WIDTH: tl.constexpr,
    NARROW: tl.constexpr, ITEMS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a row, and goes through its items ITEMS at a time, with a running softmax.

    `queries` and `out` are [batch, HEADS, DIM + TRAITS]. `log_sums` [batch, HEADS] gets the logarithm of each
    softmax's denominator, from which backward computes the weights again.
    """
    row, head = tl.program_id(0), tl.arange(0, TALL)
    start, length = tl.load(history.starts + row), tl.load(history.lengths + row)
    wide, is_wide, narrow, is_narrow = _head_tiles(row, HEADS, DIM, TRAITS, TALL, WIDTH, NARROW)
    query, trait_query = tl.load(queries + wide, is_wide, 0.0), tl.load(queries + narrow, is_narrow, 0.0)
    highest, total = tl.zeros([TALL], tl.float32), tl.full([TALL], 1.0, tl.float32)  # of the null item
    sums, trait_sums = tl.zeros([TALL, WIDTH], tl.float32), tl.zeros([TALL, NARROW], tl.float32)
    for done in range(0, length, ITEMS):
        places, live = item_tile(start + done, length - done, DIM, ITEMS, WIDTH)
        items = tl.load(history.items + places, live, other=0.0)
        traits = _load_traits(history, start + done, length - done, codes, TRAITS, ITEMS, NARROW)
        scores = product(query, tl.trans(items), product(trait_query, tl.trans(traits), None))
        scores = tl.where(tl.arange(0, ITEMS)[None, :] < length - done, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        highest, total = higher, total * fading + tl.sum(weights, 1)
        sums = product(weights, items, sums * fading[:, None])
        trait_sums = product(weights, traits, trait_sums * fading[:, None])
    tl.store(out + wide, sums / total[:, None], is_wide)
    tl.store(out + narrow, trait_sums / total[:, None], is_narrow)
    tl.store(log_sums + row * HEADS + head, highest + tl.log(total), head < HEADS)


@triton.jit(do_not_specialize=["codes"])
def attention_grad_kernel(
    history: History, queries: tl.tensor, out: tl.tensor, log_sums: tl.tensor, out_grad: tl.tensor,
    query_grad: tl.tensor, item_grad: tl.tensor, codes: int,
    HEADS: tl.constexpr, DIM: tl.constexpr, TRAITS: tl.constexpr, TALL: tl.constexpr, WIDTH: tl.constexpr,
    NARROW: tl.constexpr, ITEMS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a row. It writes the gradients of that row's queries, and of each of its items."""
    row, head = tl.program_id(0), tl.arange(0, TALL)
    start, length = tl.load(history.starts + row), tl.load(history.lengths + row)
    wide, is_wide, narrow, is_narrow = _head_tiles(row, HEADS, DIM, TRAITS, TALL, WIDTH, NARROW)
    query, trait_query = tl.load(queries + wide, is_wide, 0.0), tl.load(queries + narrow, is_narrow, 0.0)
    error, trait_error = tl.load(out_grad + wide, is_wide, 0.0), tl.load(out_grad + narrow, is_narrow, 0.0)
    # The weighted mean of the weights' gradients, which a softmax's backward subtracts from each.
    mean = tl.sum(error.to(tl.float32) * tl.load(out + wide, is_wide, 0.0), 1)
    mean += tl.sum(trait_error.to(tl.float32) * tl.load(out + narrow, is_narrow, 0.0), 1)
    log_sum = tl.load(log_sums + row * HEADS + head, head < HEADS, other=0.0)
    sums, trait_sums = tl.zeros([TALL, WIDTH], tl.float32), tl.zeros([TALL, NARROW], tl.float32)
    for done in range(0, length, ITEMS):
        places, live = item_tile(start + done, length - done, DIM, ITEMS, WIDTH)
        items = tl.load(history.items + places, live, other=0.0)
        traits = _load_traits(history, start + done, length - done, codes, TRAITS, ITEMS, NARROW)
        scores = product(query, tl.trans(items), product(trait_query, tl.trans(traits), None))
        weights = tl.exp(scores - log_sum[:, None])  # a masked item is zeros, so its weight adds nothing
        weight_grads = product(error, tl.trans(items), product(trait_error, tl.trans(traits), None))
        score_grads = weights * (weight_grads - mean[:, None])
        sums, trait_sums = product(score_grads, items, sums), product(score_grads, traits, trait_sums)
        passed = product(tl.trans(score_grads), query, product(tl.trans(weights), error, None))
        tl.store(item_grad + places, passed, live)
    tl.store(query_grad + wide, sums, is_wide)
    tl.store(query_grad + narrow, trait_sums, is_narrow)


def _shape(history: History, heads: int, tile: int) -> dict[str, int]:
    """The kernels' keyword arguments, for a tile of about `tile` values in each warp."""
    dim, (codes, traits) = history.items.shape[1], history.code_traits.shape
    width = tile_side(dim)
    warps = max(width // 64, 1) * history.items.element_size() // 2
    sizes = {"HEADS": heads, "DIM": dim, "TRAITS": traits, "ITEMS": tile_side(tile * warps // width)}
    tiles = {"TALL": tile_side(heads), "WIDTH": width, "NARROW": tile_side(traits)}
    return {"codes": codes, **sizes, **tiles, "num_warps": warps, "num_stages": 1}


class MultiHeadAttention(torch.autograd.Function):
    """The attention as an autograd function, with gradients for the queries and the items."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, items: Tensor, *constants: Tensor) -> Tensor:
        """`queries` [batch, heads, dim + traits] gives each head's weighted sum, in the same shape and type.

        `items` and `constants` are the fields of `History`.
        """
        history = History(*(tensor.contiguous() for tensor in (items, *constants)))
        queries = queries.contiguous()
        out, log_sums = torch.empty_like(queries), queries.new_empty(queries.shape[:2], dtype=torch.float32)
        shape = _shape(history, queries.shape[1], FORWARD_TILE)
        attention_kernel[(len(queries),)](history, queries, out, log_sums, **shape)
        ctx.save_for_backward(queries, out, log_sums, *history)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the queries and the items. An item that no row has gets zeros."""
        queries, out, log_sums, *fields = ctx.saved_tensors
        history = History(*fields)
        grads = torch.empty_like(queries), torch.zeros_like(history.items)
        shape = _shape(history, queries.shape[1], BACKWARD_TILE)
        attention_grad_kernel[(len(queries),)](
            history, queries, out, log_sums, grad.contiguous(), *grads, **shape
        )
        return *grads, *[None] * (len(history) - 1)
