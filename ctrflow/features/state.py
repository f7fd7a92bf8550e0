"""What fitting learns, as plain files: `features.json`, and a Parquet vocabulary for each sparse feature."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.schema import Pooling
from ctrflow.data.columns import Column
from ctrflow.records import Record, StoredRecord

# NVTabular's ids. Known values follow, by falling count and then by their text.
PADDING, NULL, UNKNOWN, FIRST_KNOWN = 0, 1, 2, 3

STATE = "features"  # the subfolder that holds these files, in the features stage and in a bundle

DENSE_LIMIT = 10.0  # in standard deviations; keeps one wild value from overflowing a model


class DenseFeature(Record):
    column: Column
    fill: float | None  # None fills with the mean
    log: bool
    mean: float = 0.0
    std: float = 1.0


class SparseFeature(Record):
    """A categorical column, a cross of several, or a multi-hot column."""

    columns: tuple[Column, ...]
    min_count: int
    max_size: int
    pooling: Pooling = "sum"
    rows: int = FIRST_KNOWN

    @property
    def name(self) -> str:
        return " x ".join(column.name for column in self.columns)

    @property
    def is_bag(self) -> bool:
        return self.columns[0].role == "multi_hot"

    @property
    def is_cross(self) -> bool:
        return len(self.columns) > 1

    def values(self, table: pa.Table) -> pa.Array:
        """What the vocabulary looks up. In a cross a null is a value, and no checked id is empty."""
        cells = [table[column.key].combine_chunks() for column in self.columns]
        return (
            pc.binary_join_element_wise(*cells, "\x1f", null_handling="replace")
            if self.is_cross
            else cells[0]
        )


class FittedFeatures(StoredRecord):
    FILE: ClassVar[str] = "features.json"

    dense: tuple[DenseFeature, ...]
    sparse: tuple[SparseFeature, ...]  # categorical columns, then crosses, then multi-hot columns

    @property
    def columns(self) -> list[Column]:
        """The raw columns that these features read."""
        return [*(f.column for f in self.dense), *(f.columns[0] for f in self.sparse if not f.is_cross)]

    @property
    def bag_features(self) -> list[int]:
        return [number for number, feature in enumerate(self.sparse) if feature.is_bag]


def vocabulary_path(folder: Path, feature: int) -> Path:
    """Columns `value` and `count`; line `n` has id `FIRST_KNOWN + n`. Column names stay out of file names."""
    return folder / f"vocabulary-{feature}.parquet"


def signed_log(values: np.ndarray) -> np.ndarray:
    """log(1 + x), mirrored for negative x. NVTabular's LogOp gives NaN there, and rounds to float32."""
    return np.sign(values) * np.log1p(np.abs(values))
