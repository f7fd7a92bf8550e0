"""Sets of bags as bits, and counting bits in compiled code, where Numba lacks `int.bit_count`."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from ctrflow.jit import jit


@intrinsic
def count_bits(context: Any, word: Any) -> Any:
    """The number of set bits in an int64, as one instruction. Only compiled code can call this."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


class BitSets(NamedTuple):
    """Each item's bags, as a sparse bit set of 64-bit words.

    Item `i` has the words `words[firsts[i] : firsts[i + 1]]`, and `places` gives each word's index in the
    full bit set.
    """

    firsts: np.ndarray
    places: np.ndarray
    words: np.ndarray
    counts: np.ndarray  # the number of bags that each item is in


@jit(nogil=True)
def bit_sets(bags: np.ndarray, starts: np.ndarray) -> BitSets:
    """The `BitSets` of the items whose `Postings` are `bags` and `starts`."""
    firsts = np.zeros(len(starts), np.int64)
    places, words, used = np.zeros(len(bags), np.int32), np.zeros(len(bags), np.int64), 0
    for item in range(len(starts) - 1):
        for at in range(starts[item], starts[item + 1]):
            if at == starts[item] or bags[at] >> 6 != places[used - 1]:
                places[used] = bags[at] >> 6
                used += 1
            words[used - 1] |= 1 << (bags[at] & 63)
        firsts[item + 1] = used
    return BitSets(firsts, places, words, starts[1:] - starts[:-1])
