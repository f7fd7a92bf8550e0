"""Choosing the best candidates of a request, or of a side table's whole catalogue."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.format.signature import Signature
from ctrflow.data.side_tables import Join
from ctrflow.data.types import type_of
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import fold
from ctrflow.errors import InputError, quote
from ctrflow.features.encoder.selecting import ColumnSelector, as_list

TOP_K = "top_k"
# The outputs that name the best candidates: of a request, and of a catalogue.
INDICES, KEYS = "indices", "keys"
MAX_CATALOGUE = 1_000_000  # rows
PIECE_ROWS, PIECE_VALUES = 8192, 1 << 21  # the most rows of a catalogue, and values, that are scored at once


def check_top_k(given: object) -> int:
    """Returns `given` if it is a number of candidates, and otherwise raises an InputError."""
    if isinstance(given, str):
        raise InputError(f"{TOP_K} must be a whole number from 1, not the text {quote(given)}.")
    if isinstance(given, bool) or not isinstance(given, int | np.integer) or given < 1:
        raise InputError(f"{TOP_K} must be a whole number from 1, not {quote(given)}.")
    return int(given)


def best_outputs(
    signature: Signature, scores: np.ndarray, k: int, keys: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Returns every output of the best `k` rows, best first, from [rows, tasks] scores.

    The first output names those rows: by their `keys` if they are of a catalogue, and otherwise by index.
    """
    best = _best_first(signature, scores, k)
    named = {INDICES: best} if keys is None else {KEYS: np.array(keys, object)[best]}
    return named | signature.by_name(scores[best])


def _best_first(signature: Signature, scores: np.ndarray, k: int) -> np.ndarray:
    """Returns the indices of the best `k` of [rows, tasks] scores. Equal scores keep their order."""
    return np.argsort(-signature.ranking_scores(scores), kind="stable")[:k]


class CatalogueRequest(NamedTuple):
    """A request of one row that names no candidate, so that every key of a side table is one."""

    context: dict[str, Any]  # the request's columns, of one value each
    key: str  # the name of the side table's key
    keys: pa.Array  # the candidates

    def best(self, signature: Signature, score: Callable[[Any], np.ndarray], k: int) -> dict[str, Any]:
        """Returns an ordinary request, as a dict of columns, for the `k` best keys by `score`."""
        keys, name = self.keys, self.key
        if len(keys) > MAX_CATALOGUE:
            raise InputError(
                f"The side table of {quote(name)} has {len(keys):,} keys, and at most {MAX_CATALOGUE:,} "
                "are ranked. Send the candidates."
            )
        width = sum(column.length or 1 for column in (*signature.inputs, *signature.optional_inputs))
        step = max(min(PIECE_ROWS, PIECE_VALUES // width), 1)
        pieces = (keys[start : start + step].to_pylist() for start in range(0, max(len(keys), 1), step))
        scores = np.concatenate([score(self.context | {name: piece}) for piece in pieces])
        return self.context | {name: keys.take(_best_first(signature, scores, k)).to_pylist()}


class Catalogues:
    """The side tables of a bundle whose keys a request gives."""

    def __init__(self, signature: Signature, joins: Sequence[Join]) -> None:
        self._time = signature.time
        optional = [column.name for column in signature.optional_inputs]
        self._selectors = [
            (
                join,
                ColumnSelector(
                    [c for c in signature.inputs if c.name != join.key.name], [join.key.name, *optional]
                ),
            )
            for join in joins
            if join.key in signature.inputs
        ]

    def find(self, rows: Any) -> CatalogueRequest | None:
        """Returns the request for a whole catalogue, if `rows` are one row that lacks a table's key."""
        errors = []
        for join, selector in self._selectors:
            try:
                cells, count = selector.select(rows)
            except InputError as error:
                errors.append(error)
                continue
            if count != 1 or join.key.name in cells:
                continue
            context = {name: as_list(own) for name, own in cells.items()}
            for column in (column for column in join.columns if column.name in cells):
                raise InputError(
                    f"The request has {quote(column.name)} but not {quote(join.key.name)}.",
                    "Send both, or neither to rank every key of that side table.",
                )
            keys = join.keys_at(self._time_of(context))
            return CatalogueRequest(_unread_columns(rows, context) | context, join.key.name, keys)
        # Scoring would refuse these rows too, but its message would also ask for the key.
        if errors and len(errors) == len(self._selectors):
            raise errors[0]
        return None

    def _time_of(self, context: dict[str, Any]) -> float:
        """Returns the time that a request gives, or else now."""
        if self._time and self._time.name in context:
            (cell,) = context[self._time.name]
            with suppress(BadValue):  # scoring refuses a bad time, and names its column
                given = type_of(self._time).read_one(
                    self._time, cell.as_py() if isinstance(cell, pa.Scalar) else cell
                )
                return time.time() if given is None else float(given)
        return time.time()


def _unread_columns(rows: Any, read: Iterable[str]) -> dict[str, Any]:
    """Returns the other columns of a request of one row, such as its id, which the request log keeps."""
    columns = {name: [value] for name, value in rows[0].items()} if isinstance(rows, list) else rows
    names = set(map(fold, read))
    return (
        {n: own for n, own in columns.items() if fold(str(n)) not in names}
        if isinstance(columns, dict)
        else {}
    )
