"""Masking a few cells of the training rows, so that the model learns what unknown and missing values mean.

A served model meets new ids and missing values even if its training rows had none, and would score them with
embeddings that were never trained. The masks go into the training shards, so every way of training sees them.
Which cells are masked depends on the rows' positions, times and ids, and never on their labels.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import pairwise
from operator import or_
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.keyed_table import KeyedTable
from ctrflow.data.storage.partitions import read_narrowed
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column
from ctrflow.features.devices.base import Array, Device, Values
from ctrflow.features.fitting.vocabulary_stats import nulls_path
from ctrflow.features.operators import Buckets, Vocabulary
from ctrflow.features.operators.coder import FIRST, NULL
from ctrflow.features.shards.novelty import Clock, first_steps_path
from ctrflow.features.state import FittedFeatures, SparseFeature, coder_stem
from ctrflow.threads import in_threads

# The unknown and the null embedding each get this share of a partition's cells, but at most FEW_CELLS.
FEW_SHARE, FEW_CELLS = 0.01, 200
MAX_UNKNOWN_SHARE = 0.1  # masks make at most this share of a column's cells unknown
MAX_CHANCE = 0.25  # the highest chance that a cell is masked, so that a rare id keeps most of its rows
# A column with this many real nulls gets no masked ones, which would dilute what the real ones mean.
ENOUGH_NULLS = 30
_DRAW_BITS = 31  # of a random number, and of the chance that it is compared with
_ODD = 0x2545F4914F6CDD1D  # a factor that spreads the bits of an int64


def columns_without_nulls(
    features: FittedFeatures, partitions: Sequence[Path], stats: Path, earlier_stats: Path | None
) -> tuple[Column, ...]:
    """Returns the columns whose null embedding, or whose empty bag, has too few training rows to be learnt.

    `stats` and `earlier_stats` are folders of vocabulary statistics. The nulls of earlier trainings, from
    `earlier_stats`, count too, and the new totals are written to `stats`.
    """
    nulls = np.zeros(len(features.columns), np.int64)
    if earlier_stats and nulls_path(earlier_stats).exists():
        nulls += np.load(nulls_path(earlier_stats))
    columns = features.columns
    for table in in_threads(read_narrowed, partitions, most=4):
        nulls += [_count_nulls(table, column) for column in columns]
    np.save(nulls_path(stats), nulls)
    with_null_embedding = {
        column
        for feature in features.coded
        if not isinstance(coder := features.coders[feature.coder], Buckets) or coder.null == NULL
        # A history must stay as long as its details. The replay empties both in the rows that have no feed.
        if not (feature.is_bag and feature.columns[0].live)
        for column in feature.columns
    }
    return tuple(
        column
        for column, count in zip(features.columns, nulls, strict=True)
        if count < ENOUGH_NULLS and column in with_null_embedding
    )


def with_nulls(table: pa.Table, columns: Sequence[Column], start: int) -> pa.Table:
    """Returns a partition's checked rows with a few cells of each of these columns set to null.

    `start` is the position of its first row among all training rows, and seeds the choice of cells.
    """
    if not columns:
        return table
    random, rows = np.random.default_rng(start), len(table)
    counts = random.binomial(rows, [max(_few(rows) - _count_nulls(table, own), 0) / rows for own in columns])
    masked, valid = (
        random.integers(rows, size=counts.sum()),
        np.full((len(columns), rows // 8 + 1), 255, np.uint8),
    )
    np.bitwise_and.at(
        valid, (np.arange(len(columns)).repeat(counts), masked // 8), ~(1 << masked % 8).astype(np.uint8)
    )
    cells = dict(zip(table.column_names, table.columns, strict=True))
    for column, bits in zip(columns, valid, strict=True):
        cells[column.key] = _where_valid(whole(cells[column.key]), bits)
    return pa.table(cells)


def _where_valid(cells: pa.Array, bits: np.ndarray) -> pa.Array:
    """Returns the cells with a null wherever a bitmap, in Arrow's order, has a 0."""
    if pa.types.is_dictionary(cells.type) and not (cells.null_count or cells.offset):  # which needs no copy
        buffers = [pa.py_buffer(bits), cells.buffers()[1]]
        return pa.DictionaryArray.from_buffers(cells.type, len(cells), buffers, cells.dictionary)
    is_null = np.unpackbits(bits, count=len(cells), bitorder="little") == 0
    return cells.take(pa.array(np.arange(len(cells)), mask=is_null))


def write_chances(
    features: FittedFeatures,
    cells: Mapping[SparseFeature, np.ndarray],
    partitions: int,
    state: Path,
    folder: Path,
) -> None:
    """Writes each id's chance of being masked as unknown to `folder`, for each feature that needs any masks.

    `cells` has how many training cells have each id, and `state` is the folder of the fitted features.

    Every id was new once, so the aim is one unknown cell for each known id, and each id is as likely to give
    a cell as any other. Cells that are unknown already count towards that aim. Such cells are the best
    examples of new ids, and a column with a long tail has so many that none of its cells is masked.
    """
    for number, feature in enumerate(features.coded):
        if not isinstance(vocabulary := features.coders[feature.coder], Vocabulary):
            continue
        by_id, known = cells[feature], slice(vocabulary.first_known, None)
        weights = 1 / KeyedTable(coder_stem(state, feature.coder)).table["count"].to_numpy()
        total, all_weights = by_id.sum(), (by_id[known] * weights).sum()
        # The counts of a shared vocabulary are its leading column's, which trains the shared table.
        one_for_each_id = min(all_weights, MAX_UNKNOWN_SHARE * total) if feature.leads else 0
        lacking = (
            max(one_for_each_id, partitions * _few(total / partitions)) - by_id[vocabulary.unknown].sum()
        )
        if lacking > 0 and all_weights:
            chances = np.zeros(len(by_id), np.int32)
            chances[known] = np.minimum(weights * (lacking / all_weights), MAX_CHANCE) * 2**_DRAW_BITS
            np.save(_chances_path(folder, number), chances)


class UnknownMasker:
    """Turns a few known ids of the training rows into unknown ones, by the chances that are in `folder`.

    With a `clock`, it also masks the ids that were new at a row's time, as `novelty` explains. A cell's
    random number is a hash of its position, so every device masks the same cells.
    """

    def __init__(self, features: FittedFeatures, folder: Path, device: Device, clock: Clock | None) -> None:
        self._features, self._coded, self._device, self._clock = features, features.coded, device, clock
        self._chances, self._first_steps = (
            {
                number: device.lookup(np.load(path, mmap_mode="r"))
                for number in range(len(self._coded))
                if (path := path_of(folder, number)).exists()
            }
            for path_of in (_chances_path, first_steps_path)
        )

    def mask(self, coded: Sequence[Values], bounds: Sequence[int], columns: Mapping[str, Values]) -> None:
        """Masks the ids of each of `FittedFeatures.coded` in place.

        `bounds` are those of their batch, and `columns` has its times if there is a clock.
        """
        by_row, masked = self._noise(bounds, bounds), dict[Column, Array]()
        if clock := self._clock:
            draws = [_draws(by_row, 2 * len(self._coded) + stream) for stream in range(3)]
            known_until = clock.known_until(columns[clock.key].cells, draws, self._device)
        for number, feature in sorted(enumerate(self._coded), key=lambda item: item[1].is_cross):
            (ids, offsets), coder = coded[number], self._features.coders[feature.coder]
            # A cross of a new value is new too.
            chosen = [masked[column] for column in feature.columns if feature.is_cross and column in masked]
            noise, masks = by_row, []
            if number in self._chances:
                if offsets is not None:
                    noise = self._noise(bounds, [int(offsets[bound - bounds[0]]) for bound in bounds])
                masks.append(_draws(noise, 2 * number) < self._chances[number](ids))
            if number in self._first_steps:
                masks.append(self._first_steps[number](ids) > known_until)
            if masks:
                chosen.append(self._device.xp.where(reduce(or_, masks))[0])
                if not feature.is_cross:
                    masked[feature.columns[0]] = chosen[-1]
            # An unknown value may fall in any unknown bucket, or under hashing in any bucket at all.
            buckets = (coder.unknown.stop or coder.rows) - FIRST
            for cells in chosen:
                ids[cells] = self._device.cast(
                    FIRST + _draws(noise[cells], 2 * number + 1) % buckets, "int32"
                )

    def _noise(self, starts: Sequence[int], ends: Sequence[int]) -> Array:
        """Returns an int64 hash for each cell of a batch, from its partition's start and its index in that.

        The cells of partition n lie between `ends[n]` and `ends[n + 1]`.
        """
        pieces = zip(starts, pairwise(ends), strict=False)
        noise = self._device.xp.concatenate(
            [self._device.arange(b - a) + (at << 24) for at, (a, b) in pieces]
        )
        for _ in range(2):
            noise += 1
            noise *= _ODD
            noise ^= noise >> 32 & 0xFFFFFFFF
        return noise


def _draws(noise: Array, stream: int) -> Array:
    """Returns a uniform number of _DRAW_BITS bits for each hash. Each `stream` gives unrelated numbers."""
    factor = pow(_ODD, stream + 1, 1 << 63)
    return noise * factor >> 64 - _DRAW_BITS & (1 << _DRAW_BITS) - 1


def _chances_path(folder: Path, feature: int) -> Path:
    return folder / f"chances-{feature}.npy"


def _few(cells: float) -> float:
    """Returns how many of a partition's cells should be null, or unknown, at the least."""
    return min(FEW_SHARE * cells, FEW_CELLS)


def _count_nulls(table: pa.Table, column: Column) -> int:
    cells = table[column.key]
    if column.role == "multi_hot":  # where an empty bag is missing too
        return int(np.count_nonzero(type_of(column).is_missing(whole(cells))))
    return int(cells.null_count)
