"""What MLflow is told about a run, gathered from the stages' reports."""

from dataclasses import dataclass
from pathlib import Path

from prefect.runtime import flow_run

from ctrflow import __version__
from ctrflow.config.schema import Config
from ctrflow.data.locations import without_secrets
from ctrflow.data.split import SplitSummary
from ctrflow.features.engines import pick_engine
from ctrflow.records import Record
from ctrflow.registry.tracking import Point, RunLog
from ctrflow.tasks.cache_log import describe_caches
from ctrflow.tasks.evaluation_log import describe_evaluation
from ctrflow.training.defaults import LARGE_MODEL
from ctrflow.training.report import TrainingReport


@dataclass(frozen=True)
class StageFolders:
    split: Path
    profile: Path
    weights: Path
    caches: Path
    bundle: Path
    evaluation: Path


def describe_data(config: Config, split: Path, profile: Path) -> RunLog:
    """What is known before training."""
    data = SplitSummary.read(split)
    counts = [*data.rows.items(), ("bad", data.bad_rows), ("withheld", data.withheld_rows)]
    joins = tuple(join.model_copy(update={"path": without_secrets(join.path)}) for join in config.data.join)
    shown = config.data.model_copy(update={"path": without_secrets(config.data.path), "join": joins})
    config = config.model_copy(update={"data": shown})
    sections = config.model_dump(mode="json", exclude={"name", "evaluation"})
    return RunLog(
        params={
            f"{name}.{key}": value for name, keys in sections.items() for key, value in (keys or {}).items()
        },
        tags={
            "ctrflow.version": __version__,
            "ctrflow.data_fingerprint": data.fingerprint,
            "ctrflow.prefect_flow_run": str(flow_run.id),
        },
        points=[Point(f"rows/{kind}", rows) for kind, rows in counts],
        documents=_as_json({"config.json": config, "data.json": data}),
        plots={"profile": profile},
    )


def describe_run(config: Config, folders: StageFolders) -> RunLog:
    before, training = (
        describe_data(config, folders.split, folders.profile),
        TrainingReport.read(folders.weights),
    )
    test, caches = (
        describe_evaluation(config.evaluation, folders.evaluation),
        describe_caches(folders.caches),
    )
    points = [
        *before.points,
        *test.points,
        *caches.points,
        Point("train/rows_per_second", training.rows_per_second),
        Point("train/startup_seconds", training.startup_seconds),
        Point("train/peak_memory_bytes", training.peak_memory_bytes),
        Point("train/best_step", training.best.step),
        Point("calibration/scale", training.calibration.scale),
        Point("calibration/shift", training.calibration.shift),
    ]
    for check in training.history:
        points.append(Point("train/logloss", check.train_logloss, check.step))
        points.append(Point("validation/logloss", check.metrics.logloss, check.step))
        points.append(Point("validation/auc", check.metrics.auc, check.step))

    chosen = {f"train.{key}": getattr(training, key) for key in ("batch_size", "embedding_learning_rate")}
    chosen |= {f"model.{key}": training.model.model_dump(mode="json")[key] for key in LARGE_MODEL}
    return RunLog(
        params={**before.params, **chosen, "features.engine": pick_engine(config.features)},
        tags={
            **before.tags,
            **test.tags,
            **caches.tags,
            **{f"ctrflow.{key}": value for key, value in training.path},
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
