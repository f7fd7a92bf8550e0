"""Each optimiser's state, and its rule in torch. `triton_update.update` has the same rules in Triton."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor
from torch.linalg import vector_norm

Optimizer = Literal["sgd", "momentum", "nesterov", "adagrad", "rowwise_adagrad", "adam"]


class Hyperparameters(NamedTuple):
    """`Store.settings`, read to the host."""

    lr: float
    eps: float
    beta1: float
    beta2: float
    weight_decay: float
    steps: float
    log_decay: float


class Rule(NamedTuple):
    # (settings, [n, dim] gradients, *the rows' state) -> what to add to the rows. It works in place.
    step: Callable[..., Tensor]
    moments: bool = False
    squares: Literal["row", "element"] | None = None


def _sgd(settings: Hyperparameters, grad: Tensor) -> Tensor:
    return grad.mul_(-settings.lr)


def _momentum(settings: Hyperparameters, grad: Tensor, moments: Tensor) -> Tensor:
    return moments.mul_(settings.beta1).add_(grad) * -settings.lr


def _nesterov(settings: Hyperparameters, grad: Tensor, moments: Tensor) -> Tensor:
    moments.mul_(settings.beta1).add_(grad)
    return grad.add_(moments, alpha=settings.beta1).mul_(-settings.lr)


def _adagrad(settings: Hyperparameters, grad: Tensor, squares: Tensor) -> Tensor:
    squares.addcmul_(grad, grad)
    return grad.mul_(-settings.lr).div_(squares.sqrt().add_(settings.eps))


def _rowwise_adagrad(settings: Hyperparameters, grad: Tensor, squares: Tensor) -> Tensor:
    squares += vector_norm(grad, dim=1).square_().div_(grad.shape[1])
    return grad.mul_((-settings.lr / squares.sqrt().add_(settings.eps))[:, None])


def _adam(settings: Hyperparameters, grad: Tensor, moments: Tensor, squares: Tensor) -> Tensor:
    moments.lerp_(grad, 1 - settings.beta1)
    squares.lerp_(grad.square_(), 1 - settings.beta2)
    spread = (squares / (1 - settings.beta2**settings.steps)).sqrt_().add_(settings.eps)
    return (moments * (-settings.lr / (1 - settings.beta1**settings.steps))).div_(spread)


RULES = {
    "sgd": Rule(_sgd),
    "momentum": Rule(_momentum, moments=True),
    "nesterov": Rule(_nesterov, moments=True),
    "adagrad": Rule(_adagrad, squares="element"),
    "rowwise_adagrad": Rule(_rowwise_adagrad, squares="row"),
    "adam": Rule(_adam, moments=True, squares="element"),
}
