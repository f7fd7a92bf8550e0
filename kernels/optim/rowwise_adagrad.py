"""Adagrad with one accumulator for each row, which takes almost no memory."""

from ctrflow.kernels.optim.adagrad import Adagrad


class RowwiseAdagrad(Adagrad):
    """`s += mean(g ** 2)` over the row, then `w -= lr * g / (sqrt(s) + eps)`. It has `Adagrad`'s defaults."""

    squares = "row"
