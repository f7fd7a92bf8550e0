"""The three states of a request in a worker, whichever protocol brought it: pending, decoded and scored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class DecodedRequest(NamedTuple):
    """What a request's body holds."""

    rows: Any  # raw values, as a list of records or a dict of columns
    id: str | None = None  # the request id, if the body gives one
    wants_binary: bool = False  # whether an HTTP response should hold the scores as binary tensors
    outputs: Mapping[str, bool] = {}  # those that it asks for, and whether each as binary. Empty asks for all
    top_k: int | None = None  # how many of the best rows to return, or None for all rows in their order


@dataclass(slots=True)
class PendingRequest:
    """A request in the queue. Its body is decoded only when its turn comes, so refusing it costs little."""

    decode: Callable[[], DecodedRequest]
    size: int  # of the body, in bytes
    id: str | None = None  # the request id, if a header gives one
    routing_key: str | None = None  # decides whether the canary gets the request
    model_name: str | None = None  # None where the request names no model
    model_version: str | None = None
    may_defer: bool = True  # whether it may leave the queue to wait for the live state, which it does once
    is_large: bool = False  # whether it has turned out to be much work, although its body is small


class ScoredRequest(NamedTuple):
    """All that a response needs."""

    # [rows] float32 for each output's name. With top_k, the first is the rows' int64 indices, or their keys.
    scores: dict[str, np.ndarray]
    model_name: str
    model_version: str  # of the model that gave these scores
    id: str  # the client's request id, or one that the server made
    request: DecodedRequest
