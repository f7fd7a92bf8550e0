"""Plain stochastic gradient descent for embedding rows."""

from __future__ import annotations

from torch import Tensor

from ctrflow.kernels.optim.base import Hyperparameters, Rule, TritonHyperparameters, tl


class SGD(Rule):
    """`w -= lr * g`, with no state."""

    @staticmethod
    def in_torch(settings: Hyperparameters, grad: Tensor) -> Tensor:
        """The change to add to the rows."""
        return grad.mul_(-settings.lr)

    @staticmethod
    def in_triton(
        settings: TritonHyperparameters, grad: tl.tensor, moments: tl.tensor, squares: tl.tensor, dim: int
    ) -> tuple[tl.tensor, ...]:
        """The step to subtract from the rows, and their new state."""
        return grad * settings.lr, moments, squares

    def default_learning_rate(self, base_rate: float) -> float:
        """SGD does not rescale the small gradients of a mean loss, so it needs a higher rate than Adagrad."""
        return min(10 * base_rate, 2.0)
