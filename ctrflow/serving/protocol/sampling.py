"""Choosing a stable share of requests, for the canary, the shadow and the request log."""

from hashlib import blake2b


def is_sampled(percent: float, key: str, purpose: str) -> bool:
    """Whether `key` is among `percent` percent of all keys.

    Every process gives the same answer, and a larger percentage keeps all the keys of a smaller one. Each
    `purpose` draws an independent sample.
    """
    if not 0 < percent < 100:
        return percent > 0
    hashed = blake2b(f"{purpose}\0{key}".encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(hashed) < percent / 100 * 2**64
