"""What fitting learns, as plain files: `features.json`, vocabularies, and statistics of ids."""

from itertools import accumulate, pairwise
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.features import Pooling
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.values.columns import Column
from ctrflow.features.encoder.inputs import Bags
from ctrflow.features.operators import AnyCoder, AnyStatistic
from ctrflow.features.operators.scaling import DenseFeature
from ctrflow.features.operators.vectors import VectorFeature
from ctrflow.records import Record, StoredRecord

STATE = "features"  # the subfolder that holds these files, in the features stage and in a bundle

CROSS_SEPARATOR = "\x1f"


class Values(NamedTuple):
    """What a coder is given: dictionary-encoded text, or float64."""

    cells: pa.Array
    offsets: np.ndarray | None = None  # of bags


class SparseFeature(Record):
    """Something that gives each row an id or a bag of ids: a column, or a cross of several."""

    columns: tuple[Column, ...]
    coder: int  # features with one coder share a table
    leads: bool = True  # one of them does: see `Vocabulary`
    pooling: Pooling = "sum"
    first: int | None = None
    last: int | None = None

    @property
    def name(self) -> str:
        return " x ".join(column.name for column in self.columns)

    @property
    def is_bag(self) -> bool:
        return self.columns[0].role == "multi_hot"

    @property
    def is_cross(self) -> bool:
        return len(self.columns) > 1

    def values(self, table: pa.Table) -> Values:
        cells = [whole(table[column.key]) for column in self.columns]
        if self.is_cross:  # a null is a value here, and no checked id is empty
            texts = [column.dictionary_decode() for column in cells]
            joined = pc.binary_join_element_wise(*texts, CROSS_SEPARATOR, null_handling="replace")
            return Values(joined.dictionary_encode())
        if not self.is_bag:
            return Values(cells[0])
        offsets = cells[0].offsets.to_numpy().astype(np.int64)
        items, offsets = cells[0].flatten(), offsets - offsets[0]
        if not (most := self.first or self.last):
            return Values(items, offsets)
        lengths = np.minimum(np.diff(offsets), most)
        kept = Bags.from_lengths(np.empty(0, np.int32), lengths).offsets
        starts = offsets[:-1] if self.first else offsets[1:] - lengths
        return Values(items.take(np.repeat(starts - kept[:-1], lengths) + np.arange(kept[-1])), kept)


class IdStatistic(Record):
    """A dense input that is looked up by a feature's id."""

    feature: SparseFeature
    operator: AnyStatistic


class FittedFeatures(StoredRecord):
    """All of a model's features. Encoded, they fill two buffers in this order: `dense` holds the numbers, the
    statistics and the vectors, and the ids hold the sparse features.
    """

    FILE: ClassVar[str] = "features.json"
    FORMAT: ClassVar[int] = 3  # 2 has no vectors
    OLDEST_FORMAT: ClassVar[int] = 2

    dense: tuple[DenseFeature, ...]
    statistics: tuple[IdStatistic, ...]
    vectors: tuple[VectorFeature, ...] = ()
    sparse: tuple[SparseFeature, ...]  # categorical columns, crosses, buckets, times, then multi-hot columns
    coders: tuple[AnyCoder, ...]

    def design(self) -> Self:
        """The features without what fitting has learnt.

        A retrain can go on only while this stays the same.
        """
        parts = {
            "dense": tuple(feature.design() for feature in self.dense),
            "vectors": tuple(feature.design() for feature in self.vectors),
            "coders": tuple(coder.design() for coder in self.coders),
        }
        return self.model_copy(update=parts)

    @property
    def number_names(self) -> list[str]:
        """The names of the single numbers in `dense`. A statistic is named as in `count(user)`."""
        statistics = (f"{statistic.operator.kind}({statistic.feature.name})" for statistic in self.statistics)
        return [*(feature.column.name for feature in self.dense), *statistics]

    @property
    def dense_width(self) -> int:
        """How many float32 values a row's `dense` holds."""
        return len(self.dense) + len(self.statistics) + sum(feature.length for feature in self.vectors)

    def vector_columns(self, dense: np.ndarray) -> list[np.ndarray]:
        """A view [rows, length] for each vector feature, of encoded rows' `dense`."""
        first = len(self.dense) + len(self.statistics)
        ends = accumulate((feature.length for feature in self.vectors), initial=first)
        return [dense[:, start:stop] for start, stop in pairwise(ends)]

    @property
    def coded(self) -> list[SparseFeature]:
        """The sparse features, and then those that only a statistic needs."""
        return list(dict.fromkeys([*self.sparse, *(statistic.feature for statistic in self.statistics)]))

    @property
    def columns(self) -> list[Column]:
        """The raw columns that these features read."""
        coded = (column for feature in self.coded for column in feature.columns)
        numbers, vectors = ([feature.column for feature in part] for part in (self.dense, self.vectors))
        return list(dict.fromkeys([*numbers, *coded, *vectors]))

    @property
    def bag_features(self) -> list[int]:
        return [number for number, feature in enumerate(self.sparse) if feature.is_bag]

    def bags_of(self, coder: int) -> list[int]:
        return [number for number in self.bag_features if self.sparse[number].coder == coder]


# Column names stay out of file names.
def coder_stem(folder: Path, coder: int) -> Path:
    return folder / f"vocabulary-{coder}"


def statistic_path(folder: Path, statistic: int) -> Path:
    """A float32 for each id."""
    return folder / f"statistic-{statistic}.npy"
