"""The tuples of tensors that the embedding modules hand to a back end.

Triton kernels take these tuples whole, and the compiler removes the code for any field that is None.
"""

from typing import NamedTuple

from torch import Tensor

from ctrflow.kernels.optim.base import Rule

# Indices into `Store.settings`, which lives on the device so that a captured CUDA graph sees it change.
LR, EPS, BETA1, BETA2, WEIGHT_DECAY, STEPS, LOG_DECAY = range(7)
MIN_DECAY_FACTOR = 1e-12  # for one step, in case lr is raised past 1 / weight_decay


class Store(NamedTuple):
    """All of one module's tensors: the tables, their layout, and the optimiser's settings and state."""

    tables: Tensor  # [tables, 4] int64, from `Layout.table_info`
    features: Tensor  # [features, 4] int64, from `Layout.feature_info`
    fault: Tensor  # [1] int64: the highest code of a bad id or offset since the last check (see id_errors)
    weight: Tensor  # [elements]: all tables in one flat buffer
    settings: Tensor  # [7] float64; int8 tables have None, and never read it
    scales: Tensor | None = None  # [rows, 2] float32, for int8 rows: a value is `code * scale + lowest`
    # [rows] float32, for lazy weight decay. LOG_DECAY is the log of all decay so far, and a row's stamp is
    # its value when the row was last written. The true row is `weight * exp(LOG_DECAY - stamp)`.
    stamps: Tensor | None = None
    moments: Tensor | None = None  # [elements] float32: the running mean of gradients
    squares: Tensor | None = None  # [elements] or [rows] float32: the sum or running mean of their squares


class Lookups(NamedTuple):
    """A batch of bags, ordered by feature and then by sample."""

    indices: Tensor  # [ids] int32 or int64
    offsets: Tensor  # [features * samples + 1]: where each bag starts in `indices`
    weights: Tensor | None  # [ids] float32: the per-sample weights

    def contiguous(self) -> "Lookups":
        """The same batch without strides, as the kernels need it."""
        weights = None if self.weights is None else self.weights.contiguous()
        return Lookups(self.indices.contiguous(), self.offsets.contiguous(), weights)


class RowGradients(NamedTuple):
    """Gradients summed by table row. The number of slots depends on the batch's size, not on its ids."""

    keys: Tensor  # [slots] int64: table * 2**32 + row, or -1 for a slot that is not used
    values: Tensor  # [slots, widest dim] float32


class SummedGradients(NamedTuple):
    """What a deferred backward leaves for `step()`: one slot for each row that has a gradient.

    `sums` is uninitialised in unused slots, and may be so past a row's dim.
    """

    keys: Tensor  # [slots] int64, as in `RowGradients`
    sums: Tensor  # [slots, widest dim] float32
    squares: Tensor  # [slots] float32: each row's squared norm, and 0 in unused slots


def is_frozen(store: Store) -> Tensor:
    """Whether the learning rate is 0, as a scalar on the device.

    A step is then left out, since 0 times a gradient that is not finite would still spoil a row.
    """
    return store.settings[LR] == 0


def counts_steps(store: Store, rule: Rule) -> bool:
    """Whether a step must advance STEPS and LOG_DECAY, which costs a launch.

    Weight decay, stochastic rounding and some rules read them, and a state with moments records the count.
    """
    return (
        "steps" in rule.reads or rule.moments or store.stamps is not None or store.weight.element_size() == 2
    )
