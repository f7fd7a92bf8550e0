"""The one encoder, from checked rows to model inputs. Evaluation, batch scoring and serving all use it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.data.dictionaries import positions
from ctrflow.features.inputs import Bags, Inputs
from ctrflow.features.operators.coder import Coding
from ctrflow.features.state import (
    CROSS_SEPARATOR,
    FittedFeatures,
    SparseFeature,
    Values,
    coder_stem,
    statistic_path,
)


class Encoder:
    """An engine's encoder replaces `_scale` and `_code` with its own library's operators."""

    def __init__(self, folder: Path) -> None:
        self.features = features = FittedFeatures.read(folder)
        self._coded = features.coded
        self._one_hot = len(features.sparse) - len(features.bag_features)
        self._codings = [coder.load(coder_stem(folder, n)) for n, coder in enumerate(features.coders)]
        self._statistics = [
            (
                self._coded.index(statistic.feature),
                np.asarray(np.load(statistic_path(folder, n), mmap_mode="r")),
            )
            for n, statistic in enumerate(features.statistics)
        ]
        self._dense_steps = [(feature.column.key, feature.load_one()) for feature in features.dense]
        self._id_steps = [_record_step(feature, self._codings[feature.coder]) for feature in self._coded]

    def encode(
        self, table: pa.Table, replace: Mapping[int, Callable[[np.ndarray], np.ndarray]] = {}
    ) -> Inputs:
        """`replace` gives other values to some statistics, from the ids. Training rows need that."""
        values = [feature.values(table) for feature in self._coded]
        ids = self._code(values)
        statistics = [
            replace.get(number, by_id.take)(ids[feature])
            for number, (feature, by_id) in enumerate(self._statistics)
        ]
        bags = [
            Bags(some, offsets) for some, (_, offsets) in zip(ids, values, strict=True) if offsets is not None
        ]
        return Inputs.stack(len(table), [*self._scale(table), *statistics], ids[: self._one_hot], bags)

    def encode_records(self, records: Sequence[Mapping[str, Any]]) -> Inputs:
        """The same inputs from checked records, in plain Python, which for a few rows is far quicker."""
        ids = [[step(record) for step in self._id_steps] for record in records]
        dense = [
            [scale(record[key]) for key, scale in self._dense_steps]
            + [by_id[row[feature]] for feature, by_id in self._statistics]
            for record, row in zip(records, ids, strict=True)
        ]
        bags = (
            Bags.from_lengths(
                np.array([item for row in ids for item in row[feature]], np.int32),
                np.array([len(row[feature]) for row in ids]),
            )
            for feature in range(self._one_hot, len(self.features.sparse))
        )
        one_hot = np.array([row[: self._one_hot] for row in ids], np.int32)
        return Inputs(np.array(dense, np.float32), one_hot, tuple(bags))

    def _scale(self, table: pa.Table) -> list[np.ndarray]:
        return [feature.many(table[feature.column.key].to_numpy()) for feature in self.features.dense]

    def _code(self, values: Sequence[Values]) -> list[np.ndarray]:
        """The int32 ids of each coded feature."""
        return [
            code(some.cells, self._codings[feature.coder])
            for feature, some in zip(self._coded, values, strict=True)
        ]


def code(cells: pa.Array, coding: Coding) -> np.ndarray:
    """`coding.many` sees each distinct value once, and no null."""
    distinct = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
    return np.append(coding.many(distinct.dictionary), coding.null).astype(np.int32).take(positions(distinct))


def _record_step(feature: SparseFeature, coding: Coding) -> Callable[[Mapping[str, Any]], Any]:
    keys = [column.key for column in feature.columns]
    key, one, null = keys[0], coding.one, coding.null
    if feature.is_cross:
        return lambda record: one(CROSS_SEPARATOR.join([record[key] or "" for key in keys]))
    if feature.is_bag:
        kept = slice(-feature.last if feature.last else None, feature.first)
        return lambda record: [one(item) for item in record[key][kept]]
    return lambda record: null if (value := record[key]) is None else one(value)
