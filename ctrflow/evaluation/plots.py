"""ROC and calibration plots. They use no pyplot, and so no window and no global state."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ctrflow.evaluation.metrics import auc, calibration_curve, roc_curve


def draw_plots(labels: np.ndarray, scores: np.ndarray, folder: Path) -> None:
    false, true = roc_curve(labels, scores)
    shown = np.linspace(0, len(false) - 1, min(len(false), 2000)).astype(int)
    title = f"ROC on {len(labels):,} test rows (AUC {auc(labels, scores):.4f})"
    _draw(
        false[shown], true[shown], "-", title, "False positive rate", "True positive rate", folder / "roc.png"
    )
    predicted, observed = calibration_curve(labels, scores)
    title = f"Calibration on {len(labels):,} test rows"
    _draw(predicted, observed, "o-", title, "Mean score", "Click rate", folder / "calibration.png")


def _draw(x: np.ndarray, y: np.ndarray, style: str, title: str, x_name: str, y_name: str, path: Path) -> None:
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color="grey", linestyle=":")
    axes.plot(x, y, style)
    top = 1.03 * max(x.max(), y.max())
    axes.set(title=title, xlabel=x_name, ylabel=y_name, xlim=(0, top), ylim=(0, top))
    figure.savefig(path, dpi=110)
