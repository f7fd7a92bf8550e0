"""The metrics, documents and plots that MLflow gets about an evaluation."""

import re
from collections.abc import Iterator
from pathlib import Path

from ctrflow.config.schema import EvaluationConfig
from ctrflow.evaluation.reports.evaluation import PLOTS, Evaluation
from ctrflow.registry.tracking import Point, RunLog
from ctrflow.stages import digest

MAX_KEY_PART = 60  # characters
MAX_IMPORTANCES = 100  # the most columns that get a metric; evaluation.json has all of them


def describe_evaluation(config: EvaluationConfig, folder: Path) -> RunLog:
    """Returns what to log to MLflow from the folder of an evaluate stage.

    The settings become a tag, since a version can be evaluated again and MLflow's parameters cannot change.
    """
    found = Evaluation.read(folder)
    return RunLog(
        params={},
        tags={"ctrflow.evaluation": config.model_dump_json()},
        points=[Point(key, value) for key, value in _figures(found) if value is not None],
        documents={Evaluation.FILE: found.model_dump_json(indent=1)},
        plots={"plots": folder / PLOTS},
    )


def _figures(found: Evaluation) -> Iterator[tuple[str, float | None]]:
    yield from ((f"test/{name}", value) for name, value in found.metrics)
    for label, metrics in found.tasks.items():
        yield from ((f"tasks/{key_part(label)}/{name}", value) for name, value in metrics)
    if found.users:
        yield "test/judged_users", found.users.judged_users
    for column in found.slices:
        for piece in column.slices:
            value = f".{piece.kind}" if piece.value is None else key_part(piece.value)
            for name in ("rows", "auc", "logloss", "click_rate", "mean_score"):
                yield f"slices/{key_part(column.column)}/{value}/{name}", getattr(piece, name)
    for entry in found.importance.columns[:MAX_IMPORTANCES] if found.importance else ():
        yield f"importance/{key_part(entry.column)}", entry.logloss_rise


def key_part(text: str) -> str:
    """Returns a user's text in a form that is safe as one part of an MLflow metric's key.

    MLflow refuses most punctuation, and reads a key as a path. Text that has to change gains a digest, so
    that `$5` and `€5` stay apart. No result starts with a full stop.
    """
    safe = re.sub(r"^\.|[^\w.\- ]", "_", text)[:MAX_KEY_PART]
    return text if safe == text else f"{safe}-{digest(text)[:8]}"
