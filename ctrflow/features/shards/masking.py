"""Masking a few cells of the training rows, so that the model learns what unknown and missing values mean.

A served model meets new ids and missing values even if its training rows had none, and would score them with
embeddings that were never trained. The masks go into the training shards, so every way of training sees them.
Which cells are masked depends on the rows' positions and ids, and never on their labels.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.keyed_table import KeyedTable
from ctrflow.data.storage.partitions import read_table
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column
from ctrflow.features.fitting.vocabulary_stats import nulls_path
from ctrflow.features.operators import Buckets, Vocabulary
from ctrflow.features.operators.coder import FIRST, NULL
from ctrflow.features.state import FittedFeatures, SparseFeature, coder_stem

# The unknown and the null embedding each get this share of a partition's cells, but at most FEW_CELLS.
FEW_SHARE, FEW_CELLS = 0.01, 200
MAX_UNKNOWN_SHARE = 0.1  # masks make at most this share of a column's cells unknown
MAX_CHANCE = 0.25  # the highest chance that a cell is masked, so that a rare id keeps most of its rows
# A column with this many real nulls gets no masked ones, which would dilute what the real ones mean.
ENOUGH_NULLS = 30
BLOCK_CELLS = 1 << 20  # the ids of long bags are masked this many at a time, which bounds memory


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
    for table in map(read_table, partitions):
        nulls += [_count_nulls(table, column) for column in features.columns]
    np.save(nulls_path(stats), nulls)
    with_null_embedding = {
        column
        for feature in features.coded
        if not isinstance(coder := features.coders[feature.coder], Buckets) or coder.null == NULL
        for column in feature.columns
    }
    return tuple(
        column
        for column, count in zip(features.columns, nulls, strict=True)
        if count < ENOUGH_NULLS and column in with_null_embedding
    )


class Masker:
    """Masks one partition of the training rows.

    `state` is the folder of the fitted features. `start` is the position of the partition's first row among
    all training rows, and seeds the choice of cells.
    """

    def __init__(self, features: FittedFeatures, state: Path, start: int) -> None:
        self._features, self._state = features, state
        self._random = np.random.default_rng(start)

    def with_nulls(self, table: pa.Table, columns: Sequence[Column]) -> pa.Table:
        """Returns the checked rows with a few cells of each of these columns set to null."""
        rows = len(table)
        for column in columns:
            lacking = _few(rows) - _count_nulls(table, column)
            is_masked = self._random.random(rows) * rows < lacking
            cells = table[column.key].take(pa.array(np.arange(rows), mask=is_masked))
            table = table.set_column(table.column_names.index(column.key), column.key, cells)
        return table

    def make_unknown(self, ids: Sequence[np.ndarray]) -> None:
        """Turns a few known ids into unknown ones, in place.

        `ids` has an int32 array for each of `FittedFeatures.coded`.
        """
        coded = dict(zip(self._features.coded, ids, strict=True))
        masked: dict[Column, np.ndarray] = {}
        for feature in sorted(coded, key=lambda feature: feature.is_cross):
            coder, feature_ids = self._features.coders[feature.coder], coded[feature]
            # An unknown value may fall in any unknown bucket, or under hashing in any bucket at all.
            stop = coder.unknown.stop or coder.rows
            if feature.is_cross:  # a cross of a new value is new too
                for positions in (masked[column] for column in feature.columns if column in masked):
                    feature_ids[positions] = self._random.integers(FIRST, stop, len(positions))
            if isinstance(coder, Vocabulary):
                starts = range(0, max(len(feature_ids), 1), BLOCK_CELLS)
                positions = np.concatenate(
                    [at + self._choose(feature, coder, feature_ids[at : at + BLOCK_CELLS]) for at in starts]
                )
                feature_ids[positions] = self._random.integers(FIRST, stop, len(positions))
                if not feature.is_cross:
                    masked[feature.columns[0]] = positions

    def _choose(self, feature: SparseFeature, vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
        """Returns the positions in `ids` that are to be masked.

        Every id was new once, so the aim is one unknown cell for each known id, and each id is as likely to
        give a cell as any other. Cells that are unknown already count towards that aim. Such cells are the
        best examples of new ids, and a column with a long tail has so many that none of its cells is masked.
        """
        known = np.flatnonzero(ids >= vocabulary.first_known)
        if not len(known):
            return known
        counts = KeyedTable(coder_stem(self._state, feature.coder)).table["count"].to_numpy()
        weights = 1 / counts[ids[known] - vocabulary.first_known]
        # The counts of a shared vocabulary are its leading column's, which trains the shared table.
        one_for_each_id = min(weights.sum(), MAX_UNKNOWN_SHARE * len(ids)) if feature.leads else 0
        lacking = max(one_for_each_id, _few(len(ids))) - (np.count_nonzero(ids >= FIRST) - len(known))
        if lacking <= 0:
            return known[:0]
        chances = np.minimum(weights * (lacking / weights.sum()), MAX_CHANCE)
        return known[self._random.random(len(known)) < chances]


def _few(cells: int) -> float:
    """Returns how many of these cells should be null, or unknown, at the least."""
    return min(FEW_SHARE * cells, FEW_CELLS)


def _count_nulls(table: pa.Table, column: Column) -> int:
    return int(np.count_nonzero(type_of(column).is_missing(whole(table[column.key]))))
