"""Sorting integers that lie close together, such as a period's times, several times as fast as NumPy does."""

import numpy as np

from ctrflow.jit import jit

_BITS = 11  # of one digit, whose counts fit the fastest cache
_FEW = 1000  # NumPy is faster for fewer numbers than this


def stable_order(numbers: np.ndarray) -> np.ndarray:
    """Returns the indices that sort integers. Equal ones keep their order."""
    if len(numbers) < _FEW or not (numbers[1:] < numbers[:-1]).any():
        return np.argsort(numbers, kind="stable")
    digits = numbers.astype(np.int64) - numbers.min()
    order, spare = np.arange(len(numbers)), np.empty(len(numbers), np.int64)
    for shift in range(0, int(digits.max()).bit_length(), _BITS):
        _sort_by_digit(digits, shift, order, spare)
        order, spare = spare, order
    return order


def inverse_order(order: np.ndarray) -> np.ndarray:
    """Returns the indices that put what was taken in this order back where it was."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


@jit(nogil=True)
def _sort_by_digit(numbers: np.ndarray, shift: int, order: np.ndarray, out: np.ndarray) -> None:
    """One pass of a radix sort, which writes the indices in `order` to `out`."""
    mask, starts = (1 << _BITS) - 1, np.zeros((1 << _BITS) + 1, np.int64)
    for row in range(len(numbers)):
        starts[(numbers[row] >> shift & mask) + 1] += 1
    starts = np.cumsum(starts)
    for row in range(len(order)):
        digit = numbers[order[row]] >> shift & mask
        out[starts[digit]] = order[row]
        starts[digit] += 1
