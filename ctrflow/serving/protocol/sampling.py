"""Choosing a stable share of requests, for the canary, the shadow and the request log."""

from hashlib import blake2b


def is_sampled(percent: float, key: str, purpose: str) -> bool:
    """Whether `key` is among `percent` percent of all keys.

    Every process gives the same answer, and a larger percentage keeps all the keys of a smaller one. Each
    `purpose` draws an independent sample.
    """
    if not 0 < percent < 100:
        return percent > 0
    return hash_key(key, purpose) < percent / 100 * 2**64


def hash_key(key: str, purpose: str) -> int:
    """Return the 64-bit hash by which `key` is sampled for this `purpose`."""
    return int.from_bytes(blake2b(f"{purpose}\0{key}".encode(errors="replace"), digest_size=8).digest())
