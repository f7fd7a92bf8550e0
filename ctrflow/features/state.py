"""What fitting learns, as plain files: `features.json`, vocabularies, and statistics of ids."""

from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.features import Pooling
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.values.columns import Column
from ctrflow.features.encoder.inputs import Bags
from ctrflow.features.operators import AnyCoder, AnyStatistic
from ctrflow.features.operators.scaling import DenseFeature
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
    FILE: ClassVar[str] = "features.json"
    FORMAT: ClassVar[int] = 2  # 1 differs only in the slots of its vocabularies

    dense: tuple[DenseFeature, ...]
    statistics: tuple[IdStatistic, ...]  # dense inputs too, after those
    sparse: tuple[SparseFeature, ...]  # categorical columns, crosses, buckets, times, then multi-hot columns
    coders: tuple[AnyCoder, ...]

    @property
    def dense_width(self) -> int:
        return len(self.dense) + len(self.statistics)

    @property
    def coded(self) -> list[SparseFeature]:
        """The sparse features, and then those that only a statistic needs."""
        return list(dict.fromkeys([*self.sparse, *(statistic.feature for statistic in self.statistics)]))

    @property
    def columns(self) -> list[Column]:
        """The raw columns that these features read."""
        coded = (column for feature in self.coded for column in feature.columns)
        return list(dict.fromkeys([*(feature.column for feature in self.dense), *coded]))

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
