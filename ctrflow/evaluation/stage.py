"""The evaluate stage: the bundle scores the test rows, as it will score requests."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from ctrflow.bundle.manifest import bundle_digest
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.split import SplitSummary, read_column, read_part
from ctrflow.evaluation.metrics import Metrics, measure
from ctrflow.evaluation.plots import draw_plots
from ctrflow.records import StoredRecord
from ctrflow.stages import run_stage

PLOTS = "plots"


class Evaluation(StoredRecord):
    FILE: ClassVar[str] = "evaluation.json"

    metrics: Metrics


def evaluate_bundle(bundle: Path, split: Path) -> Path:
    def build(folder: Path) -> None:
        labels, scores = held_out_labels(split), held_out_scores(Bundle(bundle), split)
        Evaluation(metrics=measure(labels, scores)).write(folder)
        (folder / PLOTS).mkdir()
        draw_plots(labels, scores, folder / PLOTS)

    return run_stage("evaluate", [bundle_digest(bundle), split], build)


def held_out_labels(split: Path) -> np.ndarray:
    return read_column(split, "test", SplitSummary.read(split).label)


def held_out_scores(bundle: Bundle, split: Path) -> np.ndarray:
    return np.concatenate([bundle._score_table(table) for table in read_part(split, "test")])
