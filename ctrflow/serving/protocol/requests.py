"""One request on its way through a worker, whichever protocol brought it."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np


class DecodedRequest(NamedTuple):
    rows: Any  # records, or a dict of columns
    id: str | None = None
    wants_binary: bool = False


@dataclass(slots=True)
class PendingRequest:
    """It is decoded only when its turn comes, so a request that the queue refuses costs little."""

    decode: Callable[[], DecodedRequest]
    size: int  # bytes
    id: str | None = None
    key: str | None = None  # for the canary
    name: str | None = None  # of the model, if the request names it
    version: str | None = None


class ScoredRequest(NamedTuple):
    scores: np.ndarray
    name: str
    version: str
    id: str
    wants_binary: bool


def is_within(percent: float, key: str, purpose: str) -> bool:
    """The same answer in every process. A larger percentage keeps all the keys of a smaller one."""
    if not 0 < percent < 100:
        return percent > 0
    hashed = blake2b(f"{purpose}\0{key}".encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(hashed) < percent / 100 * 2**64
