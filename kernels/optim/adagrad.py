"""Adagrad for embedding rows."""

from math import sqrt

from ctrflow.kernels.optim.base import Rule, Squares, StepSettings

MIN_DECAY_STEPS = 64  # the default weight decay counts a shorter epoch as this many steps


class Adagrad(Rule):
    """`s += g ** 2`, then `w -= lr * g / (sqrt(s) + eps)`, for each element."""

    squares: Squares = "element"
    sums_squares = True
    reads = ("eps",)

    @staticmethod
    def update(
        settings: StepSettings, grad: float, squared: float, moments: float, squares: float
    ) -> tuple[float, float, float]:
        """The step to subtract from the rows, and their new state."""
        squares = squares + squared
        return grad * (settings.lr / (sqrt(squares) + settings.eps)), moments, squares

    def default_epsilon(self, base_rate: float, batch_size: int) -> float:
        """Large enough that a row moves as under SGD, at a rate of 1 for each sample, until its squares grow.

        With a tiny epsilon, a row seen once would take as large a first step as a row seen a thousand times.
        """
        return base_rate / batch_size

    def default_weight_decay(self, learning_rate: float, epoch_steps: int) -> float:
        """A row that gets no gradient shrinks by a factor of e in an epoch. That acts as a prior."""
        return 1 / (learning_rate * max(epoch_steps, MIN_DECAY_STEPS))
