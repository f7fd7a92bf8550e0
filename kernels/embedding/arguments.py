"""What the modules hand to a back end. Kernels take these tuples whole, and compile out what is None."""

from typing import NamedTuple

from torch import Tensor

from ctrflow.kernels.optim.base import Rule

# The places in `Store.settings`. They live on the device so that a captured graph sees them change.
LR, EPS, BETA1, BETA2, WEIGHT_DECAY, STEPS, LOG_DECAY = range(7)
LEAST_LEFT = 1e-12  # of a row after one step's decay, should lr be raised past 1 / weight_decay


class Store(NamedTuple):
    """A module's tensors."""

    tables: Tensor  # Layout.table_lines()
    features: Tensor  # Layout.feature_lines()
    fault: Tensor  # [1] int64: the highest fault code since the last check
    weight: Tensor  # [elements]
    settings: Tensor  # [7] float64; int8 tables have None, and never read it
    scales: Tensor | None = None  # [rows, 2] float32, for int8 rows: a value is `code * scale + lowest`
    # [rows] float32, with weight decay. LOG_DECAY is the log of all decay so far, and this is what it was
    # when the row was last written. The row's true value is `weight * exp(LOG_DECAY - stamp)`.
    stamps: Tensor | None = None
    moments: Tensor | None = None  # [elements] float32: the running mean of gradients
    squares: Tensor | None = None  # [elements] or [rows] float32: the sum or running mean of their squares


class Lookups(NamedTuple):
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None  # float32, one for each id


class RowGradients(NamedTuple):
    """Gradients summed by row, in slots. How many slots there are does not depend on the ids' values."""

    keys: Tensor  # [slots] int64: table * 2**32 + row, or -1 for a slot that is not used
    values: Tensor  # [slots, widest dim] float32


class Kept(NamedTuple):
    """What a deferred backward leaves. Its sums are not written in unused slots, or past a row's dim."""

    keys: Tensor
    sums: Tensor
    squares: Tensor  # [slots] float32: each row's squared norm, and 0 in unused slots


def counts_steps(store: Store, rule: Rule) -> bool:
    """Whether a step must advance STEPS and LOG_DECAY, which costs a launch.

    Weight decay, stochastic rounding and some rules read them, and a state with moments records the count.
    """
    return (
        "steps" in rule.reads or rule.moments or store.stamps is not None or store.weight.element_size() == 2
    )
