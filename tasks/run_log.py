"""What MLflow is told about a run, gathered from the stages' reports."""

from dataclasses import dataclass
from pathlib import Path

from prefect.runtime import flow_run

from ctrflow import __version__
from ctrflow.config.schema import Config
from ctrflow.data.split import SplitSummary
from ctrflow.evaluation.stage import PLOTS, Evaluation
from ctrflow.registry.tracking import Point, RunLog
from ctrflow.training.caching import CacheReport
from ctrflow.training.report import TrainingReport


@dataclass(frozen=True)
class StageFolders:
    split: Path
    weights: Path
    caches: Path
    bundle: Path
    evaluation: Path


def describe_run(config: Config, folders: StageFolders) -> RunLog:
    data, training = SplitSummary.read(folders.split), TrainingReport.read(folders.weights)
    test, caches = Evaluation.read(folders.evaluation).metrics, CacheReport.read(folders.caches)
    points = [
        Point("test/auc", test.auc),
        Point("test/logloss", test.logloss),
        Point("train/rows_per_second", training.rows_per_second),
        Point("train/best_step", training.best.step),
        *(Point(f"rows/{part}", rows) for part, rows in data.rows.items()),
    ]
    for check in training.history:
        points.append(Point("train/logloss", check.train_logloss, check.step))
        points.append(Point("validation/logloss", check.metrics.logloss, check.step))
        points.append(Point("validation/auc", check.metrics.auc, check.step))
    if caches.savings:
        points.append(Point("cache/rows_saved", caches.rows_saved))

    sections = config.model_dump(mode="json", exclude={"name"})
    params = {
        f"{section}.{key}": value for section, keys in sections.items() for key, value in (keys or {}).items()
    }
    chosen = {f"train.{key}": getattr(training, key) for key in ("batch_size", "embedding_learning_rate")}
    tags = {
        "ctrflow.version": __version__,
        "ctrflow.data_fingerprint": data.fingerprint,
        "ctrflow.prefect_flow_run": str(flow_run.id),
        **{f"ctrflow.{key}": value for key, value in training.path},
    }
    documents = {"config.json": config, "data.json": data, "training.json": training, "cache.json": caches}
    return RunLog(
        params=params | chosen,
        tags=tags,
        points=points,
        documents={name: record.model_dump_json(indent=1) for name, record in documents.items()},
        plots=folders.evaluation / PLOTS,
        auc=test.auc,
        logloss=test.logloss,
    )
