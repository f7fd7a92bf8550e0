"""Storing ids without their zero bytes, so that a disk delivers more rows a second.

An int32 array is cut into blocks. A plane is the same byte of every number in a block, and a block's highest
planes are left out if they are all zero. Unlike a general compressor's output, this is unpacked by one
assignment, also on a GPU.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ctrflow.features.devices.base import Array, Device
from ctrflow.features.devices.cpu import CPU

BLOCK = 1024


class Packed(NamedTuple):
    """The planes of an array that are kept. The fields are both NumPy arrays, or both tensors."""

    planes: Any  # [planes, BLOCK] uint8
    places: Any  # [2, planes] int64: each plane's block, and which of the four bytes it holds


def pack(pieces: Sequence[Array], device: Device = CPU) -> Packed:
    """Packs a device's flat int32 arrays of ids as one array. The result is on the host."""
    if not (size := sum(map(len, pieces))):
        return Packed(np.empty((0, BLOCK), np.uint8), np.empty((2, 0), np.int64))
    xp = device.xp
    blocks = xp.concatenate([*pieces, device.full(-size % BLOCK, 0)]).reshape(-1, BLOCK)
    block, byte = xp.where(xp.amax(blocks, 1)[:, None] >> 8 * device.arange(4) > 0)
    planes = blocks.view(xp.uint8).reshape(-1, BLOCK, 4)[block, :, byte]
    return Packed(device.numpy(planes), device.numpy(xp.stack([block, byte])))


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
