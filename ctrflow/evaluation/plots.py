"""ROC and calibration plots. They use no pyplot, and so no window and no global state."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ctrflow.evaluation.metrics import Scoreboard


def draw_plots(board: Scoreboard, folder: Path) -> None:
    false, true = board.roc_curve()
    shown = np.linspace(0, len(false) - 1, min(len(false), 2000)).astype(int)
    title = f"ROC on {board.rows:,} test rows (AUC {board.metrics().auc:.4f})"
    _draw(
        false[shown], true[shown], "-", title, "False positive rate", "True positive rate", folder / "roc.png"
    )
    predicted, observed = board.calibration_curve()
    title = f"Calibration on {board.rows:,} test rows"
    _draw(predicted, observed, "o-", title, "Mean score", "Click rate", folder / "calibration.png")


def _draw(x: np.ndarray, y: np.ndarray, style: str, title: str, x_name: str, y_name: str, path: Path) -> None:
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color="grey", linestyle=":")
    axes.plot(x, y, style)
    top = 1.03 * max(x.max(), y.max())
    axes.set(title=title, xlabel=x_name, ylabel=y_name, xlim=(0, top), ylim=(0, top))
    figure.savefig(path, dpi=110)
