"""SGD with momentum for embedding rows."""

from ctrflow.kernels.optim.base import Rule, StepSettings


class Momentum(Rule):
    """`m = beta1 * m + g`, then `w -= lr * m`. A row's momentum stands still while no batch reads the row."""

    moments = True
    reads = ("beta1",)

    @staticmethod
    def update(
        settings: StepSettings, grad: float, squared: float, moments: float, squares: float
    ) -> tuple[float, float, float]:
        """The step to subtract from the rows, and their new state."""
        moments = moments * settings.beta1 + grad
        return moments * settings.lr, moments, squares

    def default_learning_rate(self, base_rate: float) -> float:
        """A tenth of SGD's default, since a momentum of 0.9 makes steps up to ten times as long."""
        return min(base_rate, 0.2)
