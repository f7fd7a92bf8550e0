"""Stepping rows in Triton: loading a row and its state, applying the optimiser's rule, and storing both.

The rules themselves are in kernels/optim/. `rule_arguments` explains RULE and ROWWISE.
"""

import math
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding import arguments
from ctrflow.kernels.embedding.arguments import Store, SummedGradients
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.pytorch import rounding
from ctrflow.kernels.embedding.triton import tiles
from ctrflow.kernels.embedding.triton.rows import (
    LOG_DECAY,
    TableInfo,
    aligned,
    load_table_info,
    locate,
    read_rows,
)
from ctrflow.kernels.launching import BoundKernel
from ctrflow.kernels.optim.base import Rule, StepSettings

LR, EPS, STEPS = tl.constexpr(arguments.LR), tl.constexpr(arguments.EPS), tl.constexpr(arguments.STEPS)
BETA1, BETA2 = tl.constexpr(arguments.BETA1), tl.constexpr(arguments.BETA2)
WEIGHT_DECAY = tl.constexpr(arguments.WEIGHT_DECAY)
MIN_DECAY_FACTOR = tl.constexpr(arguments.MIN_DECAY_FACTOR)
MIX1, MIX2 = tl.constexpr(rounding.MIX1), tl.constexpr(rounding.MIX2)


@triton.jit
def read_settings(store: Store) -> StepSettings:
    """Load the optimiser's settings. The compiler removes those that the rule does not use."""
    at = store.settings
    beta1, beta2, steps = tl.load(at + BETA1), tl.load(at + BETA2), tl.maximum(tl.load(at + STEPS), 1)
    return StepSettings(
        tl.load(at + LR).to(tl.float32),
        tl.load(at + EPS).to(tl.float32),
        beta1.to(tl.float32),
        beta2.to(tl.float32),
        (1 - beta1).to(tl.float32),
        (1 - beta2).to(tl.float32),
        (1 / (1 - tl.exp(steps * tl.log(beta1)))).to(tl.float32),
        (1 / (1 - tl.exp(steps * tl.log(beta2)))).to(tl.float32),
        tl.load(at + LOG_DECAY).to(tl.float32),
    )


@triton.jit
def is_frozen(store: Store) -> tl.tensor:
    """The Triton version of `arguments.is_frozen`, which explains it."""
    return tl.load(store.settings + LR) == 0


@triton.jit
def load_for_update(
    store: Store, table: TableInfo, row: tl.tensor, live: tl.tensor,
    ROWWISE: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Load the values, moments and squares of [n, 1] rows, for `update`. State that is not kept is 0.

    This is apart from `update` so that a kernel can overlap these loads with those of the gradients.
    """
    element, mask = locate(table, row, live, WIDTH)
    moments, squares = 0.0, 0.0
    if ROWWISE:
        squares = tl.load(store.squares + table.first_row + row, live, other=0.0)
    elif store.squares is not None:
        squares = tl.load(store.squares + element, mask, other=0.0)
    if store.moments is not None:
        moments = tl.load(store.moments + element, mask, other=0.0)
    return read_rows(store, table, row, live, WIDTH), moments, squares


@triton.jit
def _sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def update(
    store: Store, settings: StepSettings, table: TableInfo, row: tl.tensor, live: tl.tensor,
    loaded: "tuple[tl.tensor, ...]", grad: tl.tensor, RULE: tl.constexpr, ROWWISE: tl.constexpr,
) -> None:  # fmt: skip
    """Step [n, 1] distinct rows by their [n, width] gradients, and store them with their state."""
    values, moments, squares = loaded
    element, mask = locate(table, row, live, grad.shape[1])
    squared = grad * grad
    if ROWWISE:
        squared = tl.sum(squared, 1, keep_dims=True) * (1.0 / table.dim)
    step, moments, squares = RULE(settings, grad, squared, moments, squares)
    values -= step
    targets = store.weight + element
    if targets.dtype.element_ty != tl.float32:
        steps = tl.load(store.settings + STEPS).to(tl.int64).to(tl.int32)
        values = _round_stochastically(values, table.first_row + row, steps, targets.dtype.element_ty)

    if grad.shape[1] > 512:
        tl.debug_barrier()  # several warps share the row, and each has read its state before one writes it
    tl.store(targets, values, mask)
    if ROWWISE:
        tl.store(store.squares + table.first_row + row, squares, live)
    elif store.squares is not None:
        tl.store(store.squares + element, squares, mask)
    if store.moments is not None:
        tl.store(store.moments + element, moments, mask)
    if store.stamps is not None:
        tl.store(store.stamps + table.first_row + row, settings.log_decay, live)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX1
    return (x ^ (x >> 15)) * MIX2


@triton.jit
def _round_stochastically(
    values: tl.tensor, row: tl.tensor, steps: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """The Triton version of `rounding.round_stochastically`, which explains it."""
    DROPPED: tl.constexpr = 13 if DTYPE.is_fp16() else 16
    seed = _mix(_mix(steps) + row.to(tl.int32))
    noise = (_mix(seed + tl.arange(0, values.shape[1])[None, :]) >> 16) & ((1 << DROPPED) - 1)
    lift = 0.0
    if DTYPE.is_fp16():
        lift = tl.where(tl.abs(values) < 2.0**-14, tl.where(values < 0, -(2.0**-14), 2.0**-14), 0.0)
    bits = ((values + lift).to(tl.int32, bitcast=True) + noise) >> DROPPED << DROPPED
    return tl.where(values == values, bits.to(tl.float32, bitcast=True) - lift, values)


@triton.jit
def count_step_kernel(store: Store, skip: tl.tensor) -> None:
    """A single program advances STEPS and LOG_DECAY in `store.settings`, unless `skip` is set or lr is 0."""
    at = store.settings
    if (tl.load(skip) == 0) & ~is_frozen(store):
        steps, left = tl.load(at + STEPS) + 1, 1 - tl.load(at + LR) * tl.load(at + WEIGHT_DECAY)
        log_decay = tl.load(at + LOG_DECAY) + tl.log(tl.maximum(left, MIN_DECAY_FACTOR))
        tl.store(at + STEPS, steps)
        tl.store(at + LOG_DECAY, log_decay)


@triton.jit(do_not_specialize=["slots"])
def apply_kernel(
    store: Store, summed: SummedGradients, scale: tl.tensor, skip: tl.tensor, slots: tl.int64, width: int,
    RULE: tl.constexpr, ROWWISE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns ROWS slots of `summed`, and steps their table rows by the sums times `scale`.

    `summed.sums` is [slots, width]. No two slots have the same row, so no atomics are needed. A program whose
    slots are all unused reads only their keys.
    """
    slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    key = tl.load(summed.keys + slot, slot < slots, other=-1)
    if (tl.max(key) >= 0) & (tl.load(skip) == 0):
        table = load_table_info(store, tl.maximum(key >> 32, 0), ALIGN, DIM)
        row, live = key.to(tl.int32), key >= 0
        column = tl.arange(0, WIDTH)[None, :]
        grad = tl.load(
            summed.sums + slot * aligned(width, ALIGN) + column, live & (column < table.dim), other=0.0
        )
        loaded = load_for_update(store, table, row, live, ROWWISE, WIDTH)
        update(store, read_settings(store), table, row, live, loaded, grad * tl.load(scale), RULE, ROWWISE)


@cache
def rule_arguments(rule: Rule | None) -> dict[str, Any]:
    """The compile-time arguments that stand for an optimiser in a kernel. None is for a deferred backward.

    RULE is its `update`, which Triton inlines, and ROWWISE says whether it keeps one square for each row.
    """
    if rule is None:
        return {"RULE": None, "ROWWISE": False}
    update = rule.update_with(sqrt=_sqrt, tl=tl)  # Triton's interpreter looks for `tl` in every function
    return {"RULE": triton.jit(update), "ROWWISE": rule.squares == "row"}


class StepCounter:
    """Advances the step count and the total decay, if anything needs them."""

    def __init__(self, rule: Rule | None) -> None:
        self._rule, self._count = rule, BoundKernel(count_step_kernel, num_warps=1)

    def __call__(self, store: Store, skip: Tensor) -> None:
        """Count one step, unless the scalar `skip` is set."""
        if self._rule and arguments.counts_steps(store, self._rule):
            self._count((1, 1), store, skip)


class Apply:
    """The kernels of a deferred step, for one layout and for tensors of one signature."""

    def __init__(self, layout: Layout, rule: Rule) -> None:
        tile = tiles.all_features(layout).tile(tiles.EDGE_ELEMENTS)
        self._rows, self._width, self._count_step = tile.rows, layout.max_dim, StepCounter(rule)
        self._apply = BoundKernel(apply_kernel, **rule_arguments(rule), **tile.arguments())

    def __call__(self, store: Store, summed: SummedGradients, scale: Tensor, skip: Tensor) -> None:
        """Step the rows by their `summed` gradients times `scale`, unless `skip`. Both are scalars."""
        slots = summed.keys.shape[0]
        self._count_step(store, skip)
        self._apply((math.ceil(slots / self._rows), 1), store, summed, scale, skip, slots, self._width)
