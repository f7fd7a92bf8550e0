"""The evaluation's plots. They are drawn without pyplot, so they need no display and no global state."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctrflow.errors import MAX_NAME, quote
from ctrflow.evaluation.metrics.importance import Importance
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.evaluation.metrics.slices import ColumnSlices
from ctrflow.evaluation.reports.evaluation import Evaluation
from ctrflow.records import Record

MAX_POINTS = 2000  # a curve is thinned to about this many steps
MAX_BARS = 40  # the most columns in the importance plot; evaluation.json has all of them


class LearningCurves(Record):
    """A training's progress. Each tuple has one value for each validation."""

    epochs: tuple[float, ...]  # how many epochs had passed, with fractions
    train_logloss: tuple[float, ...]
    validation_logloss: tuple[float, ...]
    validation_auc: tuple[float, ...]
    kept_epoch: float  # the point whose weights were kept


def draw_plots(board: Scoreboard, found: Evaluation, curves: LearningCurves | None, folder: Path) -> None:
    """Writes each plot into `folder` as a PNG file. `board` holds the main task's test rows."""
    with warnings.catch_warnings():
        # Users' names and values may be in a script that Matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        for name, figure in _figures(board, found, curves):
            figure.savefig(folder / f"{name}.png", dpi=100)


def _figures(
    board: Scoreboard, found: Evaluation, curves: LearningCurves | None
) -> Iterator[tuple[str, Figure]]:
    """Yields each plot, with the stem of its file's name."""
    metrics, rows = found.metrics, f"{board.rows:,} {'weighted ' if found.weight else ''}test rows"

    figure, axes = _square(
        f"ROC on {rows}\nAUC {metrics.auc:.4f}", "False positive rate", "True positive rate"
    )
    axes.axline((0, 0), slope=1, color="grey", linestyle=":")
    axes.plot(*_thinned(*board.roc_curve()))
    yield "roc", figure

    figure, axes = _square(
        f"Precision and recall on {rows}\nPR-AUC {metrics.pr_auc:.4f}", "Recall", "Precision"
    )
    recall, precision = _thinned(*board.precision_recall_curve())
    axes.step([0, *recall], [precision[0], *precision], where="pre")
    axes.axhline(board.click_rate(), color="grey", linestyle=":", label="click rate")
    axes.set_ylim(0, 1.05 * precision[recall >= 0.01].max())  # the first few rows would dwarf rare clicks
    axes.legend(loc="best")
    yield "precision-recall", figure

    note = (
        f"error {metrics.calibration_error:.2g}, predicted / observed {metrics.predicted_over_observed:.3f}"
    )
    figure, axes = _square(f"Calibration on {rows}\n{note}", "Mean score", "Click rate")
    curve = board.calibration_curve()
    top = 1.03 * np.max(curve)
    axes.axline((0, 0), slope=1, color="grey", linestyle=":")
    axes.plot(*curve, "o-")
    axes.set(xlim=(0, top), ylim=(0, top))
    yield "calibration", figure

    for number, column in enumerate(found.slices, 1):  # column names stay out of file names
        yield f"slices-{number}", _slices(column, metrics.auc, rows)
    if found.importance:
        yield "importance", _importance(found.importance)
    if curves:
        yield "learning-curves", _learning_curves(curves)


def _square(title: str, x_name: str, y_name: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.5, 5.5))
    axes = figure.add_axes((0.15, 0.1, 0.8, 0.79), xlabel=x_name, ylabel=y_name)
    axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    axes.set_title(title, fontsize=11)
    return figure, axes


def _thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thins a curve whose x rises from 0 to 1 to the points on both sides of MAX_POINTS even steps in x.

    Taking every nth point would lose the curve's shape, since rare clicks put most of its rise in few points.
    """
    after = np.searchsorted(x, np.linspace(0, 1, MAX_POINTS))
    shown = np.unique(np.clip([0, *(after - 1), *after, len(x)], 0, len(x) - 1))
    return x[shown], y[shown]


def _bars(names: Sequence[str], title: str) -> tuple[Figure, list[Axes]]:
    """Returns two panels side by side, with a line for each name. Users' text is not parsed as TeX."""
    size = 7.5 + 0.11 * max(map(len, names)), 1.6 + 0.26 * len(names)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    grid = list(figure.subplots(1, 2))
    for axes in grid:
        axes.set(ylim=(len(names) - 0.5, -0.5), yticks=[])
        axes.locator_params("x", nbins=5)
    grid[0].set_yticks(range(len(names)), names, fontsize=9, parse_math=False)
    return figure, grid


def _slices(column: ColumnSlices, overall_auc: float, rows: str) -> Figure:
    names = [f"{piece.label}  ({piece.rows:,})" for piece in column.slices]
    figure, (left, right) = _bars(names, f"By {quote(column.column)}, on {rows}")
    for place, piece in enumerate(column.slices):
        if piece.note:
            left.text(0.02, place, piece.note, transform=left.get_yaxis_transform(), va="center", fontsize=8)
    places = np.arange(len(names))
    for axes in (left, right):
        axes.hlines(places[1::2], 0, 1, "0.93", lw=12, transform=axes.get_yaxis_transform(), zorder=0)
    left.axvline(overall_auc, color="grey", linestyle=":")
    left.plot([np.nan if piece.auc is None else piece.auc for piece in column.slices], places, "o")
    left.set_xlabel("AUC (dotted: of all rows)")
    right.plot([piece.click_rate for piece in column.slices], places, "o", color="C2", label="click rate")
    right.plot([piece.mean_score for piece in column.slices], places, "x", color="C1", label="mean score")
    right.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize=9)
    return figure


def _importance(importance: Importance) -> Figure:
    shown = importance.columns[:MAX_BARS]
    title = f"Permutation importance on {importance.rows:,} validation rows"
    if len(shown) < len(importance.columns):
        title += f": the first {len(shown)} of {len(importance.columns):,} columns"
    figure, (left, right) = _bars([quote(entry.column, MAX_NAME)[1:-1] for entry in shown], title)
    errors = [entry.standard_error for entry in shown]
    left.barh(range(len(shown)), [entry.logloss_rise for entry in shown], xerr=errors)
    left.set_xlabel("Rise in log loss, with its standard error")
    right.barh(range(len(shown)), [entry.auc_drop for entry in shown], color="C1")
    right.set_xlabel("Drop in AUC")
    return figure


def _learning_curves(curves: LearningCurves) -> Figure:
    figure = Figure(figsize=(10, 4))
    loss, auc = figure.subplots(
        1, 2, gridspec_kw={"left": 0.08, "right": 0.98, "bottom": 0.13, "wspace": 0.25}
    )
    loss.plot(curves.epochs, curves.train_logloss, ".-", label="train, since the last point")
    loss.plot(curves.epochs, curves.validation_logloss, ".-", color="C2", label="validation")
    auc.plot(curves.epochs, curves.validation_auc, ".-", color="C2")
    for axes, name in ((loss, "Log loss"), (auc, "Validation AUC")):
        axes.axvline(curves.kept_epoch, color="grey", linestyle=":", label="the weights that were kept")
        axes.set(xlabel="Epoch", title=name, xlim=(0, None))
    loss.legend()
    return figure
