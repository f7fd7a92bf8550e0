"""Plain stochastic gradient descent for embedding rows."""

from ctrflow.kernels.optim.base import Rule, StepSettings


class SGD(Rule):
    """`w -= lr * g`, with no state."""

    @staticmethod
    def update(
        settings: StepSettings, grad: float, squared: float, moments: float, squares: float
    ) -> tuple[float, float, float]:
        """The step to subtract from the rows, and their new state."""
        return grad * settings.lr, moments, squares

    def default_learning_rate(self, base_rate: float) -> float:
        """SGD does not rescale the small gradients of a mean loss, so it needs a higher rate than Adagrad."""
        return min(10 * base_rate, 2.0)
