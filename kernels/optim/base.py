"""What an embedding optimiser declares, and what its update is given."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, Literal, NamedTuple

Squares = Literal["row", "element"] | None


class Hyperparameters(NamedTuple):
    """The values in `Store.settings`, in order, as Python numbers."""

    lr: float
    eps: float
    beta1: float  # also the momentum
    beta2: float
    weight_decay: float
    steps: float  # taken so far, including the current one
    log_decay: float  # the log of the product of all steps' decay factors

    def for_step(self) -> "StepSettings":
        """What a rule is given in the current step."""
        lr, eps, beta1, beta2, _, steps, log_decay = self
        first, second = (1 / (1 - beta ** max(steps, 1)) for beta in (beta1, beta2))
        return StepSettings(lr, eps, beta1, beta2, 1 - beta1, 1 - beta2, first, second, log_decay)


class StepSettings(NamedTuple):
    """The numbers that a rule is given. The derived ones are computed in float64, to lose no digits."""

    lr: float
    eps: float
    beta1: float
    beta2: float
    one_minus_beta1: float
    one_minus_beta2: float
    inverse_bias_correction1: float  # 1 / (1 - beta1 ** steps)
    inverse_bias_correction2: float  # 1 / (1 - beta2 ** steps)
    log_decay: float


class Rule:
    """An embedding optimiser: its state, its update, and its defaults.

    A rule sees only the rows that a batch read, each once, with its gradients summed. The back ends load and
    store the rows and their state, apply weight decay, and round to 16 bits. State is float32, and starts at
    zero.

    A subclass defines the static method `update(settings, grad, squared, moments, squares)`. It returns
    the step to subtract from the rows, and the new moments and squares. `squared` is `grad * grad`, or its
    mean over the row if the rule keeps one square for each row. State that the rule does not keep is 0, and
    is returned as it came. The method is written for one number, and all three back ends run it: Numba as it
    is, and torch and Triton on whole tensors. So it may use only arithmetic and `from math import sqrt`, and
    no operator that works in place, such as `+=`.
    """

    moments: bool = False  # whether it keeps a running sum or mean of gradients for each element
    squares: Squares = (
        None  # whether it keeps squared gradients for each row, for each element, or not at all
    )
    # Whether the squares are a sum that never fades. A warm start rescales those to its own batch size.
    sums_squares: bool = False
    # The fields of `Hyperparameters` that the update depends on, apart from `lr` and the weight decay.
    reads: tuple[Literal["eps", "beta1", "beta2", "steps"], ...] = ()

    update: Callable[..., tuple[Any, Any, Any]]

    def update_with(self, **names: object) -> Callable[..., tuple[Any, Any, Any]]:
        """A copy of `update` that sees these global names, such as a `sqrt` that takes tensors."""
        return FunctionType(self.update.__code__, self.update.__globals__ | names)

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
