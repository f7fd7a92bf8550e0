"""The encoder's operators for a request, in one compiled call. Tests hold them to those for tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numba
import numpy as np

from ctrflow.addresses import address, pointer, prefetch
from ctrflow.cache.clusters import ALONE, Clusters, rewrite_bag
from ctrflow.data.hashing import hash_span
from ctrflow.data.index import ABSENT, find_slot
from ctrflow.data.packed import Unpacked, code_of
from ctrflow.features.inputs import Bags, Inputs
from ctrflow.features.operators import Buckets, Codes, Hashing, Vocabulary
from ctrflow.features.operators.coder import FIRST, PADDING, Coder, Coding
from ctrflow.features.state import CROSS_SEPARATOR, FittedFeatures, SparseFeature

# Any other coder must read one column of numbers. Its own `many` gives the ids.
_VOCABULARY, _HASHING, _CODES, _BUCKETS, _OTHER = range(5)
_KINDS = {Vocabulary: _VOCABULARY, Hashing: _HASHING, Codes: _CODES, Buckets: _BUCKETS}
_SEPARATOR = ord(CROSS_SEPARATOR)

_CODED = np.dtype(
    [(name, np.int64) for name in ("kind", "is_bag", "first", "last", "null", "buckets", "size", "step")]
    + [("columns", np.int64, 2), ("arrays", np.int64, 3)]
    + [(name, np.int64) for name in ("places", "masks", "rows")]  # of its cache, or zeros
)
_BAG_PIECE = 64  # ids of a bag whose waits for memory overlap
_DENSE = np.dtype(
    [("column", np.int64), ("log", np.int64)]
    + [(name, np.float64) for name in ("fill", "low", "high", "shift", "spread", "null", "limit")]
)


class CompiledEncoder:
    def __init__(
        self,
        features: FittedFeatures,
        codings: Sequence[Coding],
        statistics: Sequence[tuple[int, np.ndarray]],
        caches: Mapping[int, Clusters],
    ) -> None:
        """`statistics` pairs a coded feature's number with its value for each id."""
        placed = {n: _with_places(features.coders[n], codings[n], cache) for n, cache in caches.items()}
        self._kept = codings, statistics, caches, placed  # for their addresses
        place = {column: number for number, column in enumerate(features.columns)}
        self._one_hot, self._bags = len(features.sparse) - len(features.bag_features), features.bag_features
        self._coded, self._others, columns = np.zeros(len(features.coded), _CODED), [], list[int]()
        for number, feature in enumerate(features.coded):
            span = len(columns), len(columns) + len(feature.columns)
            columns += [place[column] for column in feature.columns]
            cache = caches.get(feature.coder) if feature.is_bag else None
            coding = placed[feature.coder] if cache else codings[feature.coder]
            rewriting = cache.addresses if cache else (0, 0, 0)
            self._coded[number] = (*_describe(features, feature, coding, span), *rewriting)
            if self._coded[number]["kind"] == _OTHER:
                self._others.append((number, columns[-1], codings[feature.coder]))
        self._rewriting_room = 2 if caches else 0  # of scratch, for each id
        self._columns = np.array(columns, np.int64)
        dense = [
            (
                place[f.column],
                f.log,
                np.nan if f.fill is None else f.fill,
                *f.bounds,
                f.shift,
                f.spread,
                f.null,
                f.limit,
            )
            for f in features.dense
        ]
        self._dense = np.array(dense, _DENSE)
        self._statistics = np.array([(n, address(by_id)) for n, by_id in statistics], np.int64).reshape(-1, 2)

    def encode(self, values: Unpacked) -> Inputs:
        """A value that all rows share is encoded once. If it is a bag, the inputs hold only that one bag."""
        ids = np.empty((len(self._coded), values.numbers.shape[1]), np.int32)
        for number, column, coding in self._others:
            ids[number] = coding.of_numbers(values.numbers[column, : values.counts[column]])
        counts, _, numbers, spans, items, text = values
        scratch = np.empty(2 * max(ids.shape[1], _BAG_PIECE) + self._rewriting_room * len(items), np.int64)
        indices, offsets = _code(
            self._coded, self._columns, counts, numbers, spans, items, text, ids, scratch
        )
        dense, one_hot = _stack(self._dense, self._statistics, counts, numbers, ids, self._one_hot)
        bags = []
        for row, feature in enumerate(self._bags):
            some = offsets[row, : counts[self._columns[self._coded[feature]["columns"][0]]] + 1]
            bags.append(Bags(indices[some[0] : some[-1]], some - some[0]))
        return Inputs(dense, one_hot, tuple(bags))


def _with_places(coder: Coder, coding: Coding, cache: Clusters) -> Coding:
    """Beside its row in the vocabulary, a value's place costs no wait for memory of its own."""
    if not isinstance(coder, Vocabulary):
        return coding
    slots, *others = coding.arrays
    return coding._replace(
        arrays=(np.stack([slots, cache.places[coder.first_known + slots]], axis=1), *others)
    )


def _describe(
    features: FittedFeatures, feature: SparseFeature, coding: Coding, columns: tuple[int, int]
) -> tuple[object, ...]:
    coder = features.coders[feature.coder]
    buckets = coder.unknown_buckets if isinstance(coder, Vocabulary) else coder.rows - FIRST
    size = len(coding.arrays[0]) if coding.arrays else 0
    step = coding.arrays[0].ndim if coding.arrays else 0  # a slot with a place is two numbers
    arrays = [*map(address, coding.arrays), 0, 0, 0][:3]
    kept = feature.first or 0, feature.last or 0
    return (
        _KINDS.get(type(coder), _OTHER),
        feature.is_bag,
        *kept,
        coding.null,
        buckets,
        size,
        step,
        columns,
        arrays,
    )


@numba.njit(inline="always")
def _look_up(feature: np.void, text: np.ndarray, start: int, stop: int, hashed: int) -> tuple[int, Any]:
    """The id, and its place in the feature's cache. A cached vocabulary's slots hold both."""
    if feature["kind"] == _VOCABULARY:
        slots, offsets = pointer(feature["arrays"][0], np.int32), pointer(feature["arrays"][1], np.int64)
        data, step = pointer(feature["arrays"][2], np.uint8), feature["step"]
        slot = find_slot(text, start, stop, hashed, data, offsets, slots, feature["size"], step)
        if slots[slot] != ABSENT:
            return int(FIRST + feature["buckets"] + slots[slot]), np.int64(slots[slot + step - 1])
        return int(FIRST + hashed % feature["buckets"]), ALONE
    found = FIRST + (
        code_of(text, start, stop) if feature["kind"] == _CODES else int(hashed % feature["buckets"])
    )
    return found, np.int64(pointer(feature["places"], np.int32)[found]) if feature["places"] else ALONE


@numba.njit(inline="always")
def _fetch_entries(feature: np.void, hashes: np.ndarray, count: int, rows: np.ndarray) -> None:
    """A lookup is three reads, each waiting for the last. Taken in steps for all rows, waits overlap."""
    slots, offsets = pointer(feature["arrays"][0], np.int32), pointer(feature["arrays"][1], np.int64)
    for at in range(count):
        rows[at] = max(
            slots[np.int64(np.uint64(hashes[at]) % np.uint64(feature["size"])) * feature["step"]], 0
        )
    for at in range(count):
        prefetch(feature["arrays"][2] + offsets[rows[at]])


@numba.njit(inline="always")
def _code_bag(
    feature: np.void,
    text: np.ndarray,
    items: np.ndarray,
    start: int,
    stop: int,
    out: int,
    room: int,
    size: int,
) -> None:
    """Writes one bag's ids at the address `out`, rewritten if it has a cache.

    The scratch at `room` has `size` bytes for hashes, as many for entries, and the rest for rewriting.
    """
    ids, hashes, entries = pointer(out, np.int32), pointer(room, np.int64), pointer(room + size, np.int64)
    places, masks = pointer(room + 2 * size, np.int32), feature["masks"]
    for piece in range(start, stop, _BAG_PIECE):
        length = min(stop - piece, _BAG_PIECE)
        for at in range(length):
            hashes[at] = hash_span(text, items[piece + at, 0], items[piece + at, 1])
        if feature["kind"] == _VOCABULARY:
            _fetch_entries(feature, hashes, length, entries)
        for at in range(length):
            own = piece - start + at
            ids[own], place = _look_up(feature, text, items[piece + at, 0], items[piece + at, 1], hashes[at])
            if masks:
                places[own] = place
                prefetch(masks + (place >> 3))
    if masks:
        reads = rewrite_bag(out, stop - start, out, (0, masks, feature["rows"]), room + 2 * size, 0)
        for at in range(reads, stop - start):
            ids[at] = PADDING


@numba.njit(cache=True)
def _code(
    features: np.ndarray,
    columns: np.ndarray,
    counts: np.ndarray,
    numbers: np.ndarray,
    spans: np.ndarray,
    items: np.ndarray,
    texts: np.ndarray,
    ids: np.ndarray,
    scratch: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Fills `ids` [features, rows]. Returns the ids of all bags, and each bag feature's offsets in them."""
    rows, bag, written = ids.shape[1], 0, 0
    indices, offsets = (
        np.empty(len(items), np.int32),
        np.empty((features["is_bag"].sum(), rows + 1), np.int64),
    )
    joined = np.empty(256, np.uint8)
    room, size = np.int64(scratch.ctypes.data), 8 * max(rows, _BAG_PIECE)
    hashes, entries = pointer(room, np.int64), pointer(room + size, np.int64)
    text = pointer(texts.ctypes.data, np.uint8)  # Numba counts no references to a pointer
    for number in range(len(features)):
        feature = features[number]
        first, last = feature["columns"][0], feature["columns"][1]
        column, count = columns[first], 0
        for part in range(first, last):
            count = max(count, counts[columns[part]])
        if feature["is_bag"]:
            offsets[bag, 0] = written
            for row in range(count):
                start, stop = spans[column, row, 0], spans[column, row, 1]
                start = max(start, stop - feature["last"]) if feature["last"] else start
                stop = min(stop, start + feature["first"]) if feature["first"] else stop
                out = np.int64(indices.ctypes.data) + 4 * written
                _code_bag(feature, text, items, start, stop, out, room, size)
                written += stop - start
                offsets[bag, row + 1] = written
            bag += 1
        elif feature["kind"] == _BUCKETS:
            edges = pointer(feature["arrays"][0], np.float32)
            for row in range(count):
                value, low, left = np.float32(numbers[column, row]), 0, feature["size"]
                while left > 1:  # a search with no branch to mispredict
                    low, left = (
                        low + (left >> 1) * (edges[low + (left >> 1) - 1] <= value),
                        left - (left >> 1),
                    )
                low += left > 0 and edges[low] <= value
                ids[number, row] = feature["null"] if value != value else FIRST + low
        elif last - first > 1:
            for row in range(count):
                end = 0
                for part in range(first, last):
                    own = min(row, counts[columns[part]] - 1)
                    start, stop = spans[columns[part], own, 0], spans[columns[part], own, 1]
                    if end + stop - start >= len(joined):
                        joined = np.concatenate((joined, np.empty(end + stop - start + 1, np.uint8)))
                    for at in range(start, stop):
                        joined[end + at - start] = text[at]
                    end += stop - start + 1
                    joined[end - 1] = _SEPARATOR
                ids[number, row] = _look_up(feature, joined, 0, end - 1, hash_span(joined, 0, end - 1))[0]
        elif feature["kind"] != _OTHER:
            for row in range(count):
                hashes[row] = hash_span(text, spans[column, row, 0], spans[column, row, 1])
            if feature["kind"] == _VOCABULARY:
                _fetch_entries(feature, hashes, count, entries)
            for row in range(count):
                start, stop = spans[column, row, 0], spans[column, row, 1]
                is_null = start == stop
                ids[number, row] = (
                    feature["null"] if is_null else _look_up(feature, text, start, stop, hashes[row])[0]
                )
        for row in range(count, rows):
            ids[number, row] = ids[number, 0]
    return indices, offsets


@numba.njit(cache=True)
def _stack(
    features: np.ndarray,
    statistics: np.ndarray,
    counts: np.ndarray,
    numbers: np.ndarray,
    ids: np.ndarray,
    one_hot: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The dense inputs, scaled as `DenseFeature.many` scales them, and the one-hot ids by row."""
    rows = ids.shape[1]
    dense = np.empty((rows, len(features) + len(statistics)), np.float32)
    for number in range(len(features)):
        feature, scaled = features[number], 0.0
        for row in range(rows):
            if row < counts[feature["column"]]:
                value = numbers[feature["column"], row]
                value, scaled = feature["fill"] if value != value else value, feature["null"]
                if value == value:
                    value = min(max(value, feature["low"]), feature["high"])
                    value = math.copysign(math.log1p(abs(value)), value) if feature["log"] else value
                    value = (value - feature["shift"]) / feature["spread"]
                    scaled = min(max(value, -feature["limit"]), feature["limit"])
            dense[row, number] = scaled
    for number in range(len(statistics)):
        by_id = pointer(statistics[number, 1], np.float32)
        for row in range(rows):
            dense[row, len(features) + number] = by_id[ids[statistics[number, 0], row]]
    return dense, np.ascontiguousarray(ids[:one_hot].T)
