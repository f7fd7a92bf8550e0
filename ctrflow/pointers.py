"""Reading arrays by their address, for compiled loops over many memory-mapped files. This module is private.

Numba's typed list of arrays would be compiled anew in every process, which takes seconds. Whoever stores an
address must keep its array alive.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def address(array: np.ndarray) -> int:
    """Returns the address of a contiguous array's first item, for `pointer`."""
    assert array.flags.c_contiguous
    return int(array.ctypes.data)


@intrinsic
def pointer(context: Any, place: Any, dtype: Any) -> Any:
    """In compiled code, `pointer(place, np.int32)[n]` is item n of the array at that address."""
    kind = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate


@intrinsic
def word_at(context: Any, place: Any) -> Any:
    """In compiled code, the uint32 at this address, which need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.load(builder.inttoptr(arguments[0], ir.IntType(32).as_pointer()), align=1)
        return builder.zext(word, ir.IntType(64))

    return types.int64(types.int64), generate


@intrinsic
def prefetch(context: Any, place: Any) -> Any:
    """In compiled code, starts to fetch this address into the cache. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_prefetch(builder, arguments[0])
        return context.get_dummy_value()

    return types.void(types.int64), generate


def emit_prefetch(builder: Any, place: Any) -> None:
    """Emits the LLVM call that prefetches the address `place`, for use within another intrinsic."""
    byte, word = cgutils.voidptr_t, ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
    function = builder.module.declare_intrinsic("llvm.prefetch", [byte], kind)
    builder.call(function, [builder.inttoptr(place, byte), word(0), word(3), word(1)])
