"""What a version hands to the retrain that goes on from it. It lies beside the bundle, and is not served."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from ctrflow.bundle.format.manifest import Manifest, bundle_digest, checksums, damaged_file, verify
from ctrflow.config.schema import Config
from ctrflow.config.tuning import Choices
from ctrflow.data.incremental.ingest_log import Past, write_ingest_log
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, partitions, read_part
from ctrflow.errors import InputError
from ctrflow.features.fitting.growth import Earlier
from ctrflow.features.fitting.vocabulary_stats import CENSUS, count_unknown
from ctrflow.features.state import STATE
from ctrflow.records import StoredRecord
from ctrflow.stages import link, run_stage
from ctrflow.training.checkpoints.design import changed_parts, joins_digest
from ctrflow.training.report import OPTIMIZER, TrainingReport, WarmStart


class Handover(StoredRecord):
    FILE: ClassVar[str] = "handover.json"
    FORMAT: ClassVar[int] = 2  # 1 has an ingest log without labels, and digests of the whole config

    joins: str  # the `joins_digest` of its config
    tuned: Choices  # what a search put in place of its values
    retrains: int  # since the last training from scratch
    rows: int  # trained on since then
    training: TrainingReport
    sha256: dict[str, str]

    @classmethod
    def migrate(cls, fields: dict[str, Any], version: int, folder: Path) -> dict[str, Any]:
        """Format 1 has a digest for each part of the config, and all but one part is in the bundle too."""
        return {"joins": fields.pop("design")["side tables"], **fields}


@dataclass(frozen=True)
class Parent:
    """The version that a retrain continues."""

    version: int
    bundle: Path
    folder: Path  # of its handover

    @cached_property
    def handover(self) -> Handover:
        return Handover.read(self.folder)

    @property
    def past(self) -> Past:
        _ = self.handover  # whose format covers the whole folder, so that a newer one is refused first
        return Past(bundle_digest(self.bundle), self.folder, Manifest.read(self.bundle).data.tuned_until)

    @property
    def features(self) -> Earlier:
        return Earlier(self.bundle / STATE, self.folder / CENSUS, self.handover.retrains)

    @property
    def start(self) -> WarmStart:
        tables = self.bundle if Manifest.read(self.bundle).table_type == "fp32" else self.folder
        return WarmStart(self.bundle, tables, self.folder / OPTIMIZER, self.handover.training)

    def verify(self) -> None:
        verify(self.bundle)
        if fault := damaged_file(self.folder, self.handover.sha256):
            raise InputError(
                f"Version {self.version} cannot be continued, since {self.folder} is damaged: {fault}. "
                "Restore it, or train from scratch with `ctrflow run`."
            )

    def changes(self, config: Config) -> list[str]:
        """The parts of the config that have changed so that its weights no longer fit."""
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
    data = SplitSummary.read(split)
    logs = list(map(str, source.logs))

    def build(folder: Path) -> None:
        shutil.copytree(weights / OPTIMIZER, folder / OPTIMIZER, copy_function=link)
        shutil.copytree(
            shards / CENSUS, folder / CENSUS, ignore=shutil.ignore_patterns("origins-*"), copy_function=link
        )
        if not parent:
            count_unknown(shards / STATE, partitions(split, "train"), folder / CENSUS)
        for table in weights.glob("table-*.npy") if config.serving.tables != "fp32" else ():
            link(table, folder / table.name)
        write_ingest_log(folder, split, read_part(split, "train"), data.label, logs, source.past)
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
