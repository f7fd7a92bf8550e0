"""The one hash of an id: MurmurHash3 (x86, 32 bits, seed 0) of its UTF-8 text, unsigned.

Bundles depend on it. It is written here since mmh3 takes no arrays, and compiled code cannot call it.
"""

import numba
import numpy as np
import pyarrow as pa


def hash_all(values: pa.Array) -> np.ndarray:
    """A uint32 for each text."""
    return _hash_all(*text_buffers(values))


def text_buffers(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Bytes and int64 offsets, both read-only, so that Numba compiles each loop once."""
    wide = values.cast(pa.large_string())
    _, offsets, data = wide.buffers()
    arrays = (
        np.frombuffer(data or b"", np.uint8),
        np.frombuffer(offsets or bytes(8), np.int64, len(wide) + 1, 8 * wide.offset),
    )
    for array in arrays:
        array.flags.writeable = False
    return arrays


@numba.njit(cache=True, nogil=True)
def _hash_all(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint32)
    for row in range(len(hashes)):
        hashes[row] = hash_span(data, offsets[row], offsets[row + 1])
    return hashes


@numba.njit(inline="always")
def hash_span(data: np.ndarray, start: int, stop: int) -> int:
    low, state = 0xFFFFFFFF, 0  # Numba widens to 64 bits, so each product is cut back
    for at in range(start, stop, 4):
        word = 0
        for byte in range(min(4, stop - at)):
            word |= int(data[at + byte]) << 8 * byte
        word = word * 0xCC9E2D51 & low
        state ^= (word << 15 | word >> 17) * 0x1B873593 & low
        if stop - at >= 4:
            state = (state << 13 | state >> 19) * 5 + 0xE6546B64 & low
    state ^= stop - start
    state = (state ^ state >> 16) * 0x85EBCA6B & low
    state = (state ^ state >> 13) * 0xC2B2AE35 & low
    return state ^ state >> 16
