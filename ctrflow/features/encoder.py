"""The one encoder, from checked rows to model inputs. Evaluation, batch scoring and serving all use it."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrflow.features.inputs import Bags, Inputs
from ctrflow.features.state import (
    DENSE_LIMIT,
    FIRST_KNOWN,
    NULL,
    UNKNOWN,
    DenseFeature,
    FittedFeatures,
    signed_log,
    vocabulary_path,
)


class Encoder:
    def __init__(self, folder: Path) -> None:
        self.features = FittedFeatures.read(folder)
        self._vocabularies = [
            _vocabulary(vocabulary_path(folder, n)) for n in range(len(self.features.sparse))
        ]

    def encode(self, table: pa.Table) -> Inputs:
        dense = [_scale(table[feature.column.key].to_numpy(), feature) for feature in self.features.dense]
        ids, bags = [], []
        for feature, vocabulary in zip(self.features.sparse, self._vocabularies, strict=True):
            values = feature.values(table)
            if feature.is_bag:
                lengths = pc.list_value_length(values).to_numpy()
                bags.append(Bags.from_lengths(_look_up(values.flatten(), vocabulary), lengths))
            else:
                ids.append(_look_up(values, vocabulary))
        return Inputs.stack(len(table), dense, ids, bags)


def _vocabulary(path: Path) -> dict[str | None, int]:
    values = pq.ParquetFile(path).read(["value"])["value"].to_pylist()
    return {None: NULL} | {value: number for number, value in enumerate(values, FIRST_KNOWN)}


def _look_up(values: pa.Array, vocabulary: dict[str | None, int]) -> np.ndarray:
    """Arrow's `index_in` would hash the whole vocabulary again for each request."""
    distinct = values.dictionary_encode(null_encoding="encode")
    ids = np.array([vocabulary.get(value, UNKNOWN) for value in distinct.dictionary.to_pylist()], np.int32)
    return ids[distinct.indices.to_numpy()]


def _scale(values: np.ndarray, feature: DenseFeature) -> np.ndarray:
    if feature.fill is not None:
        values = np.where(np.isnan(values), feature.fill, values)
    if feature.log:
        values = signed_log(values)
    return np.nan_to_num((values - feature.mean) / feature.std).clip(-DENSE_LIMIT, DENSE_LIMIT)
