"""Filling in a request's live features, straight from and into the arrays that the compiled encoder reads."""

from collections.abc import Sequence

import numpy as np

from ctrflow.data.storage.hashing import fnv1a_span, mix
from ctrflow.data.values.columns import Column
from ctrflow.features.encoder.unpacking import Unpacked
from ctrflow.features.live.definitions import Definitions
from ctrflow.features.live.events import milliseconds
from ctrflow.features.live.state.state import LiveState
from ctrflow.jit import jit


class RequestFiller:
    """Looks up the live features of requests whose checked values have these `columns`."""

    def __init__(self, definitions: Definitions, columns: Sequence[Column]) -> None:
        places = [columns.index(column) for column in definitions.outputs]
        numbers = sum(column.role == "dense" for column in definitions.outputs)
        self._numbers, self._bags = np.array(places[:numbers]), places[numbers:]
        self._keys = np.array([columns.index(column) for column in definitions.keys])
        self._is_bag = np.array([column.role == "multi_hot" for column in definitions.keys])

    def fill(self, values: Unpacked, seconds: np.ndarray, state: LiveState) -> Unpacked:
        """Returns the values with their live features. `seconds` has each row's time, or one for all rows."""
        hashes, counts = _hash_keys(
            self._keys, self._is_bag, values.counts, values.spans, values.items, values.text
        )
        found = state.look_up(hashes, milliseconds(seconds), counts=counts.tolist())
        done = 0
        for block in found.numbers:
            _put_numbers(block, self._numbers[done:], values.counts, values.nulls, values.numbers)
            done += len(block)
        for place, (offsets, numbers, texts) in zip(self._bags, found.bags, strict=True):
            items, text = _put_bags(offsets, numbers, texts.offsets, texts.data, place, *values[:6])
            values = values._replace(items=items, text=text)
        return values


@jit
def _hash_keys(
    keys: np.ndarray,
    is_bag: np.ndarray,
    counts: np.ndarray,
    spans: np.ndarray,
    items: np.ndarray,
    text: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `key_hashes` gives for these columns of an `Unpacked`, and the `counts` for `look_up`.

    A value that every record repeats, as the user in a ranking, counts as shared.
    """
    hashes, sizes = np.zeros((len(keys), spans.shape[1]), np.uint64), np.ones(len(keys), np.int64)
    for number, column in enumerate(keys):
        for row in range(counts[column]):
            start, stop = spans[column, row, 0], spans[column, row, 1]
            if is_bag[number]:
                for item in range(start, stop):
                    hashes[number, row] = mix(
                        hashes[number, row], fnv1a_span(text, items[item, 0], items[item, 1])
                    )
            elif start < stop:
                hashes[number, row] = fnv1a_span(text, start, stop)
            if hashes[number, row] != hashes[number, 0]:
                sizes[number] = counts[column]
        hashes[number, counts[column] :] = hashes[number, 0]
    return hashes, sizes


@jit
def _put_numbers(
    block: np.ndarray, places: np.ndarray, counts: np.ndarray, nulls: np.ndarray, numbers: np.ndarray
) -> None:
    """Writes each row of a [features, rows] block into the column of an `Unpacked` that `places` names."""
    for feature in range(len(block)):
        column, missing = places[feature], 0
        for row in range(block.shape[1]):
            numbers[column, row] = block[feature, row]
            missing += block[feature, row] != block[feature, row]
        counts[column], nulls[column] = block.shape[1], missing


@jit
def _put_bags(
    offsets: np.ndarray,
    values: np.ndarray,
    text_offsets: np.ndarray,
    text_data: np.ndarray,
    column: int,
    counts: np.ndarray,
    nulls: np.ndarray,
    numbers: np.ndarray,
    spans: np.ndarray,
    items: np.ndarray,
    text: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Writes histories into one column of an `Unpacked`. Returns its `items` and `text`, which have grown."""
    counts[column], nulls[column] = len(offsets) - 1, 0
    for row in range(len(offsets) - 1):
        spans[column, row, 0], spans[column, row, 1] = (
            len(items) + offsets[row],
            len(items) + offsets[row + 1],
        )
        nulls[column] += offsets[row] == offsets[row + 1]
    new_items, end = np.empty((len(values), 2), np.int64), len(text)
    for at, value in enumerate(values):
        new_items[at, 0], end = end, end + text_offsets[value + 1] - text_offsets[value]
        new_items[at, 1] = end
    longer = np.concatenate((text, np.empty(end - len(text), np.uint8)))
    for at, value in enumerate(values):
        for byte in range(new_items[at, 1] - new_items[at, 0]):
            longer[new_items[at, 0] + byte] = text_data[text_offsets[value] + byte]
    return np.concatenate((items, new_items)), longer
