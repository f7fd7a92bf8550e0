"""Arrays by their address, for compiled loops over many memory-mapped files. Private.

Numba's own list of arrays is compiled anew in every process, which takes seconds. Whoever stores an address
must keep its array alive.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic


def address(array: np.ndarray) -> int:
    assert array.flags.c_contiguous
    return int(array.ctypes.data)


@intrinsic
def pointer(context: Any, place: Any, dtype: Any) -> Any:
    """In compiled code, `pointer(place, np.int32)[n]` is item n of the array at that address."""
    kind = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate
