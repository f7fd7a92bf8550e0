"""The features stage, which fits the features on the training rows and encodes rows into shards."""

import logging
import shutil
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.features import FeaturesConfig
from ctrflow.data.inference.bags import are_weighted
from ctrflow.data.splitting.assignment import PARTS, Part
from ctrflow.data.splitting.stage import SplitSummary, partitions, read_part
from ctrflow.data.storage.keyed_table import ABSENT, KEY, KeyedTable
from ctrflow.data.types import type_of
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import Column
from ctrflow.errors import InputError, quote, suggest
from ctrflow.features.batches import Batches
from ctrflow.features.devices.base import Device
from ctrflow.features.devices.choosing import DeviceChoice, uses_gpu
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.engines import load_engine, require_engine
from ctrflow.features.executors import open_executor
from ctrflow.features.fitting.fit import SCRATCH, fit
from ctrflow.features.fitting.growth import EarlierFeatures
from ctrflow.features.fitting.pretrained import pretrained_files, write_pretrained
from ctrflow.features.fitting.unfitted import unfitted
from ctrflow.features.fitting.vocabulary_stats import VOCABULARY_STATS
from ctrflow.features.shards.files import FORMAT
from ctrflow.features.shards.masking import columns_without_nulls, write_chances
from ctrflow.features.shards.novelty import Clock
from ctrflow.features.shards.writing import ShardWriter, prepare_part
from ctrflow.features.state import STATE, FittedFeatures, coder_stem
from ctrflow.stages import run_stage

log = logging.getLogger(__name__)

_encoder_lock = threading.Lock()  # so that threads load one encoder between them


def encode_data(
    split: Path,
    config: FeaturesConfig,
    columns: Sequence[Column],
    earlier: EarlierFeatures | None = None,
    training_device: DeviceChoice = "auto",
) -> Path:
    """Runs the features stage, or reuses it, and returns its folder.

    The folder holds the fitted state, the vocabulary statistics, any pretrained vectors and the shards of the
    train and validation rows. The test rows are encoded later, by the bundle, so only their first shard is
    written, which export checks the bundle against. `split` is the split stage's folder, and `columns` are
    those of `feature_columns`. For a retrain, `earlier` has the features of the model that is being
    continued.
    """
    data = SplitSummary.read(split)
    labels = tuple(task.label for task in data.tasks)
    features, pretrained = unfitted(config, columns, len(labels)), {} if earlier else pretrained_files(config)

    def build(folder: Path) -> None:
        require_engine(config)
        _warn_of_misread_bags(next(read_part(split, "train")), columns)
        for name in (STATE, VOCABULARY_STATS, SCRATCH):
            (folder / name).mkdir()
        device = _choose_device(config, training_device, data.rows["train"])
        engine = config.engine if device is CPU else "gpu"
        where = f" on {config.cluster}" if config.cluster else ""
        log.info("%-9s %s", "features", f"with {engine}{where}" if device is CPU else f"on {device.name}")
        with open_executor(config.cluster, folder) as executor:
            train = Batches.of(partitions(split, "train"), device, executor)
            clock = Clock.of(split)
            cells = fit(features, labels, train, load_engine(engine), folder, earlier, clock)
            for name, (options, files) in pretrained.items():
                write_pretrained(name, options, files, folder)
            fitted, earlier_stats = (
                FittedFeatures.read(folder / STATE),
                earlier.vocabulary_stats if earlier else None,
            )
            _refuse_unknown_constants(fitted, folder / STATE)
            write_chances(fitted, cells, len(train.paths), folder / STATE, folder / SCRATCH)
            without_nulls = columns_without_nulls(
                fitted, train.paths, folder / VOCABULARY_STATS, earlier_stats
            )
            job = _EncodingJob(engine, device, labels, data.weight, without_nulls, folder, clock)
            try:
                for part in PARTS:
                    prepare_part(fitted, folder, part)
                    paths = partitions(split, part)[: 1 if part == "test" else None]
                    batches = train if part == "train" else Batches.of(paths, device, executor)
                    list(
                        batches.map(
                            f"encoding {part} rows",
                            *(partial(job.step, part, name) for name in ("load", "encode", "write")),
                        )
                    )
                if executor.client:
                    executor.client.run(_forget_encoder, on_error="ignore")
            finally:
                _forget_encoder()
        shutil.rmtree(folder / SCRATCH)

    # The files of pretrained vectors count by their contents, and not by their paths.
    vectors = [
        [name, options.model_copy(update={"path": ""}), [file.digest() for file in files]]
        for name, (options, files) in pretrained.items()
    ]
    # The engine does not change the result, but a user who names another one expects it to run.
    return run_stage("features", [split, features, config.engine, FORMAT, *vectors], build)


def _refuse_unknown_constants(features: FittedFeatures, state: Path) -> None:
    """Raises InputError for a `serve_as` value that is bad, or that the vocabulary lacks."""
    for constant in features.constants:
        where, column = f"features: serve_as of {quote(constant.column.name)}", constant.column
        try:
            checked = type_of(column).read_one(column, constant.value)
        except BadValue as bad:
            raise InputError(f"{where}: {quote(constant.value)} {bad.fault}.") from None
        for feature in (one for one in features.with_vocabulary if one.columns == (column,)):
            known = KeyedTable(coder_stem(state, feature.coder))
            if known.find(pa.array([checked or ""]))[0] == ABSENT:
                values = known.table[KEY][:100].to_pylist()
                raise InputError(
                    f"{where}: too few training rows have {quote(constant.value)}.",
                    suggest(str(constant.value), values),
                )


def _choose_device(config: FeaturesConfig, training_device: DeviceChoice, rows: int) -> Device:
    """Returns the device that `features.device` asks for, or that suits these many training rows."""
    wants_cpu = training_device == "cpu" or config.cluster or config.engine == "nvtabular"
    if not uses_gpu(
        "cpu" if config.device == "auto" and wants_cpu else config.device, rows, "features.device"
    ):
        return CPU
    from ctrflow.features.devices.gpu import Gpu

    return Gpu.current()


@dataclass(frozen=True)
class _EncodingJob:
    """All that a thread or a Dask worker needs to encode any batch."""

    engine: str
    device: Device
    labels: tuple[Column, ...]
    weight: Column | None
    without_nulls: tuple[Column, ...]  # the columns in which some training cells are masked as null
    folder: Path
    clock: Clock | None = field(compare=False)
    # This makes `_encoder` load anew for a later attempt, which has the same folder.
    attempt: uuid.UUID = field(default_factory=uuid.uuid4)

    def step(self, part: Part, name: str, value: object) -> object:
        """Runs a step of the part's `ShardWriter`, which is too large to be sent to a worker itself."""
        with _encoder_lock:
            writer = _writer(self, part)
        return getattr(writer, name)(value)


@lru_cache(maxsize=1)
def _encoder(job: _EncodingJob) -> Encoder:
    """Returns the job's encoder, which each process loads once."""
    return load_engine(job.engine).load_encoder(job.folder / STATE, job.device)


@lru_cache(maxsize=1)
def _writer(job: _EncodingJob, part: Part) -> ShardWriter:
    return ShardWriter(_encoder(job), job.folder, part, job.labels, job.weight, job.without_nulls, job.clock)


def _forget_encoder() -> None:
    _encoder.cache_clear()
    _writer.cache_clear()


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
