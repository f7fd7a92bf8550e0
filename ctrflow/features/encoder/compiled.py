"""Encoding a request with compiled code. Tests check that the result equals that of `Encoder.encode`.

The input is an `Unpacked`, whose docstring gives the layout. A span is a pair of int64, a start and a stop.
The inner functions take memory addresses as plain integers, since Numba counts references to every array that
one function passes to another.
"""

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

# The kinds of coders. An _OTHER coder must read one column of numbers, and its `Coding.many` gives the ids.
_VOCABULARY, _HASHING, _CODES, _BUCKETS, _OTHER = range(5)
_KINDS = {Vocabulary: _VOCABULARY, Hashing: _HASHING, Codes: _CODES, Buckets: _BUCKETS}
_SEPARATOR = ord(CROSS_SEPARATOR)

# The record that describes one coded feature to compiled code:
#   first, last  how many ids a bag keeps from its start or from its end, or 0 for all
#   null         the id of a null
#   buckets      how many ids the hashes are spread over: a vocabulary's unknown buckets, or all under hashing
#   columns      the span of the feature's columns in `CompiledEncoder._columns`
#   arrays       the addresses of `Coding.arrays`, and `size` is the length of the first array
#   places, masks, rows  `Clusters.addresses` for a bag with a cache, and otherwise zeros
_CODED = np.dtype(
    [(name, np.int64) for name in ("kind", "is_bag", "first", "last", "null", "buckets", "size")]
    + [("columns", np.int64, 2), ("arrays", np.int64, 3)]
    + [(name, np.int64) for name in ("places", "masks", "rows")]
)
# About this many ids of short bags are looked up together, so that their waits for memory overlap.
_RUN = 512
_JOINED_BYTES = 4096  # about this much of a cross's joined text is looked up together, for the same reason


class CompiledEncoder:
    """The fitted features as flat records and addresses, which compiled code applies to a request."""

    def __init__(
        self,
        features: FittedFeatures,
        codings: Sequence[Coding],
        statistics: Sequence[tuple[int, np.ndarray]],
        caches: Mapping[int, Clusters],
    ) -> None:
        """`codings` has one for each coder, and `caches` is by coder too.

        `statistics` pairs a feature's index in `features.coded` with the statistic's [ids] float32 values.
        """
        self._kept = codings, statistics, caches  # keeps alive the arrays whose addresses are stored
        column_index = {column: number for number, column in enumerate(features.columns)}
        self._bags = features.bag_features
        self._one_hot = len(features.sparse) - len(self._bags)
        self._coded = np.zeros(len(features.coded), _CODED)
        self._others: list[tuple[int, int, Coding]] = []  # the feature, column and coding of each _OTHER
        columns: list[int] = []  # the columns of one feature after another
        for number, feature in enumerate(features.coded):
            span = len(columns), len(columns) + len(feature.columns)
            columns += [column_index[column] for column in feature.columns]
            cache = caches.get(feature.coder) if feature.is_plain_bag else None
            coding, rewriting = codings[feature.coder], cache.addresses if cache else (0, 0, 0)
            self._coded[number] = (*_describe(features, feature, coding, span), *rewriting)
            if self._coded[number]["kind"] == _OTHER:
                self._others.append((number, columns[-1], codings[feature.coder]))
        self._columns = np.array(columns, np.int64)
        self._scalers = np.array([feature.scaler for feature in features.dense], SCALER)
        self._dense_width = features.dense_width
        self._statistics = np.array([(n, address(by_id)) for n, by_id in statistics], np.int64).reshape(-1, 2)

    def encode(self, values: Unpacked) -> Inputs:
        """Returns the model inputs. The vectors' columns of `dense` are left for the caller to fill.

        A value that all rows share is encoded once. If that value is a bag, the inputs hold only the one bag.
        """
        ids = np.empty((len(self._coded), values.numbers.shape[1]), np.int32)
        for number, column, coding in self._others:
            ids[number] = coding.of_numbers(values.numbers[column, : values.counts[column]])
        counts, _, numbers, spans, items, text, _ = values
        scratch = np.empty(max(3 * ids.shape[1], len(items)), np.int64)  # enough for a cross, or for bags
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
    """Returns the fields of a feature's _CODED record, up to and including `arrays`."""
    coder = features.coders[feature.coder]
    buckets = coder.unknown_buckets if isinstance(coder, Vocabulary) else coder.rows - FIRST
    size = len(coding.arrays[0]) if coding.arrays else 0
    arrays = [*map(address, coding.arrays), 0, 0, 0][:3]
    kept = feature.first or 0, feature.last or 0
    return _KINDS.get(type(coder), _OTHER), feature.is_bag, *kept, coding.null, buckets, size, columns, arrays


@jit
def _look_up(feature: np.void, text: int, spans_at: int, count: int, out: int, scratch_at: int) -> None:
    """Writes the int32 ids of `count` texts to the address `out`. `feature` is a _CODED record.

    `spans_at` is the address of [count, 2] int64 byte offsets from the address `text`. The scratch memory
    needs four bytes for each text. If the feature has a cache, each id's place and mask in that cache are
    prefetched, so that rewriting waits for neither.
    """
    ids, hashes, spans = pointer(out, np.int32), pointer(scratch_at, np.uint32), pointer(spans_at, np.int64)
    buckets, places = feature["buckets"], feature["places"]
    if feature["kind"] == _VOCABULARY:
        index = feature["arrays"][0], feature["arrays"][1], feature["arrays"][2], feature["size"]
        known_places = places + 4 * (FIRST + buckets) if places else 0
        find_rows(index, text, spans_at, 2, count, out, scratch_at, known_places)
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
    feature: np.void, text: int, items: int, spans: np.ndarray, offsets: np.ndarray, out: int, scratch_at: int
) -> None:
    """Writes the ids of one feature's bags, cut to length, and rewritten if the feature has a cache.

    `text` and `items` are the addresses of those arrays of `Unpacked`, and `spans` [bags, 2] has each bag's
    span in `items`. The int32 ids go to the array at the address `out`, from index `offsets[0]` on, and the
    rest of `offsets` [bags + 1] is filled in.

    Neighbouring bags are looked up as one run, unless ids between them are cut off. The scratch memory needs
    eight bytes for each id of a run.
    """
    cache = feature["places"], feature["masks"], feature["rows"]
    done = run_start = run_stop = 0  # the run begins with the bag `done`, and covers this span of items
    for row in range(len(spans) + 1):
        start, stop = (spans[row, 0], spans[row, 1]) if row < len(spans) else (-1, -1)  # -1 ends the last run
        start = max(start, stop - feature["last"]) if feature["last"] else start
        stop = min(stop, start + feature["first"]) if feature["first"] else stop
        if start != run_stop or run_stop - run_start >= _RUN:
            run = items + 16 * run_start
            _look_up(feature, text, run, run_stop - run_start, out + 4 * offsets[done], scratch_at)
            for bag in range(done, row if feature["places"] else 0):
                bag_at, count = out + 4 * offsets[bag], offsets[bag + 1] - offsets[bag]
                for at in range(rewrite_bag(bag_at, count, bag_at, cache, scratch_at, 0), count):
                    pointer(bag_at, np.int32)[at] = PADDING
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
    scratch_at: int,
) -> np.ndarray:
    """Writes a cross's [rows] int32 ids to the address `out`. `parts` are the indices of its columns.

    `text` is the address of `Unpacked.text`, and `counts` and `spans` are those arrays of `Unpacked`. The
    columns' texts are joined and looked up for a few rows at a time, and the scratch memory needs 20 bytes
    for each of those rows. The joined text is returned only so that Numba keeps it alive while it is read by
    its address.
    """
    joined, pairs, source = np.empty(256, np.uint8), pointer(scratch_at, np.int64), pointer(text, np.uint8)
    done = end = 0
    for row in range(rows):
        pairs[2 * (row - done)] = end
        for column in parts:
            source_row = min(row, counts[column] - 1)
            start, stop = spans[column, source_row, 0], spans[column, source_row, 1]
            if end + stop - start >= len(joined):
                joined = np.concatenate((joined, np.empty(end + stop - start + 1, np.uint8)))
            for at in range(start, stop):
                joined[end + at - start] = source[at]
            end += stop - start + 1
            joined[end - 1] = _SEPARATOR
        pairs[2 * (row - done) + 1] = end - 1
        count = row + 1 - done
        if end >= _JOINED_BYTES or row == rows - 1:
            _look_up(
                feature,
                np.int64(joined.ctypes.data),
                scratch_at,
                count,
                out + 4 * done,
                scratch_at + 16 * count,
            )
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
    """Fills `ids` [coded features, rows] int32 for the features with one id a row, and returns the bags.

    `features` are _CODED records, whose spans point into `columns`. The arrays from `counts` to `texts` are
    those of `Unpacked`. The result is the int32 ids of all bag features in one array, and
    [bag features, rows + 1] int64 offsets into that array.
    """
    rows, bag, written = ids.shape[1], 0, 0
    indices = np.empty(len(items), np.int32)
    offsets = np.empty((features["is_bag"].sum(), rows + 1), np.int64)
    scratch_at, text = np.int64(scratch.ctypes.data), np.int64(texts.ctypes.data)
    for number in range(len(features)):
        feature = features[number]
        first, last = feature["columns"][0], feature["columns"][1]
        column = columns[first]
        ids_at = np.int64(ids.ctypes.data) + 4 * number * rows
        count = 0  # how many values to encode: 1 if all rows share the feature's value
        for part in range(first, last):
            count = max(count, counts[columns[part]])
        if feature["is_bag"]:
            offsets[bag, 0] = written
            items_at, out = np.int64(items.ctypes.data), np.int64(indices.ctypes.data)
            _code_bags(feature, text, items_at, spans[column, :count], offsets[bag], out, scratch_at)
            bag, written = bag + 1, offsets[bag, count]
        elif feature["kind"] == _BUCKETS:
            edges = pointer(feature["arrays"][0], np.float32)
            for row in range(count):
                value, low, left = np.float32(numbers[column, row]), 0, feature["size"]
                while left > 1:  # a binary search with no branch to mispredict
                    half = left >> 1
                    low += half * (edges[low + half - 1] <= value)
                    left -= half
                low += left > 0 and edges[low] <= value
                ids[number, row] = feature["null"] if value != value else FIRST + low
        elif last - first > 1:
            _code_cross(feature, text, columns[first:last], counts, spans, count, ids_at, scratch_at)
        elif feature["kind"] != _OTHER:
            spans_at = np.int64(spans.ctypes.data) + column * spans.strides[0]
            _look_up(feature, text, spans_at, count, ids_at, scratch_at)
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
    """Returns `Inputs.dense` [rows, width] float32 and `Inputs.ids` [rows, one_hot] int32.

    `scalers` has a SCALER for each dense feature, and those features are the first columns of `numbers`.
    `statistics` is [statistics, 2]: a feature's index in `ids` [coded features, rows], and the address of its
    float32 values. The vectors' columns of the result are not written.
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
        by_id, own_ids = pointer(statistics[number, 1], np.float32), ids[statistics[number, 0]]
        target = dense[:, len(scalers) + number]
        for row in range(rows):
            target[row] = by_id[own_ids[row]]
    return dense, np.ascontiguousarray(ids[:one_hot].T)
