"""Storing ids without their zero bytes, so that a disk delivers more rows a second.

An int32 array is cut into blocks. A plane is the same byte of every number in a block, and planes of zeros
are left out. Unlike a general compressor's output, this is unpacked by one assignment, also on a GPU.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

BLOCK = 1024


class Packed(NamedTuple):
    """The planes of an array that are not all zero. The fields are both NumPy arrays, or both tensors."""

    planes: Any  # [planes, BLOCK] uint8
    places: Any  # [2, planes] int64: each plane's block, and which of the four bytes it holds


def pack(numbers: np.ndarray) -> Packed:
    """Packs an int32 array of any shape. The caller must keep the shape for `unpack`."""
    blocks = np.zeros((-(-numbers.size // BLOCK), BLOCK), "<i4")
    blocks.reshape(-1)[: numbers.size].reshape(numbers.shape)[...] = numbers
    used = np.bitwise_or.reduce(blocks, axis=1).view(np.uint8).reshape(-1, 4)
    block, byte = np.nonzero(used)
    return Packed(blocks.view(np.uint8).reshape(-1, BLOCK, 4)[block, :, byte], np.stack([block, byte]))


def unpack(packed: Packed, shape: Sequence[int], zeros: Callable[[int], Any]) -> Any:
    """Returns the int32 array of this shape that was packed.

    `zeros(n)` must return n int32 zeros, from the same library and on the same device as the planes.
    """
    blocks = -(-prod(shape) // BLOCK)
    numbers = zeros(blocks * BLOCK)
    if len(packed.planes):
        block, byte = packed.places
        numbers.view(packed.planes.dtype).reshape(blocks, BLOCK, 4)[block, :, byte] = packed.planes
    return numbers[: prod(shape)].reshape(shape)
