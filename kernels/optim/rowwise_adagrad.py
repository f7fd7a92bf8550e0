"""Adagrad with one accumulator for each row, which takes almost no memory."""

from __future__ import annotations

from torch import Tensor
from torch.linalg import vector_norm

from ctrflow.kernels.optim.adagrad import Adagrad
from ctrflow.kernels.optim.base import Hyperparameters, TritonHyperparameters, tl


class RowwiseAdagrad(Adagrad):
    """`s += mean(g ** 2)` over the row, then `w -= lr * g / (sqrt(s) + eps)`. It has `Adagrad`'s defaults."""

    squares = "row"

    @staticmethod
    def in_torch(settings: Hyperparameters, grad: Tensor, squares: Tensor) -> Tensor:
        """The change to add to the rows."""
        squares += vector_norm(grad, dim=1).square_().div_(grad.shape[1])
        return grad.mul_((-settings.lr / squares.sqrt().add_(settings.eps))[:, None])

    @staticmethod
    def in_triton(
        settings: TritonHyperparameters, grad: tl.tensor, moments: tl.tensor, squares: tl.tensor, dim: int
    ) -> tuple[tl.tensor, ...]:
        """The step to subtract from the rows, and their new state."""
        squares += tl.sum(grad * grad, 1, keep_dims=True) * (1.0 / dim)
        return grad * (settings.lr / (tl.sqrt(squares) + settings.eps)), moments, squares
