"""SGD with momentum for embedding rows."""

from __future__ import annotations

from torch import Tensor

from ctrflow.kernels.optim.base import Hyperparameters, Rule, TritonHyperparameters, tl


class Momentum(Rule):
    """`m = beta1 * m + g`, then `w -= lr * m`. A row's momentum stands still while no batch reads the row."""

    moments = True
    reads = ("beta1",)

    @staticmethod
    def in_torch(settings: Hyperparameters, grad: Tensor, moments: Tensor) -> Tensor:
        """The change to add to the rows."""
        return moments.mul_(settings.beta1).add_(grad) * -settings.lr

    @staticmethod
    def in_triton(
        settings: TritonHyperparameters, grad: tl.tensor, moments: tl.tensor, squares: tl.tensor, dim: int
    ) -> tuple[tl.tensor, ...]:
        """The step to subtract from the rows, and their new state."""
        moments = moments * settings.beta1 + grad
        return moments * settings.lr, moments, squares

    def default_learning_rate(self, base_rate: float) -> float:
        """A tenth of SGD's default, since a momentum of 0.9 makes steps up to ten times as long."""
        return min(base_rate, 0.2)
