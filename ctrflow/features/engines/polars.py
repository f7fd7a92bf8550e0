"""The Polars engine. Ids arrive dictionary-encoded, so Polars sees each distinct id once in a partition."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from ctrflow.data.storage.dictionaries import counts
from ctrflow.data.storage.keyed_table import KEY
from ctrflow.data.storage.partitions import read_table
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.engines import Summary
from ctrflow.features.engines.executors import Executor
from ctrflow.features.operators import Vocabulary
from ctrflow.features.operators.scaling import Moments
from ctrflow.features.state import FittedFeatures, SparseFeature

MIN_WAITING_BYTES = 8 << 20  # unmerged counts may always take this much memory


def summarise(
    features: FittedFeatures, partitions: Sequence[Path], executor: Executor, scratch: Path
) -> Summary:
    """Implements `Engine.summarise`, by summarising each partition and merging the results in order."""
    moments = [Moments()] * len(features.dense)
    totals: dict[tuple[int, bool], _Counts] = defaultdict(_Counts)
    for more_moments, more_counts in executor.map(partial(_summarise_one, features), partitions):
        moments = list(map(Moments.merge, moments, more_moments))
        for feature, frame in more_counts:
            totals[feature.coder, feature.leads].add(frame)
    vocabularies = (
        (number, _ranked(coder, totals.pop((number, True)), totals.pop((number, False), None)))
        for number, coder in enumerate(features.coders)
        if isinstance(coder, Vocabulary)
    )
    return Summary(moments, vocabularies)


def load_encoder(folder: Path) -> Encoder:
    """Implements `Engine.load_encoder` with the usual encoder, which reads the stored hash tables.

    A Polars join would hash each vocabulary again for every partition.
    """
    return Encoder(folder)


class _Counts:
    """The running count of each value, over the partitions so far.

    New counts are merged into the total only once they take more memory than the total does. So the time is
    linear in the rows, and the memory is linear in the distinct values.
    """

    def __init__(self) -> None:
        self._frames = [pl.DataFrame(schema={KEY: pl.String, "count": pl.Int64})]

    def add(self, frame: pl.DataFrame) -> None:
        self._frames.append(frame)
        total, *waiting = (some.estimated_size() for some in self._frames)
        if sum(waiting) > max(total, MIN_WAITING_BYTES) or len(self._frames) > 64:
            self._frames = [self.total()]

    def total(self) -> pl.DataFrame:
        return pl.concat(self._frames).group_by(KEY).sum()


def _ranked(vocabulary: Vocabulary, leader: _Counts, others: _Counts | None) -> pa.Table:
    """Returns the kept values and their counts, in the order that `Vocabulary` describes."""
    frames = [leader.total()]
    if others:
        frames.append(others.total().join(frames[0], KEY, "anti"))
    kept = (frame.filter(pl.col("count") >= vocabulary.min_count) for frame in frames)
    in_order = pl.concat(frame.sort("count", KEY, descending=[True, False]) for frame in kept)
    return in_order.head(vocabulary.max_size).to_arrow()


def _summarise_one(
    features: FittedFeatures, path: Path
) -> tuple[list[Moments], list[tuple[SparseFeature, pl.DataFrame]]]:
    """Returns one partition's moments for each dense feature, and its counts for each vocabulary feature."""
    table = read_table(path)
    moments = [
        Moments.of(feature.prepared(table[feature.column.key].to_numpy())) for feature in features.dense
    ]
    frames = []
    for feature in features.coded:
        if isinstance(features.coders[feature.coder], Vocabulary):
            cells = feature.values(table).cells
            # The ids are copied. Long ones would otherwise point into the mapped partition, and keep all of
            # that partition in memory.
            values = pl.Series(pa.concat_arrays([cells.dictionary]), dtype=pl.String)
            frame = pl.DataFrame({KEY: values, "count": counts(cells)})
            frames.append((feature, frame))
    return moments, frames
