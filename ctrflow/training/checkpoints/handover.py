"""The handover: all that a retrain needs to continue a version, beyond that version's bundle.

A handover is a folder that is stored beside the bundle and is not served. It holds the optimisers' state, the
vocabulary statistics, the ingest log, any live state, and the float32 tables if the bundle's are rounded.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from ctrflow.bundle.format.manifest import Manifest, bundle_digest, checksums, damaged_file, verify
from ctrflow.config.schema import Config
from ctrflow.config.tuning import Choices
from ctrflow.data.incremental.ingest_log import Past, write_ingest_log
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, partitions
from ctrflow.data.storage.partitions import read_narrowed
from ctrflow.errors import InputError
from ctrflow.features.fitting.growth import EarlierFeatures
from ctrflow.features.fitting.vocabulary_stats import VOCABULARY_STATS, count_unknown
from ctrflow.features.live.stage import TRAINED_STATE
from ctrflow.features.state import STATE
from ctrflow.progress import progress, reporting_rows
from ctrflow.records import StoredRecord
from ctrflow.stages import link, run_stage
from ctrflow.training.checkpoints.design import changed_parts, joins_digest
from ctrflow.training.report import OPTIMIZER, TrainingReport, WarmStart
from ctrflow.workers import started

MIN_WORKERS_ROWS = 2_000_000  # with fewer training rows, threads finish before worker processes could start
MAX_WORKERS = 8  # each holds one vocabulary's counts in memory


class Handover(StoredRecord):
    """The record in a handover's folder."""

    FILE: ClassVar[str] = "handover.json"
    FORMAT: ClassVar[int] = 2  # format 1 has an ingest log without labels, and digests of the whole config

    joins: str  # the `joins_digest` of the version's config
    tuned: Choices  # the settings that a search chose in place of the config's
    retrains: int  # how many retrains there were since the last training from scratch
    rows: int  # the training rows of that training and of all those retrains
    training: TrainingReport
    sha256: dict[str, str]  # the checksum of each other file in the folder

    @classmethod
    def migrate(cls, fields: dict[str, Any], version: int, folder: Path) -> dict[str, Any]:
        """Keep only the side tables' digest from format 1, since the bundle has the rest of the config."""
        return {"joins": fields.pop("design")["side tables"], **fields}


@dataclass(frozen=True)
class Parent:
    """The version that a retrain continues."""

    version: int
    bundle: Path
    folder: Path  # the folder of its handover

    @cached_property
    def handover(self) -> Handover:
        """The record in the handover's folder."""
        return Handover.read(self.folder)

    @property
    def past(self) -> Past:
        """What the data stages need to tell new rows from those that this version has met."""
        _ = self.handover  # its format covers the whole folder, so reading it refuses a newer folder early
        return Past(bundle_digest(self.bundle), self.folder, Manifest.read(self.bundle).data.tuned_until)

    @property
    def features(self) -> EarlierFeatures:
        """The fitted features and the vocabulary statistics from which the retrain's vocabularies grow."""
        return EarlierFeatures(self.bundle / STATE, self.folder / VOCABULARY_STATS, self.handover.retrains)

    @property
    def live_state(self) -> Path:
        """The file with the live state of this version's training rows, if it has live features."""
        return self.folder / TRAINED_STATE

    @property
    def start(self) -> WarmStart:
        """The weights and the optimiser state from which the retrain starts."""
        tables = self.bundle if Manifest.read(self.bundle).table_type == "fp32" else self.folder
        return WarmStart(self.bundle, tables, self.folder / OPTIMIZER, self.handover.training)

    def verify(self) -> None:
        """Raise an InputError if a file of the bundle or of the handover fails its checksum."""
        verify(self.bundle)
        if fault := damaged_file(self.folder, self.handover.sha256):
            raise InputError(
                f"Version {self.version} cannot be continued, since {self.folder} is damaged: {fault}. "
                "Restore it, or train from scratch with `ctrflow run`."
            )

    def changes(self, config: Config) -> list[str]:
        """The names of the config's parts that have changed, so that these weights no longer fit."""
        return changed_parts(config, self.bundle, self.handover.joins)


def write_handover(
    config: Config,
    tuned: Choices,
    source: Source,
    split: Path,
    shards: Path,
    weights: Path,
    parent: Parent | None,
) -> Path:
    """Run the handover stage for a newly trained model, and return its folder.

    `split`, `shards` and `weights` are the folders of the split, features and train stages. `parent` is the
    version that the model continues, or None after a training from scratch.
    """
    data = SplitSummary.read(split)
    logs = list(map(str, source.logs))

    def build(folder: Path) -> None:
        shutil.copytree(weights / OPTIMIZER, folder / OPTIMIZER, copy_function=link)
        shutil.copytree(
            shards / VOCABULARY_STATS,
            folder / VOCABULARY_STATS,
            ignore=shutil.ignore_patterns("origins-*"),
            copy_function=link,
        )
        for table in weights.glob("table-*.npy") if config.serving.tables != "fp32" else ():
            link(table, folder / table.name)
        if config.features.live:
            link(split / TRAINED_STATE, folder / TRAINED_STATE)
        labels, paths = [task.label for task in data.tasks], partitions(split, "train")
        stats = folder / VOCABULARY_STATS
        wants_processes = not parent and data.rows["train"] >= MIN_WORKERS_ROWS
        with (
            progress("handover", data.rows["train"]) as advance,
            ThreadPoolExecutor(1) as pool,
            started(wants_processes, MAX_WORKERS) as workers,
        ):
            # A retrain counted its unknown values when it grew the vocabularies.
            counting = None if parent else pool.submit(count_unknown, shards / STATE, paths, stats, workers)
            train = reporting_rows(map(read_narrowed, paths), advance)
            write_ingest_log(folder, split, train, labels, logs, source.past)
            if counting:
                counting.result()
        Handover(
            joins=joins_digest(config),
            tuned=tuned,
            retrains=parent.handover.retrains + 1 if parent else 0,
            rows=data.rows["train"] + (parent.handover.rows if parent else 0),
            training=TrainingReport.read(weights),
            sha256=checksums(folder),
        ).write(folder)

    places = source.past and sorted(source.past.present.items())
    inputs = [
        weights,
        TrainingReport.read(weights),
        logs,
        places,
        joins_digest(config),
        tuned,
        config.serving.tables,
    ]
    return run_stage("handover", inputs, build)
