"""The fitted state of a model's features, as plain files: `features.json`, vocabularies and statistics."""

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from ctrflow.config.features import Pooling
from ctrflow.config.item_details import details_name
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column
from ctrflow.features.devices.base import Device, Values
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.operators import AnyCoder, AnyStatistic, Vocabulary
from ctrflow.features.operators.scaling import DenseFeature, Moments, moments_of
from ctrflow.features.operators.vectors import VectorFeature
from ctrflow.records import Record, StoredRecord

STATE = "features"  # the subfolder that holds these files, in the features stage and in a bundle

CROSS_SEPARATOR = "\x1f"  # between the columns' values in the text of a cross


class SparseFeature(Record):
    """A feature that gives each row an id or a bag of ids. It reads one column, or a cross of several."""

    columns: tuple[Column, ...]
    coder: int  # its index in `FittedFeatures.coders`. Features with the same coder share a table
    leads: bool = True  # whether its counts rank the coder's vocabulary. See `Vocabulary`
    pooling: Pooling = "sum"
    first: int | None = None  # for a bag: keep only this many ids, from its start
    last: int | None = None  # for a bag: keep only this many ids, from its end
    is_sequence: bool = False  # for a bag: whether its order matters, so that a model may take it unpooled

    @property
    def name(self) -> str:
        """The column's name, or for a cross a name such as `user x item`."""
        return " x ".join(column.name for column in self.columns)

    @property
    def is_bag(self) -> bool:
        """Whether a row has any number of ids, instead of exactly one."""
        return self.columns[0].role == "multi_hot"

    @property
    def is_plain_bag(self) -> bool:
        """Whether the feature is a bag that every model pools. Only such bags can read partial sums."""
        return self.is_bag and not (self.is_sequence or self.columns[0].holds_details)

    @property
    def is_cross(self) -> bool:
        """Whether the feature combines several columns into one id."""
        return len(self.columns) > 1

    def values(self, table: pa.Table) -> Values:
        """Returns `of_columns` for a checked table, on the CPU."""
        return self.of_columns(CPU.load([table], column_keys([self])), CPU)

    def of_columns(self, columns: Mapping[str, Values], device: Device) -> Values:
        """Returns the coder's input from checked columns. Crosses are joined, and bags are cut to length."""
        if self.is_cross:  # a null is joined as empty text, which no checked id can be
            return Values(device.join([columns[own.key].cells for own in self.columns], CROSS_SEPARATOR))
        items, offsets = columns[self.columns[0].key]
        if offsets is None or not (max_length := self.first or self.last):
            return Values(items, offsets)
        lengths = (offsets[1:] - offsets[:-1]).clip(max=max_length)
        new_offsets = device.xp.concatenate([offsets[:1], lengths.cumsum(0)])
        starts = offsets[:-1] if self.first else offsets[1:] - lengths
        shifts = device.repeat(starts - new_offsets[:-1], lengths)
        return Values(items.take(shifts + device.arange(len(shifts))), new_offsets)


class IdStatistic(Record):
    """A dense input that is looked up by a feature's id, such as the id's count or its click rate."""

    feature: SparseFeature
    operator: AnyStatistic
    task: int = 0  # the number of the label whose clicks it counts

    @property
    def name(self) -> str:
        """A name such as `count(user)`, or `target(user, 1)` for the label after the main one."""
        return f"{self.operator.kind}({self.feature.name}{f', {self.task}' * bool(self.task)})"


class Constant(Record):
    """A column that is known only in training, with the raw value that it has whenever a row is scored."""

    column: Column
    value: str | float


class FittedFeatures(StoredRecord):
    """All of a model's features, with their options and what fitting has learnt.

    The order of the fields is the order of the encoded `Inputs`. `Inputs.dense` holds the dense features,
    then the statistics, then the vectors. `Inputs.ids` and `Inputs.bags` hold the sparse features.
    Vocabularies and the statistics' values are too large for this record, and have files of their own beside
    it.
    """

    FILE: ClassVar[str] = "features.json"
    FORMAT: ClassVar[int] = 3  # format 2 has no vectors, sequences or constants
    OLDEST_FORMAT: ClassVar[int] = 2

    dense: tuple[DenseFeature, ...]
    statistics: tuple[IdStatistic, ...]
    vectors: tuple[VectorFeature, ...] = ()
    # Categorical columns, crosses, buckets and times. Then the bags: multi-hot columns, sequences, and the
    # details of the sequences that are live histories.
    sparse: tuple[SparseFeature, ...]
    coders: tuple[AnyCoder, ...]  # each turns values into ids, for one or more sparse features
    constants: tuple[Constant, ...] = ()

    def design(self) -> Self:
        """Returns the features without what fitting has learnt.

        A retrain can continue a model only while this result stays the same.
        """
        parts = {
            "dense": tuple(feature.design() for feature in self.dense),
            "vectors": tuple(feature.design() for feature in self.vectors),
            "coders": tuple(coder.design() for coder in self.coders),
        }
        return self.model_copy(update=parts)

    @property
    def number_names(self) -> list[str]:
        """The names of the single numbers in `Inputs.dense`."""
        return [*(feature.column.name for feature in self.dense), *(one.name for one in self.statistics)]

    @property
    def dense_width(self) -> int:
        """How many float32 values each row of `Inputs.dense` holds."""
        return len(self.dense) + len(self.statistics) + sum(feature.length for feature in self.vectors)

    def vector_columns(self, dense: np.ndarray) -> list[np.ndarray]:
        """Returns a [rows, length] view of `Inputs.dense` for each vector feature."""
        first = len(self.dense) + len(self.statistics)
        ends = accumulate((feature.length for feature in self.vectors), initial=first)
        return [dense[:, start:stop] for start, stop in pairwise(ends)]

    @property
    def coded(self) -> list[SparseFeature]:
        """Every feature that needs ids: the sparse features, and then any that only a statistic reads."""
        return list(dict.fromkeys([*self.sparse, *(statistic.feature for statistic in self.statistics)]))

    @property
    def coded_numbers(self) -> dict[SparseFeature, int]:
        """Each feature's index in `coded`."""
        return {feature: number for number, feature in enumerate(self.coded)}

    @property
    def vocabularies(self) -> list[tuple[int, Vocabulary]]:
        """Each coder that is a vocabulary, with its index."""
        return [(number, coder) for number, coder in enumerate(self.coders) if isinstance(coder, Vocabulary)]

    @property
    def with_vocabulary(self) -> list[SparseFeature]:
        """Those of `coded` whose coder is a vocabulary."""
        return [feature for feature in self.coded if isinstance(self.coders[feature.coder], Vocabulary)]

    def moments(self, table: pa.Table) -> list[Moments]:
        """Returns the moments of each dense feature in some checked rows, to which its scaler is fitted."""
        return moments_of(self.dense, table)

    @property
    def columns(self) -> list[Column]:
        """The raw and live columns that these features read, once each. The dense columns come first."""
        coded = (column for feature in self.coded for column in feature.columns)
        numbers, vectors = ([feature.column for feature in part] for part in (self.dense, self.vectors))
        return list(dict.fromkeys([*numbers, *coded, *vectors]))

    @property
    def variable_columns(self) -> list[Column]:
        """Those of `columns` that keep a scored row's own values, which are all but the constants."""
        constants = [constant.column for constant in self.constants]
        return [column for column in self.columns if column not in constants]

    @property
    def column_groups(self) -> dict[str, list[Column]]:
        """Each of `variable_columns` by its name. A live history's details belong with it, and follow it."""
        details = {column.name: column for column in self.columns if column.holds_details}
        return {
            column.name: [column, *filter(None, [details.get(details_name(column.name))])]
            for column in self.variable_columns
            if not column.holds_details
        }

    def as_served(self, table: pa.Table) -> pa.Table:
        """Returns checked rows with the constants, in place of any values that they have in those columns."""
        return with_constants(table, self.constants)

    @property
    def bag_features(self) -> list[int]:
        """The indices in `sparse` of the bags of all kinds, which always come last."""
        return [number for number, feature in enumerate(self.sparse) if feature.is_bag]

    def bags_of(self, coder: int) -> list[int]:
        """Returns the indices in `sparse` of the plain bags that use this coder."""
        return [n for n, feature in enumerate(self.sparse) if feature.is_plain_bag and feature.coder == coder]

    def details_of(self, sequence: int) -> int | None:
        """Returns the index in `sparse` of a sequence's details, or None if it is no live history."""
        name = details_name(self.sparse[sequence].name)
        found = (n for n, one in enumerate(self.sparse) if one.columns[0].holds_details and one.name == name)
        return next(found, None)


def with_constants(table: pa.Table, constants: Iterable[Constant]) -> pa.Table:
    """Returns checked rows in which each constant's column has its value."""
    for constant in constants:
        cells = type_of(constant.column).read_many(constant.column, [constant.value])
        table = table.select([key for key in table.column_names if key != constant.column.key])
        table = table.append_column(constant.column.key, cells.take(np.zeros(len(table), np.int32)))
    return table


def column_keys(features: Iterable[SparseFeature]) -> list[str]:
    """Returns the keys of the columns that these features read, once each."""
    return list(dict.fromkeys(column.key for feature in features for column in feature.columns))


def coder_stem(folder: Path, coder: int) -> Path:
    """Returns the path of a coder's vocabulary, without a suffix.

    Files are named by number, since a column's name may not be a safe file name.
    """
    return folder / f"vocabulary-{coder}"


def statistic_path(folder: Path, statistic: int) -> Path:
    """Returns the path of a statistic's values, which are one float32 for each id."""
    return folder / f"statistic-{statistic}.npy"
