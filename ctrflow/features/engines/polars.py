"""The Polars engine. Ids arrive dictionary-encoded, so Polars sees each distinct id once in a partition."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from ctrflow.data.storage.dictionaries import counts
from ctrflow.data.storage.keyed_table import KEY
from ctrflow.features.batches import Batches, Loaded
from ctrflow.features.devices.base import Device
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.engines import Summary
from ctrflow.features.operators import Vocabulary
from ctrflow.features.operators.scaling import Moments
from ctrflow.features.operators.vocabulary import LEAD, OTHERS
from ctrflow.features.state import FittedFeatures
from ctrflow.threads import in_threads

MIN_WAITING_BYTES = 8 << 20  # unmerged counts may always take this much memory


def summarise(features: FittedFeatures, train: Batches, scratch: Path) -> Summary:
    """Implements `Engine.summarise`, by summarising each partition and merging the results in order."""
    moments = [Moments()] * len(features.dense)
    totals: dict[int, _Counts] = defaultdict(_Counts)
    for more_moments, more_counts in train.map(
        "vocabularies", train.loading([]), partial(_summarise_one, features)
    ):
        moments = list(map(Moments.merge, moments, more_moments))
        for coder, frame in more_counts:
            totals[coder].add(frame)

    def chosen(item: tuple[int, Vocabulary]) -> tuple[int, pa.Table]:
        coder, vocabulary = item
        return coder, vocabulary.chosen(totals.pop(coder).total().to_arrow())

    return Summary(moments, in_threads(chosen, features.vocabularies))


def load_encoder(folder: Path, device: Device) -> Encoder:
    """Implements `Engine.load_encoder` with the usual encoder, which reads the stored hash tables.

    A Polars join would hash each vocabulary again for every partition.
    """
    return Encoder(folder)


class _Counts:
    """The running counts of each value, over the partitions so far.

    New counts are merged into the total only once they take more memory than the total does. So the time is
    linear in the rows, and the memory is linear in the distinct values.
    """

    def __init__(self) -> None:
        self._frames: list[pl.DataFrame] = []
        self._sizes: list[float] = []

    def add(self, frame: pl.DataFrame) -> None:
        self._frames.append(frame)
        self._sizes.append(frame.estimated_size())
        total, *waiting = self._sizes
        if sum(waiting) > max(total, MIN_WAITING_BYTES) or len(self._frames) > 64:
            self._frames = [self.total()]
            self._sizes = [self._frames[0].estimated_size()]

    def total(self) -> pl.DataFrame:
        return pl.concat(self._frames).group_by(KEY).sum()


def _summarise_one(
    features: FittedFeatures, loaded: Loaded
) -> tuple[list[Moments], list[tuple[int, pl.DataFrame]]]:
    """Returns one partition's dense moments, and each vocabulary feature's coder and counts."""
    [table], frames = loaded.tables, []
    for feature in features.with_vocabulary:
        cells = feature.values(table).cells
        # The ids are copied. Long ones would otherwise point into the mapped partition, and keep all of that
        # partition in memory.
        values, found = pl.Series(pa.concat_arrays([cells.dictionary]), dtype=pl.String), counts(cells)
        frame = pl.DataFrame({KEY: values, LEAD: found * feature.leads, OTHERS: found * (not feature.leads)})
        frames.append((feature.coder, frame))
    return features.moments(table), frames
