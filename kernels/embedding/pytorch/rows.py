"""Reading and stepping table rows in PyTorch. Rows are numbered across tables."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import (
    LOG_DECAY,
    MIN_DECAY_FACTOR,
    STEPS,
    Store,
    SummedGradients,
    counts_steps,
)
from ctrflow.kernels.embedding.layout import Block, Layout
from ctrflow.kernels.embedding.pytorch.rounding import round_stochastically
from ctrflow.kernels.optim.base import Hyperparameters, Rule, StepSettings

PIECE = 2**20  # elements that are worked on at once, so that temporaries stay in the processor's cache


def pieces(rows: int, dim: int, elements: int = PIECE) -> Iterator[slice]:
    """Cut `rows` rows of `dim` values into slices of at most `elements` values, or of one row."""
    size = max(elements // dim, 1)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def is_plain(store: Store) -> bool:
    """Whether the stored rows can be used as they are: they are float32, and have no lazy decay."""
    return store.weight.dtype == torch.float32 and store.stamps is None


def read_rows(store: Store, block: Block, rows: Tensor) -> Tensor:
    """The [n, dim] float32 values of [n] rows, dequantised and with any pending decay applied."""
    values = block.matrix(store.weight).index_select(0, rows - block.first_row).float()
    if store.scales is not None:
        scale, lowest = store.scales[rows].split(1, dim=1)
        values.mul_(scale).add_(lowest)
    if store.stamps is not None:
        values *= (store.settings[LOG_DECAY].float() - store.stamps[rows]).exp()[:, None]
    return values


def every_row(layout: Layout, store: Store) -> Iterator[tuple[Block, slice, Tensor, Tensor]]:
    """Yield all rows in pieces: the block, the piece's slice of it, its row numbers and their values."""
    for block in layout.blocks:
        for piece in pieces(block.rows, block.dim, 2**24):
            rows = block.first_row + torch.arange(piece.start, piece.stop, device=store.weight.device)
            yield block, piece, rows, read_rows(store, block, rows)


def flush_decay(layout: Layout, store: Store) -> None:
    """Apply the pending weight decay to every row, so that the stored values are the true ones."""
    if store.stamps is None or store.settings[LOG_DECAY] == 0:
        return
    for block, piece, rows, values in every_row(layout, store):
        # The last step rounded with the noise of STEPS, so a negative count gives independent noise.
        block.matrix(store.weight)[piece] = _stored(store, values, rows, -store.settings[STEPS])
    store.stamps.zero_()
    store.settings[LOG_DECAY] = 0


def _stored(store: Store, values: Tensor, rows: Tensor, steps: Tensor) -> Tensor:
    dtype = store.weight.dtype
    return values if dtype == torch.float32 else round_stochastically(values, rows, steps, dtype)


def count_step(store: Store, rule: Rule) -> StepSettings:
    """Advance the step count and the total decay, if anything needs them. Returns the new settings."""
    if counts_steps(store, rule):
        before = Hyperparameters(*store.settings.tolist())
        store.settings[STEPS] += 1
        store.settings[LOG_DECAY] += math.log(max(1 - before.lr * before.weight_decay, MIN_DECAY_FACTOR))
    return Hyperparameters(*store.settings.tolist()).for_step()


def update(
    store: Store, settings: StepSettings, rule: Rule, block: Block, rows: Tensor, grad: Tensor
) -> None:
    """Step [n] distinct rows of a block by their [n, dim] gradients."""
    local, matrix, by_row = rows - block.first_row, block.matrix(store.weight), rule.squares == "row"
    moments = None if store.moments is None else block.matrix(store.moments)
    squares: Tensor | None = None
    squared: Tensor | float = 0.0
    if store.squares is not None:
        squares = store.squares[block.first_row :, None] if by_row else block.matrix(store.squares)
        squared = grad.square().mean(1, keepdim=True) if by_row else grad.square()
    state = [0.0 if buffer is None else buffer.index_select(0, local) for buffer in (moments, squares)]
    step, *stepped = rule.update_with(sqrt=torch.sqrt)(settings, grad, squared, *state)
    values = read_rows(store, block, rows).sub_(step)
    matrix.index_copy_(0, local, _stored(store, values, rows, store.settings[STEPS]))
    for buffer, new in zip((moments, squares), stepped, strict=True):
        if buffer is not None:
            buffer.index_copy_(0, local, new)
    if store.stamps is not None:
        store.stamps[rows] = settings.log_decay


def apply_gradients(
    layout: Layout, store: Store, rule: Rule, summed: SummedGradients, scale: Tensor, skip: Tensor
) -> None:
    """Step the rows by their `summed` gradients times `scale`, unless `skip` is true. Both are scalars."""
    if skip:
        return
    settings = count_step(store, rule)
    slots = (summed.keys >= 0).nonzero()[:, 0]
    rows = store.tables[summed.keys[slots] >> 32, 3] + (summed.keys[slots] & 0xFFFFFFFF)
    for block in layout.blocks:
        inside = ((rows >= block.first_row) & (rows < block.first_row + block.rows)).nonzero()[:, 0]
        for piece in pieces(len(inside), block.dim):
            grad = summed.sums[slots[inside[piece]], : block.dim].mul_(scale)
            update(store, settings, rule, block, rows[inside[piece]], grad)
