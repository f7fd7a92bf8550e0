"""SGD with Nesterov momentum for embedding rows."""

from ctrflow.kernels.optim.base import StepSettings
from ctrflow.kernels.optim.momentum import Momentum


class Nesterov(Momentum):
    """`m = beta1 * m + g`, then `w -= lr * (g + beta1 * m)`. The state and the defaults are `Momentum`'s."""

    @staticmethod
    def update(
        settings: StepSettings, grad: float, squared: float, moments: float, squares: float
    ) -> tuple[float, float, float]:
        """The step to subtract from the rows, and their new state."""
        moments = moments * settings.beta1 + grad
        return (grad + moments * settings.beta1) * settings.lr, moments, squares
