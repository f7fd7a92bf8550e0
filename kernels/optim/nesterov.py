"""SGD with Nesterov momentum for embedding rows."""

from __future__ import annotations

from torch import Tensor

from ctrflow.kernels.optim.base import Hyperparameters, TritonHyperparameters, tl
from ctrflow.kernels.optim.momentum import Momentum


class Nesterov(Momentum):
    """`m = beta1 * m + g`, then `w -= lr * (g + beta1 * m)`. The state and the defaults are `Momentum`'s."""

    @staticmethod
    def in_torch(settings: Hyperparameters, grad: Tensor, moments: Tensor) -> Tensor:
        """The change to add to the rows."""
        moments.mul_(settings.beta1).add_(grad)
        return grad.add_(moments, alpha=settings.beta1).mul_(-settings.lr)

    @staticmethod
    def in_triton(
        settings: TritonHyperparameters, grad: tl.tensor, moments: tl.tensor, squares: tl.tensor, dim: int
    ) -> tuple[tl.tensor, ...]:
        """The step to subtract from the rows, and their new state."""
        moments = moments * settings.beta1 + grad
        return (grad + moments * settings.beta1) * settings.lr, moments, squares
