"""The encoder's operators for a request, in one compiled call. Tests hold them to those for tables."""

from collections.abc import Mapping, Sequence

import numpy as np

from ctrflow.cache.clusters import Clusters, rewrite_bag
from ctrflow.data.storage.hashing import hash_span
from ctrflow.data.storage.keyed_table import ABSENT, find_rows
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.encoder.unpacking import Unpacked, code_of
from ctrflow.features.operators import Buckets, Codes, Hashing, Vocabulary
from ctrflow.features.operators.coder import FIRST, PADDING, Coding
from ctrflow.features.operators.scaling import SCALER, scale_value
from ctrflow.features.state import CROSS_SEPARATOR, FittedFeatures, SparseFeature
from ctrflow.jit import jit
from ctrflow.pointers import address, pointer, prefetch

# Any other coder must read one column of numbers. Its own `many` gives the ids.
_VOCABULARY, _HASHING, _CODES, _BUCKETS, _OTHER = range(5)
_KINDS = {Vocabulary: _VOCABULARY, Hashing: _HASHING, Codes: _CODES, Buckets: _BUCKETS}
_SEPARATOR = ord(CROSS_SEPARATOR)

_CODED = np.dtype(
    [(name, np.int64) for name in ("kind", "is_bag", "first", "last", "null", "buckets", "size")]
    + [("columns", np.int64, 2), ("arrays", np.int64, 3)]
    + [(name, np.int64) for name in ("places", "masks", "rows")]  # of its cache, or zeros
)
_RUN = 512  # ids of short bags that are looked up together, so that their waits for memory overlap
_JOINED_BYTES = 4096  # of a cross, likewise


class CompiledEncoder:
    def __init__(
        self,
        features: FittedFeatures,
        codings: Sequence[Coding],
        statistics: Sequence[tuple[int, np.ndarray]],
        caches: Mapping[int, Clusters],
    ) -> None:
        """`statistics` pairs a coded feature's number with its value for each id."""
        self._kept = codings, statistics, caches  # for their addresses
        place = {column: number for number, column in enumerate(features.columns)}
        self._one_hot, self._bags = len(features.sparse) - len(features.bag_features), features.bag_features
        self._coded, self._others, columns = np.zeros(len(features.coded), _CODED), [], list[int]()
        for number, feature in enumerate(features.coded):
            span = len(columns), len(columns) + len(feature.columns)
            columns += [place[column] for column in feature.columns]
            cache = caches.get(feature.coder) if feature.is_bag else None
            coding, rewriting = codings[feature.coder], cache.addresses if cache else (0, 0, 0)
            self._coded[number] = (*_describe(features, feature, coding, span), *rewriting)
            if self._coded[number]["kind"] == _OTHER:
                self._others.append((number, columns[-1], codings[feature.coder]))
        self._columns = np.array(columns, np.int64)
        self._scalers = np.array([feature.scaler for feature in features.dense], SCALER)
        self._dense_width = features.dense_width
        self._statistics = np.array([(n, address(by_id)) for n, by_id in statistics], np.int64).reshape(-1, 2)

    def encode(self, values: Unpacked) -> Inputs:
        """A value that all rows share is encoded once. If it is a bag, the inputs hold only that one bag.

        The vectors' columns of `dense` are left for the caller to fill.
        """
        ids = np.empty((len(self._coded), values.numbers.shape[1]), np.int32)
        for number, column, coding in self._others:
            ids[number] = coding.of_numbers(values.numbers[column, : values.counts[column]])
        counts, _, numbers, spans, items, text, _ = values
        scratch = np.empty(max(3 * ids.shape[1], len(items)), np.int64)  # room for a cross, or for bags
        indices, offsets = _code(
            self._coded, self._columns, counts, numbers, spans, items, text, ids, scratch
        )
        dense, one_hot = _stack(
            self._scalers, self._statistics, counts, numbers, ids, self._dense_width, self._one_hot
        )
        bags = []
        for row, feature in enumerate(self._bags):
            some = offsets[row, : counts[self._columns[self._coded[feature]["columns"][0]]] + 1]
            bags.append(Bags(indices[some[0] : some[-1]], some - some[0]))
        return Inputs(dense, one_hot, tuple(bags))


def _describe(
    features: FittedFeatures, feature: SparseFeature, coding: Coding, columns: tuple[int, int]
) -> tuple[object, ...]:
    coder = features.coders[feature.coder]
    buckets = coder.unknown_buckets if isinstance(coder, Vocabulary) else coder.rows - FIRST
    size = len(coding.arrays[0]) if coding.arrays else 0
    arrays = [*map(address, coding.arrays), 0, 0, 0][:3]
    kept = feature.first or 0, feature.last or 0
    return _KINDS.get(type(coder), _OTHER), feature.is_bag, *kept, coding.null, buckets, size, columns, arrays


@jit
def _look_up(feature: np.void, text: int, spans_at: int, count: int, out: int, room: int) -> None:
    """Writes the ids of `count` pairs of places in the text. It needs four bytes of `room` for each.

    A cached feature's places and masks are fetched meanwhile, so that rewriting waits for neither.
    """
    ids, hashes, spans = pointer(out, np.int32), pointer(room, np.uint32), pointer(spans_at, np.int64)
    buckets, places = feature["buckets"], feature["places"]
    if feature["kind"] == _VOCABULARY:
        index = feature["arrays"][0], feature["arrays"][1], feature["arrays"][2], feature["size"]
        known_places = places + 4 * (FIRST + buckets) if places else 0
        find_rows(index, text, spans_at, 2, count, out, room, known_places)
        for at in range(count):
            ids[at] = FIRST + (hashes[at] % buckets if ids[at] == ABSENT else buckets + ids[at])
    else:
        for at in range(count):
            start, stop = spans[2 * at], spans[2 * at + 1]
            if feature["kind"] == _CODES:
                ids[at] = FIRST + code_of(pointer(text, np.uint8), start, stop)
            else:
                ids[at] = FIRST + hash_span(text + start, text + stop) % buckets
            if places:
                prefetch(places + 4 * ids[at])
    for at in range(count if places else 0):
        prefetch(feature["masks"] + (pointer(places, np.int32)[ids[at]] >> 3))


@jit
def _code_bags(
    feature: np.void, text: int, items: int, spans: np.ndarray, offsets: np.ndarray, out: int, room: int
) -> None:
    """Writes the ids of the bags that span these `items` from `offsets[0]` on, and fills the later offsets.

    Neighbours are looked up as one run, unless ids between them are cut off. A run needs eight bytes of
    `room` for each id.
    """
    cache, done, run_start, run_stop = (feature["places"], feature["masks"], feature["rows"]), 0, 0, 0
    for row in range(len(spans) + 1):
        start, stop = (spans[row, 0], spans[row, 1]) if row < len(spans) else (-1, -1)  # which ends any run
        start = max(start, stop - feature["last"]) if feature["last"] else start
        stop = min(stop, start + feature["first"]) if feature["first"] else stop
        if start != run_stop or run_stop - run_start >= _RUN:
            run = items + 16 * run_start
            _look_up(feature, text, run, run_stop - run_start, out + 4 * offsets[done], room)
            for bag in range(done, row if feature["places"] else 0):
                own, count = out + 4 * offsets[bag], offsets[bag + 1] - offsets[bag]
                for at in range(rewrite_bag(own, count, own, cache, room, 0), count):
                    pointer(own, np.int32)[at] = PADDING
            done, run_start = row, start
        if row < len(spans):
            run_stop, offsets[row + 1] = stop, offsets[row] + stop - start


@jit
def _code_cross(
    feature: np.void,
    text: int,
    parts: np.ndarray,
    counts: np.ndarray,
    spans: np.ndarray,
    rows: int,
    out: int,
    room: int,
) -> np.ndarray:
    """Joins the columns `parts` for a few rows at a time, each of which needs 20 bytes of `room`.

    The joined text is returned only so that Numba keeps it while it is read by its address.
    """
    joined, pairs, source = np.empty(256, np.uint8), pointer(room, np.int64), pointer(text, np.uint8)
    done = end = 0
    for row in range(rows):
        pairs[2 * (row - done)] = end
        for column in parts:
            own = min(row, counts[column] - 1)
            start, stop = spans[column, own, 0], spans[column, own, 1]
            if end + stop - start >= len(joined):
                joined = np.concatenate((joined, np.empty(end + stop - start + 1, np.uint8)))
            for at in range(start, stop):
                joined[end + at - start] = source[at]
            end += stop - start + 1
            joined[end - 1] = _SEPARATOR
        pairs[2 * (row - done) + 1], count = end - 1, row + 1 - done
        if end >= _JOINED_BYTES or row == rows - 1:
            _look_up(feature, np.int64(joined.ctypes.data), room, count, out + 4 * done, room + 16 * count)
            done, end = row + 1, 0
    return joined


@jit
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
    room, text = np.int64(scratch.ctypes.data), np.int64(texts.ctypes.data)
    for number in range(len(features)):
        feature = features[number]
        first, last = feature["columns"][0], feature["columns"][1]
        column, count, own_ids = columns[first], 0, np.int64(ids.ctypes.data) + 4 * number * rows
        for part in range(first, last):
            count = max(count, counts[columns[part]])
        if feature["is_bag"]:
            offsets[bag, 0] = written
            items_at, out = np.int64(items.ctypes.data), np.int64(indices.ctypes.data)
            _code_bags(feature, text, items_at, spans[column, :count], offsets[bag], out, room)
            bag, written = bag + 1, offsets[bag, count]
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
            _code_cross(feature, text, columns[first:last], counts, spans, count, own_ids, room)
        elif feature["kind"] != _OTHER:
            own_spans = np.int64(spans.ctypes.data) + column * spans.strides[0]
            _look_up(feature, text, own_spans, count, own_ids, room)
            for row in range(count):
                if spans[column, row, 0] == spans[column, row, 1]:
                    ids[number, row] = feature["null"]
        for row in range(count, rows):
            ids[number, row] = ids[number, 0]
    return indices, offsets


@jit
def _stack(
    scalers: np.ndarray,
    statistics: np.ndarray,
    counts: np.ndarray,
    numbers: np.ndarray,
    ids: np.ndarray,
    width: int,
    one_hot: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The dense inputs [rows, width], and the one-hot ids by row.

    The dense columns come first in `numbers`.
    """
    rows = ids.shape[1]
    dense = np.empty((rows, width), np.float32)
    for column in range(len(scalers)):
        scaler, scaled = scalers[column], 0.0
        for row in range(rows):
            if row < counts[column]:
                scaled = scale_value(scaler, numbers[column, row])
            dense[row, column] = scaled
    for number in range(len(statistics)):
        by_id = pointer(statistics[number, 1], np.float32)
        for row in range(rows):
            dense[row, len(scalers) + number] = by_id[ids[statistics[number, 0], row]]
    return dense, np.ascontiguousarray(ids[:one_hot].T)
