"""Adam for embedding rows."""

from math import sqrt

from ctrflow.kernels.optim.base import Rule, StepSettings


class Adam(Rule):
    """Lazy Adam: a row's running means stand still while no batch reads the row.

    The bias corrections use the module's count of steps, not the row's.
    """

    moments = True
    squares = "element"
    reads = ("eps", "beta1", "beta2", "steps")

    @staticmethod
    def update(
        settings: StepSettings, grad: float, squared: float, moments: float, squares: float
    ) -> tuple[float, float, float]:
        """The step to subtract from the rows, and their new state."""
        moments = moments + (grad - moments) * settings.one_minus_beta1
        squares = squares + (squared - squares) * settings.one_minus_beta2
        denominator = sqrt(squares * settings.inverse_bias_correction2) + settings.eps
        return moments * (settings.lr * settings.inverse_bias_correction1) / denominator, moments, squares

    def default_learning_rate(self, base_rate: float) -> float:
        """Adam's steps do not shrink as Adagrad's do, so it needs a far lower rate."""
        return 0.025 * base_rate
