"""The one encoder, from checked rows to model inputs. Evaluation, batch scoring and serving all use it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.cache.clusters import Clusters
from ctrflow.data.storage.dictionaries import whole
from ctrflow.features.devices.base import Array, Device, Values
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.encoder.compiled import CompiledEncoder
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.encoder.unpacking import Unpacked
from ctrflow.features.operators.coder import PADDING
from ctrflow.features.operators.scaling import scaled_columns
from ctrflow.features.state import FittedFeatures, coder_stem, column_keys, statistic_path


class Encoder:
    """Applies fitted features to checked rows: `encode` for tables, and `encode_request` for requests.

    The NVTabular engine overrides `scaled` and `_code` to run them in workflows.
    """

    def __init__(self, folder: Path, caches: Mapping[int, Clusters] = {}, device: Device = CPU) -> None:
        """`folder` holds the fitted state, and `caches` has the partial-sum caches in use, by coder.

        A bag whose coder has a cache is rewritten to read partial sums. The bag keeps its length, and ends in
        one PADDING for each read that is saved. On another `device` than the CPU, only `coded` gives ids.
        """
        self._caches, self.device = caches, device
        self.features = features = FittedFeatures.read(folder)
        self._coded, numbers = features.coded, features.coded_numbers
        self.coded_keys = column_keys(self._coded)
        self._one_hot = len(features.sparse) - len(features.bag_features)
        self._codings = [coder.load(coder_stem(folder, n), device) for n, coder in enumerate(features.coders)]
        # For each statistic: its feature's index in `features.coded`, and its [ids] float32 values.
        self._statistics = [
            (
                numbers[statistic.feature],
                np.asarray(np.load(statistic_path(folder, n), mmap_mode="r")),
            )
            for n, statistic in enumerate(features.statistics)
        ]
        self._vectors = [(feature.column.key, feature.scaler()) for feature in features.vectors]
        self._compiled = CompiledEncoder(features, self._codings, self._statistics, caches)

    def encode(self, table: pa.Table) -> Inputs:
        """Returns the model inputs for a checked table."""
        coded = self.coded(self.device.load([table], self.coded_keys))
        statistics = [by_id.take(coded[feature].cells) for feature, by_id in self._statistics]
        bags = [Bags(ids, offsets) for ids, offsets in coded if offsets is not None]
        dense, ids = [*self.scaled(table), *statistics, *self.vectors(table)], coded[: self._one_hot]
        return Inputs.stack(len(table), dense, [own.cells for own in ids], self.rewritten(bags))

    def coded(self, columns: Mapping[str, Values]) -> list[Values]:
        """Returns the int32 ids of each of `features.coded` from the device's columns of `coded_keys`."""
        values = [feature.of_columns(columns, self.device) for feature in self._coded]
        return [Values(ids, own.offsets) for ids, own in zip(self._code(values), values, strict=True)]

    def scaled(self, table: pa.Table) -> list[np.ndarray]:
        """Returns the scaled values of the dense features, in order, as arrays that `Inputs.stack` takes."""
        return scaled_columns(self.features.dense, table)

    def vectors(self, table: pa.Table) -> list[np.ndarray]:
        """Returns the [rows, length] float32 scaled values of each vector feature."""
        return [scaler.many(whole(table[key])) for key, scaler in self._vectors]

    def rewritten(self, bags: Sequence[Bags]) -> tuple[Bags, ...]:
        """Rewrites the bags that have a cache, in place, and returns all.

        `bags` has one for each bag feature.
        """
        for feature, some in zip(self.features.sparse[self._one_hot :], bags, strict=True):
            if feature.is_plain_bag and (cache := self._caches.get(feature.coder)):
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

    def _code(self, values: Sequence[Values]) -> list[Array]:
        """Returns the int32 ids of each of `features.coded`."""
        return [
            self._codings[feature.coder].of_cells(own.cells, self.device)
            for feature, own in zip(self._coded, values, strict=True)
        ]
