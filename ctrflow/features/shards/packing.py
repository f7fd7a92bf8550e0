"""Whole numbers without their zero bytes, so that a disk delivers more rows a second.

An int32 array is cut into blocks. A plane is the same byte of every number in a block, and planes of zeros
are left out. Unlike a general compressor's work, this is undone by one assignment, also on a GPU.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

BLOCK = 1024


class Packed(NamedTuple):
    """Of NumPy arrays or of tensors."""

    planes: Any  # [planes, BLOCK] uint8
    places: Any  # [2, planes] int64: each one's block and byte


def pack(numbers: np.ndarray) -> Packed:
    blocks = np.zeros((-(-numbers.size // BLOCK), BLOCK), "<i4")
    blocks.reshape(-1)[: numbers.size].reshape(numbers.shape)[...] = numbers
    used = np.bitwise_or.reduce(blocks, axis=1).view(np.uint8).reshape(-1, 4)
    block, byte = np.nonzero(used)
    return Packed(blocks.view(np.uint8).reshape(-1, BLOCK, 4)[block, :, byte], np.stack([block, byte]))


def unpack(packed: Packed, shape: Sequence[int], zeros: Callable[[int], Any]) -> Any:
    """`zeros` makes that many int32 zeros, of the same kind as the planes."""
    blocks = -(-prod(shape) // BLOCK)
    numbers = zeros(blocks * BLOCK)
    if len(packed.planes):
        block, byte = packed.places
        numbers.view(packed.planes.dtype).reshape(blocks, BLOCK, 4)[block, :, byte] = packed.planes
    return numbers[: prod(shape)].reshape(shape)
