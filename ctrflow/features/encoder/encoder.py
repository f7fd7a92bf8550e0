"""The one encoder, from checked rows to model inputs. Evaluation, batch scoring and serving all use it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.cache.clusters import Clusters
from ctrflow.data.storage.dictionaries import positions, whole
from ctrflow.features.encoder.compiled import CompiledEncoder
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.encoder.unpacking import Unpacked
from ctrflow.features.operators.coder import PADDING, Coding
from ctrflow.features.state import FittedFeatures, Values, coder_stem, statistic_path


class Encoder:
    """Applies fitted features to checked rows: `encode` for tables, and `encode_request` for requests.

    The NVTabular engine overrides `_scale` and `_code` to run them in workflows.
    """

    def __init__(self, folder: Path, caches: Mapping[int, Clusters] = {}) -> None:
        """`folder` holds the fitted state, and `caches` has the partial-sum caches in use, by coder.

        A bag whose coder has a cache is rewritten to read partial sums. The bag keeps its length, and ends in
        one PADDING for each read that is saved.
        """
        self._caches = caches
        self.features = features = FittedFeatures.read(folder)
        self._coded = features.coded
        self._one_hot = len(features.sparse) - len(features.bag_features)
        self._codings = [coder.load(coder_stem(folder, n)) for n, coder in enumerate(features.coders)]
        # For each statistic: its feature's index in `features.coded`, and its [ids] float32 values.
        self._statistics = [
            (
                self._coded.index(statistic.feature),
                np.asarray(np.load(statistic_path(folder, n), mmap_mode="r")),
            )
            for n, statistic in enumerate(features.statistics)
        ]
        self._vectors = [(feature.column.key, feature.scaler()) for feature in features.vectors]
        self._compiled = CompiledEncoder(features, self._codings, self._statistics, caches)

    def encode(
        self,
        table: pa.Table,
        replace: Mapping[int, Callable[[np.ndarray], np.ndarray]] = {},
        mask: Callable[[Sequence[np.ndarray]], None] | None = None,
    ) -> Inputs:
        """Returns the model inputs for a checked table.

        `replace` and `mask` are for training rows. `mask` changes the ids of the coded features in place,
        before their statistics are looked up. `replace` maps a statistic's index to a function from ids to
        values, which is used in place of the stored values.
        """
        values = [feature.values(table) for feature in self._coded]
        ids = self._code(values)
        if mask:
            mask(ids)
        statistics = [
            replace.get(number, by_id.take)(ids[feature])
            for number, (feature, by_id) in enumerate(self._statistics)
        ]
        bags = [
            Bags(some, offsets) for some, (_, offsets) in zip(ids, values, strict=True) if offsets is not None
        ]
        vectors = [scaler.many(whole(table[key])) for key, scaler in self._vectors]
        dense = [*self._scale(table), *statistics, *vectors]
        return Inputs.stack(len(table), dense, ids[: self._one_hot], self.rewritten(bags))

    def rewritten(self, bags: Sequence[Bags]) -> tuple[Bags, ...]:
        """Rewrites the bags that have a cache, in place, and returns all.

        `bags` has one for each bag feature.
        """
        for feature, some in zip(self.features.bag_features, bags, strict=True):
            if cache := self._caches.get(self.features.sparse[feature].coder):
                cache.rewrite_in_place(*some, PADDING)
        return tuple(bags)

    def encode_request(self, values: Unpacked) -> Inputs:
        """Returns the model inputs for a request's checked values.

        The result is what `encode` gives, except that a bag which all rows share is held only once. One
        compiled pass does the work, which saves the cost of an array for each column and step.
        """
        inputs = self._compiled.encode(values)
        if self._vectors:
            targets = self.features.vector_columns(inputs.dense)
            for target, (_, scaler), cells in zip(targets, self._vectors, values.vectors, strict=True):
                target[:] = scaler.many(cells)  # a single vector fills every row
        return inputs

    def _scale(self, table: pa.Table) -> list[np.ndarray]:
        """Returns the [rows] float64 scaled values of each dense feature."""
        return [feature.many(table[feature.column.key].to_numpy()) for feature in self.features.dense]

    def _code(self, values: Sequence[Values]) -> list[np.ndarray]:
        """Returns the int32 ids of each of `features.coded`."""
        return [
            code(some.cells, self._codings[feature.coder])
            for feature, some in zip(self._coded, values, strict=True)
        ]


def code(cells: pa.Array, coding: Coding) -> np.ndarray:
    """Returns the int32 id of each cell.

    The coder is applied once to each distinct value, and never to null.
    """
    distinct = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
    return np.append(coding.many(distinct.dictionary), coding.null).astype(np.int32).take(positions(distinct))
