"""Adam for embedding rows."""

from __future__ import annotations

from torch import Tensor

from ctrflow.kernels.optim.base import Hyperparameters, Rule, TritonHyperparameters, tl


class Adam(Rule):
    """Lazy Adam: a row's running means stand still while no batch reads the row.

    The bias corrections use the module's count of steps, not the row's.
    """

    moments = True
    squares = "element"
    reads = ("eps", "beta1", "beta2", "steps")

    @staticmethod
    def in_torch(settings: Hyperparameters, grad: Tensor, moments: Tensor, squares: Tensor) -> Tensor:
        """The change to add to the rows."""
        moments.lerp_(grad, 1 - settings.beta1)
        squares.lerp_(grad.square_(), 1 - settings.beta2)
        denominator = (squares / (1 - settings.beta2**settings.steps)).sqrt_().add_(settings.eps)
        return (moments * (-settings.lr / (1 - settings.beta1**settings.steps))).div_(denominator)

    @staticmethod
    def in_triton(
        settings: TritonHyperparameters, grad: tl.tensor, moments: tl.tensor, squares: tl.tensor, dim: int
    ) -> tuple[tl.tensor, ...]:
        """The step to subtract from the rows, and their new state."""
        moments += (grad - moments) * settings.one_minus_beta1
        squares += (grad * grad - squares) * settings.one_minus_beta2
        numerator = moments * (settings.lr / settings.bias_correction1)
        denominator = tl.sqrt(squares * (1 / settings.bias_correction2)) + settings.eps
        return numerator / denominator, moments, squares

    def default_learning_rate(self, base_rate: float) -> float:
        """Adam's steps do not shrink as Adagrad's do, so it needs a far lower rate."""
        return 0.025 * base_rate
