"""What a version hands to the retrain that goes on from it. It lies beside the bundle, and is not served."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from ctrflow.bundle.format.manifest import Manifest, bundle_digest, checksums, damaged_file, verify
from ctrflow.config.model import ModelConfig
from ctrflow.config.schema import Config
from ctrflow.config.tuning import Choices
from ctrflow.data.incremental.ingest_log import Past, write_ingest_log
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, partitions, read_part
from ctrflow.data.values.columns import feature_columns, id_columns, label_column, time_column
from ctrflow.errors import InputError
from ctrflow.features.fitting.growth import Earlier
from ctrflow.features.fitting.unfitted import unfitted
from ctrflow.features.fitting.vocabulary_stats import CENSUS, count_unknown
from ctrflow.features.state import STATE
from ctrflow.records import StoredRecord
from ctrflow.stages import digest, link, run_stage
from ctrflow.training.defaults import LARGE_MODEL
from ctrflow.training.report import OPTIMIZER, TrainingReport, WarmStart


class Handover(StoredRecord):
    FILE: ClassVar[str] = "handover.json"
    FORMAT: ClassVar[int] = 2  # 1 has a ledger without labels

    design: dict[str, str]  # of the config, with the tuned values in place
    tuned: Choices  # what a search put in place of its values
    retrains: int  # since the last training from scratch
    rows: int  # trained on since then
    training: TrainingReport
    sha256: dict[str, str]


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
        before, now = self.handover.design, design(config)
        parts = [part for part in before | now if before.get(part) != now.get(part)]
        # A size that is now written may be the default's, where large data had raised it.
        trained, written = self.handover.training.model, LARGE_MODEL.keys() & config.model.model_fields_set
        is_resized = any(getattr(config.model, key) != getattr(trained, key) for key in written)
        return [*parts, "model"] if is_resized and "model" not in parts else parts


def design(config: Config) -> dict[str, str]:
    data, plan = config.data, unfitted(config.features, feature_columns(config.features, config.data))
    return {
        "label or time": digest([label_column(data), time_column(data)]),
        "side tables": digest([[join.key, join.take] for join in data.join]),
        "features": digest(plan.model_dump(exclude={"coders": {"__all__": {"min_count", "max_size"}}})),
        "model": _layers(config.model),
        **({"id": digest(id_columns(data))} if data.id else {}),
    }


def _layers(model: ModelConfig) -> str:
    """A HugeCTR file's notes and its regulariser follow `train` and the machine, and change no layer."""
    return digest(
        model.model_dump(exclude={"file": True, "resolved": {"notes": True, "graph": {"l1", "l2"}}})
    )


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
            design=design(config),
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
        design(config),
        tuned,
        config.serving.tables,
    ]
    return run_stage("handover", inputs, build)
