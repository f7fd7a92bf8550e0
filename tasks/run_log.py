"""The parameters, metrics and files that MLflow gets about a run, gathered from the stages' reports."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.data.sources.urls import without_secrets
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.records import Record
from ctrflow.registry.tracking import Point, RunLog
from ctrflow.tasks.cache_log import describe_caches
from ctrflow.tasks.evaluation_log import describe_evaluation, key_part
from ctrflow.training.checkpoints.handover import Handover
from ctrflow.training.report import Validation

SECTIONS = {"data", "features", "model", "train", "cache", "promotion", "serving"}  # logged as parameters
CURVES = "at_each_step"  # the first section of charts on a run's page


@dataclass(frozen=True)
class StageFolders:
    """The folders that a run's stages have made."""

    split: Path
    profile: Path
    caches: Path | None  # None if nothing was trained, and only the side tables are new
    bundle: Path
    evaluation: Path
    handover: Path


def describe_data(config: Config, split: Path, profile: Path, tags: Mapping[str, str]) -> RunLog:
    """Returns the part of a run's log that is known before training: the config, the rows and the profile."""
    data = SplitSummary.read(split)
    counts = [*data.rows.items(), ("bad", data.bad_rows), ("withheld", data.withheld_rows)]
    counts += [("copied", data.copied_rows), ("corrected", data.corrected_rows)]
    clicks = [
        Point(f"events/{key_part(label)}/{kind}", count)
        for label, own in data.events.items()
        for kind, count in own.model_dump(exclude={"closed_until"}).items()
    ]
    versions = ", ".join(f"{table} at {version}" for table, version in data.snapshots.items())
    snapshots = {"ctrflow.data_snapshots": versions} if versions else {}
    sections = config.model_dump(mode="json", include=SECTIONS)
    if config.cache.enabled is None:
        sections["cache"]["enabled"] = "auto"
    return RunLog(
        params={f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()},
        tags={**tags, "ctrflow.data_fingerprint": data.fingerprint, **snapshots},
        points=[*(Point(f"rows/{kind}", rows) for kind, rows in counts), *clicks],
        documents={
            name: without_secrets(text)
            for name, text in _as_json({"config.json": config, "data.json": data}).items()
        },
        plots={"profile": profile},
    )


def describe_training_curves(history: Iterable[Validation]) -> list[Point]:
    """Returns the train and validation metrics of each validation, at its training step.

    MLflow sorts a run's charts by name, so each curve has a second name that sorts before all other metrics.
    """
    return [
        Point(name, value, check.step)
        for check in history
        for metric, value in (
            ("train/logloss", check.train_logloss),
            ("validation/logloss", check.metrics.logloss),
            ("validation/auc", check.metrics.auc),
        )
        for name in (metric, f"{CURVES}/{metric.replace('/', '_')}")
    ]


def describe_run(config: Config, folders: StageFolders, tags: Mapping[str, str]) -> RunLog:
    """Returns all that is logged to MLflow when a version is registered."""
    before = describe_data(config, folders.split, folders.profile, tags)
    if not folders.caches:
        return before
    training = Handover.read(folders.handover).training
    test = describe_evaluation(config.evaluation, folders.evaluation)
    caches = describe_caches(folders.caches)
    points = [  # a run's overview lists its metrics in this order
        *test.points,
        *describe_training_curves(training.history),
        *before.points,
        *caches.points,
        Point("train/rows_per_second", training.rows_per_second),
        Point("train/startup_seconds", training.startup_seconds),
        Point("train/peak_memory_bytes", training.peak_memory_bytes),
        Point("train/best_step", training.best.step),
        Point("calibration/scale", training.calibration.scale),
        Point("calibration/shift", training.calibration.shift),
        *([] if training.hit_rate is None else [Point("train/hit_rate", training.hit_rate)]),
    ]

    chosen = {f"train.{key}": getattr(training, key) for key in ("batch_size", "embedding_learning_rate")}
    chosen |= {f"model.{key}": value for key, value in training.model.written.items()}
    return RunLog(
        params={**before.params, **chosen},
        tags={
            **before.tags,
            **test.tags,
            **caches.tags,
            **{f"ctrflow.{key}": str(value) for key, value in training.path},
        },
        points=points,
        documents={
            **before.documents,
            **test.documents,
            **caches.documents,
            **_as_json({"training.json": training}),
        },
        plots={**before.plots, **test.plots, **caches.plots},
    )


def _as_json(records: dict[str, Record]) -> dict[str, str]:
    return {name: record.model_dump_json(indent=1) for name, record in records.items()}
