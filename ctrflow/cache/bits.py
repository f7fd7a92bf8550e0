"""Counting bits in compiled code, where Numba lacks `int.bit_count`."""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic
def count_bits(context: Any, word: Any) -> Any:
    """The number of set bits in an int64, as one instruction. Only compiled code can call this."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate
