"""What an embedding optimiser declares, and what its two update rules are given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

# The optimisers' files take `tl` from here, so that they also import on a machine without Triton.
try:
    import triton.language as tl
except ImportError:
    tl = None

Squares = Literal["row", "element"] | None


class Hyperparameters(NamedTuple):
    """The values in `Store.settings`, in order, as Python numbers. A torch rule is given these."""

    lr: float
    eps: float
    beta1: float  # also the momentum
    beta2: float
    weight_decay: float
    steps: float  # taken so far, including the current one
    log_decay: float  # the log of the product of all steps' decay factors


class TritonHyperparameters(NamedTuple):
    """The same settings as scalars in a kernel. A Triton rule is given these.

    The derived values are computed in float64, where they lose no digits, and then rounded to float32. The
    compiler removes the fields that a rule does not read.
    """

    lr: tl.tensor
    eps: tl.tensor
    beta1: tl.tensor
    beta2: tl.tensor
    one_minus_beta1: tl.tensor
    one_minus_beta2: tl.tensor
    bias_correction1: tl.tensor  # 1 - beta1 ** steps
    bias_correction2: tl.tensor  # 1 - beta2 ** steps
    steps: tl.tensor  # int32
    log_decay: tl.tensor


class Rule:
    """An embedding optimiser: its state, its update in torch and in Triton, and its defaults.

    A rule sees only the rows that a batch read, each once, with its gradients summed. The back ends load and
    store the rows and their state, apply weight decay, and round to 16 bits. State is float32, and starts at
    zero. A subclass defines these two static methods, which must compute the same update:

    `in_torch(settings, grad, *state)` returns the [n, dim] change to **add** to the rows. `grad` is [n, dim],
    and may be overwritten. `state` is the moments and then the squares, as far as the rule keeps them, and is
    updated in place. Squares for each row are [n].

    `in_triton(settings, grad, moments, squares, dim)` returns the step to **subtract** from the rows, and the
    new moments and squares. `grad` is [n, width], with zeros past `dim`. Squares for each row are [n, 1].
    State that the rule does not keep is 0, and is returned as it came. The method has no `triton.jit`
    decorator, because the Triton back end applies that.
    """

    moments: bool = False  # whether it keeps a running sum or mean of gradients for each element
    squares: Squares = (
        None  # whether it keeps squared gradients for each row, for each element, or not at all
    )
    # Whether the squares are a sum that never fades. A warm start rescales those to its own batch size.
    sums_squares: bool = False
    # The fields of `Hyperparameters` that the update depends on, apart from `lr` and the weight decay.
    reads: tuple[Literal["eps", "beta1", "beta2", "steps"], ...] = ()

    in_torch: Callable[..., Tensor]
    in_triton: Callable[..., tuple[tl.tensor, ...]]

    def state_sizes(self, rows: int, elements: int) -> tuple[int, int]:
        """How many moments and how many squares the rule keeps for tables of this total size."""
        return elements if self.moments else 0, {"row": rows, "element": elements, None: 0}[self.squares]

    def default_learning_rate(self, base_rate: float) -> float:
        """The rate for a config that sets none. `base_rate` is the model's own, tuned under Adagrad."""
        return base_rate

    def default_epsilon(self, base_rate: float, batch_size: int) -> float | None:
        """The epsilon for a config that sets none, or None to share that of the dense optimiser."""
        return None

    def default_weight_decay(self, learning_rate: float, epoch_steps: int) -> float:
        """The weight decay for a training from scratch whose config sets none."""
        return 0.0
