"""The features stage, which fits the features on the training rows and encodes every part into shards."""

import logging
import shutil
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.features import EngineName, FeaturesConfig
from ctrflow.data.inference.bags import are_weighted
from ctrflow.data.splitting.assignment import PARTS, Part
from ctrflow.data.splitting.stage import SplitSummary, partitions, read_part
from ctrflow.data.storage.partitions import read_table
from ctrflow.data.tasks import stored_labels
from ctrflow.data.values.columns import Column
from ctrflow.errors import quote
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.engines import load_engine, require_engine
from ctrflow.features.engines.executors import open_executor
from ctrflow.features.fitting.fit import SCRATCH, fit
from ctrflow.features.fitting.growth import EarlierFeatures
from ctrflow.features.fitting.unfitted import unfitted
from ctrflow.features.fitting.vocabulary_stats import VOCABULARY_STATS
from ctrflow.features.operators.tally import folds_of
from ctrflow.features.shards.files import FORMAT, Shard, shard_path, write_shard
from ctrflow.features.shards.masking import Masker, columns_without_nulls
from ctrflow.features.state import STATE, FittedFeatures, statistic_path
from ctrflow.stages import run_stage, start_flushing

log = logging.getLogger(__name__)

_encoder_lock = threading.Lock()  # so that threads load one encoder between them


def encode_data(
    split: Path, config: FeaturesConfig, columns: Sequence[Column], earlier: EarlierFeatures | None = None
) -> Path:
    """Runs the features stage, or reuses it, and returns its folder.

    The folder holds the fitted state, the vocabulary statistics and the shards of each part. `split` is the
    split stage's folder, and `columns` are those of `feature_columns`. For a retrain, `earlier`
    has the features of the model that is being continued.
    """
    features = unfitted(config, columns)

    def build(folder: Path) -> None:
        data = SplitSummary.read(split)
        require_engine(config)
        labels = tuple(task.label for task in data.tasks)
        job = _EncodingJob(config.engine, labels, data.weight, folder, uuid.uuid4().hex)
        log.info("%-9s with %s%s", "features", job.engine, f" on {config.cluster}" if config.cluster else "")
        _warn_of_misread_bags(next(read_part(split, "train")), columns)
        for name in (STATE, VOCABULARY_STATS, SCRATCH, *PARTS):
            (folder / name).mkdir()
        engine, train = load_engine(job.engine), partitions(split, "train")
        with open_executor(config.cluster, folder) as executor:
            try:
                fit(features, data.label, train, engine, executor, folder, earlier)
                fitted = FittedFeatures.read(folder / STATE)
                earlier_stats = earlier.vocabulary_stats if earlier else None
                without_nulls = columns_without_nulls(fitted, train, folder / VOCABULARY_STATS, earlier_stats)
                job = replace(job, without_nulls=without_nulls)
                for part in PARTS:
                    paths = partitions(split, part)
                    starts = np.cumsum([0, *(len(read_table(path)) for path in paths[:-1])]).tolist()
                    items = zip(range(len(paths)), paths, starts, strict=True)
                    list(executor.map(partial(job.encode, part), items))
                if executor.client:
                    executor.client.run(_forget_encoder, on_error="ignore")
            finally:
                _forget_encoder()
        shutil.rmtree(folder / SCRATCH)

    # The engine does not change the result, but a user who names another one expects it to run.
    return run_stage("features", [split, features, config.engine, FORMAT], build)


@dataclass(frozen=True)
class _EncodingJob:
    """All that a thread or a Dask worker needs to encode any partition."""

    engine: EngineName
    labels: tuple[Column, ...]
    weight: Column | None
    folder: Path
    attempt: str  # makes `_encoder` load anew for a later attempt, which has the same folder
    without_nulls: tuple[Column, ...] = ()  # the columns in which some training cells are masked as null

    def encode(self, part: Part, item: tuple[int, Path, int]) -> None:
        """Encodes one partition and writes its shard.

        `item` has the partition's number, its file, and the position of its first row in the part.
        """
        number, path, start = item
        with _encoder_lock:
            encoder = _encoder(self)
        table = read_table(path)
        inputs = self._for_training(encoder, table, start) if part == "train" else encoder.encode(table)
        # The shard is written under another name and then renamed. A worker may die here, or go on writing
        # after Dask has given its task to another worker.
        draft = self.folder / SCRATCH / uuid.uuid4().hex
        labels = np.column_stack([stored_labels(table, label) for label in self.labels])
        weights = table[self.weight.key].to_numpy()[:, None] if self.weight else None
        write_shard(Shard(inputs, labels, weights), draft)
        start_flushing(draft)
        draft.replace(shard_path(self.folder, part, number))

    def _for_training(self, encoder: Encoder, table: pa.Table, start: int) -> Inputs:
        """Encodes training rows, which get their click rates from the other folds, and a few masked cells."""
        out_of_fold = {}
        for statistic in range(len(encoder.features.statistics)):
            if (by_fold := statistic_path(self.folder / SCRATCH, statistic)).exists():
                out_of_fold[statistic] = partial(_by_fold, by_fold, start)
        masker = Masker(encoder.features, self.folder / STATE, start)
        return encoder.encode(masker.with_nulls(table, self.without_nulls), out_of_fold, masker.make_unknown)


@lru_cache(maxsize=1)
def _encoder(job: _EncodingJob) -> Encoder:
    """Returns the job's encoder, which each process loads once."""
    return load_engine(job.engine).load_encoder(job.folder / STATE)


def _forget_encoder() -> None:
    _encoder.cache_clear()


def _by_fold(path: Path, start: int, ids: np.ndarray) -> np.ndarray:
    """Returns each row's out-of-fold statistic. The file is [folds, ids], and the rows begin at `start`."""
    return np.asarray(np.load(path, mmap_mode="r")[folds_of(start, len(ids)), ids])


def _warn_of_misread_bags(table: pa.Table, columns: Sequence[Column]) -> None:
    """Warns of each multi-hot column that seems to have another separator, or a weight on each id."""
    for column in columns:
        if column.role != "multi_hot" or column.live:
            continue
        if are_weighted(set(pc.list_flatten(table[column.key])[:10_000].to_pylist())):
            message = "Warning: weights are not read, so each id:weight in %s is an id of its own."
            log.warning(message, column.name)
        if pc.max(pc.list_value_length(table[column.key])).as_py() == 1:
            message = "Warning: no bag of %s holds two ids. If %s does not separate them, set its separator."
            log.warning(message, column.name, quote(column.separator))
