"""The evaluate stage: the bundle scores the test rows, as it will score requests."""

from collections.abc import Iterable
from itertools import repeat
from pathlib import Path
from typing import ClassVar

import numpy as np

from ctrflow.bundle.manifest import bundle_digest
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.split import SplitSummary, read_part
from ctrflow.evaluation.metrics import Metrics, Scoreboard
from ctrflow.evaluation.plots import draw_plots
from ctrflow.records import StoredRecord
from ctrflow.stages import run_stage

PLOTS = "plots"


class Evaluation(StoredRecord):
    FILE: ClassVar[str] = "evaluation.json"

    metrics: Metrics


def evaluate_bundle(bundle: Path, split: Path) -> Path:
    def build(folder: Path) -> None:
        board = score_test_rows(Bundle(bundle), split)
        Evaluation(metrics=board.metrics()).write(folder)
        (folder / PLOTS).mkdir()
        draw_plots(board, folder / PLOTS)

    return run_stage("evaluate", [bundle_digest(bundle), split], build)


def score_test_rows(bundle: Bundle, split: Path, masks: Iterable[np.ndarray] | None = None) -> Scoreboard:
    """`masks` choose rows of each partition."""
    board, label = Scoreboard(), SplitSummary.read(split).label
    for table, mask in zip(read_part(split, "test"), repeat(None) if masks is None else masks, strict=False):
        rows = table if mask is None or mask.all() else table.filter(mask)
        if len(rows):
            board.add(rows[label.key].to_numpy(), bundle._score_table(bundle._as_requests(rows)))
    return board
