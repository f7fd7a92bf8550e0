"""The hash of an id: MurmurHash3 (x86, 32 bits, seed 0) of its UTF-8 text, unsigned.

Bundles depend on this hash. It is written out here because mmh3 takes no arrays, and compiled code cannot
call mmh3.
"""

import numpy as np
import pyarrow as pa

from ctrflow.jit import jit
from ctrflow.pointers import pointer, word_at

_LOW = 0xFFFFFFFF  # Numba widens to 64 bits, so each product is cut back


def hash_all(values: pa.Array) -> np.ndarray:
    """Returns the uint32 hash of each text."""
    return _hash_all(*text_buffers(values))


def text_buffers(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the texts' bytes and int64 offsets. Both are read-only, so Numba compiles each loop once."""
    wide = values.cast(pa.large_string())
    _, offsets, data = wide.buffers()
    arrays = (
        np.frombuffer(data or b"", np.uint8),
        np.frombuffer(offsets or bytes(8), np.int64, len(wide) + 1, 8 * wide.offset),
    )
    for array in arrays:
        array.flags.writeable = False
    return arrays


@jit(nogil=True)
def _hash_all(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    hashes, text = np.empty(len(offsets) - 1, np.uint32), np.int64(data.ctypes.data)
    for row in range(len(hashes)):
        hashes[row] = hash_span(text + offsets[row], text + offsets[row + 1])
    return hashes


@jit(inline="always")
def _scrambled(word: int) -> int:
    word = word * 0xCC9E2D51 & _LOW
    return (word << 15 | word >> 17) * 0x1B873593 & _LOW


@jit(inline="always")
def hash_span(start: int, stop: int) -> int:
    """Returns the hash of the bytes between two memory addresses."""
    state, rest, tail = 0, (stop - start) & 3, 0
    for at in range(start, stop - rest, 4):
        state ^= _scrambled(word_at(at))
        state = ((state << 13 | state >> 19) * 5 + 0xE6546B64) & _LOW
    if stop - start >= 4:
        tail = word_at(stop - 4) >> (32 - 8 * rest)  # which reads nothing past the end
    else:
        for byte in range(rest):
            tail |= int(np.int64(pointer(start, np.uint8)[byte])) << (8 * byte)
    state ^= _scrambled(tail)
    state ^= stop - start
    state = (state ^ state >> 16) * 0x85EBCA6B & _LOW
    state = (state ^ state >> 13) * 0xC2B2AE35 & _LOW
    return state ^ state >> 16


@jit(nogil=True)
def mix(state: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Folds a uint64 value into a uint64 hash. It takes single numbers or arrays."""
    product = ((state ^ value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return product ^ product >> np.uint64(32)


@jit(nogil=True)
def mix_runs(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns `mix`, from 0, over each run of uint64 `values` between two neighbouring `offsets`."""
    hashes = np.zeros(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        for at in range(offsets[row], offsets[row + 1]):
            hashes[row] = mix(hashes[row], values[at])
    return hashes


@jit(nogil=True)
def fnv1a(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns the 64-bit FNV-1a hash of each text, from the arrays that `text_buffers` gives."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        hashes[row] = fnv1a_span(data, offsets[row], offsets[row + 1])
    return hashes


@jit(inline="always")
def fnv1a_span(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """Returns the 64-bit FNV-1a hash of the bytes `data[start:stop]`."""
    state = np.uint64(0xCBF29CE484222325)
    for at in range(start, stop):
        state = (state ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
    return state
