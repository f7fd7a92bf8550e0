"""A bitonic sorting network, in about half the instructions of `tl.sort`.

Keys are seen as a tensor of shape [2, 2, ...], with one axis for each bit of their index. A step compares
the keys along one axis. That is cheapest within a thread, dearer within a warp, and dearest across warps, so
the axes that the network uses most are laid on the cheapest bits. Any other layout sorts too, more slowly.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.constexpr_function
def _index_bit(place: int, bits: int, warps: int) -> int:
    """The bit of a key's index that stands for bit `place` of its rank.

    Triton deals 16 bytes, here a pair of entries, to each thread in turn. So from its lowest bit, an index
    names one of the pair, the thread in its warp, the warp, and the round of dealing.
    """
    return (place + min(warps.bit_length() + 5, bits)) % bits


@triton.jit
def _bit(PLACE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Bit PLACE of each key's index, in a shape that broadcasts against the keys."""
    return tl.reshape(tl.arange(0, 2), [1] * (BITS - 1 - PLACE) + [2] + [1] * PLACE)


@triton.jit
def _compare(x: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """One step of the network: order each pair of keys whose indices differ only in bit PLACE."""
    if PLACE >= 6 and 1 << PLACE < 64 * WARPS:  # across warps, a reduction is far slower than this
        other = tl.gather(tl.reshape(x, [1 << BITS]), tl.arange(0, 1 << BITS) ^ (1 << PLACE), 0)
        other = tl.reshape(other, x.shape)
    else:  # this compiles to the same code as `tl.xor_sum`, which the interpreter runs far more slowly
        other = tl.sum(x, BITS - 1 - PLACE, keep_dims=True) - x
    return tl.where(_bit(PLACE, BITS) == 0, tl.minimum(x, other), tl.maximum(x, other))


@triton.jit
def _by_rank(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Move the keys from the network's layout to the order of their ranks."""
    return tl.reshape(tl.trans(tl.reshape(x, [x.shape[0] // STRIDE, STRIDE])), x.shape)


@triton.jit
def sort_keys(keys: tl.tensor, WARPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Sort [2 ** n] uint32 keys. Returns them ascending, and each one's successor, which wraps around."""
    SIZE: tl.constexpr = keys.shape[0]
    BITS: tl.constexpr = _log2(SIZE)
    x = tl.reshape(keys, [2] * BITS)
    for stage in tl.static_range(1, BITS + 1):
        # Stretches that must fall are inverted instead, so that every comparison has one direction.
        falling = (-_bit(_index_bit(stage, BITS, WARPS), BITS) * (stage < BITS)).to(tl.uint32)
        x ^= falling
        for place in tl.static_range(stage - 1, -1, -1):
            x = _compare(x, _index_bit(place, BITS, WARPS), BITS, WARPS)
        x ^= falling
    STRIDE: tl.constexpr = 1 << _index_bit(0, BITS, WARPS)
    x, index = tl.reshape(x, [SIZE]), tl.arange(0, SIZE)
    after = tl.where(index + STRIDE < SIZE, index + STRIDE, (index + 1) % STRIDE)
    return _by_rank(x, STRIDE), _by_rank(tl.gather(x, after, 0), STRIDE)
