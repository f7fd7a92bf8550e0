"""Scoring the validation rows. Their logits stay on the device, and only a histogram of them leaves it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from ctrflow.evaluation.metrics.calibration import Calibration, fit_calibration
from ctrflow.evaluation.metrics.scoreboard import Metrics, Scoreboard
from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.loading.loader import Loader
from ctrflow.training.loop.step import Step

# The bins cover logits from -REACH to REACH, so logits within 0.0005 of each other can tie in the AUC.
BINS, REACH = 1 << 16, 16.0
# Weights are counted as integers, with this many for the mean weight, so the order of atomics changes no sum.
_UNIT = 1 << 20


class LogitHistogram(NamedTuple):
    """One task's logits on the validation rows, counted in narrow bins."""

    rows: int  # how many rows have a weight over 0
    logloss: float  # computed from the exact logits, not from the bins
    logits: np.ndarray  # the centres of the bins in use
    others: np.ndarray  # the weight of non-clicks in each bin
    clicks: np.ndarray  # the weight of clicks in each bin

    def metrics(self) -> Metrics:
        """The AUC and the log loss."""
        labels = np.repeat([0, 1], len(self.logits))
        scores = np.tile(1 / (1 + np.exp(-self.logits)), 2)
        board = Scoreboard().add(labels, scores, np.concatenate([self.others, self.clicks]))
        return Metrics(auc=board.metrics().auc, logloss=self.logloss)

    def calibration(self) -> Calibration:
        """The scale and the shift that make these logits fit their labels best."""
        return fit_calibration(self.logits, self.others, self.clicks, self.rows)


@torch.no_grad()
def score_validation(step: Step, loader: Loader, shift: float, group: ProcessGroup) -> list[LogitHistogram]:
    """A histogram for each task, over the rows of all processes.

    `shift` is added to the main task's logits. If a logit is not finite, neither is its task's log loss.
    """
    tasks, device = step.network.architecture.fields.tasks, step.device
    counts = torch.zeros(tasks * 2 * BINS, dtype=torch.int64, device=device)  # by task, label and bin
    totals = torch.zeros(3, tasks, dtype=torch.float64, device=device)  # the loss, the weight and the rows
    first_bins = torch.arange(tasks, device=device) * (2 * BINS)
    for batch in step.network.feed(loader.in_order()):
        logits = step.logits(batch).double()
        labels, weights = batch.labels.double(), batch.weights.double()
        logits[:, 0] += shift
        losses = binary_cross_entropy_with_logits(logits, labels, weights, reduction="none")
        totals += torch.stack([losses, weights, weights.sign()]).sum(1)
        bins = ((logits.nan_to_num() + REACH) * (BINS / 2 / REACH)).clamp(0, BINS - 1).floor() + BINS * labels
        units = (weights * (loader.batch_size * _UNIT)).ceil().long()
        counts.index_add_(0, (bins.long() + first_bins).flatten(), units.flatten())
    by_task = group.sum(counts).view(tasks, 2, BINS).cpu().numpy() / _UNIT
    sums_by_task = group.sum(totals).T.tolist()
    return [_histogram(*by_label, *sums) for by_label, sums in zip(by_task, sums_by_task, strict=True)]


def _histogram(
    others: np.ndarray, clicks: np.ndarray, loss: float, weight: float, rows: float
) -> LogitHistogram:
    used = np.flatnonzero(others + clicks)
    centres = (used + 0.5) * (2 * REACH / BINS) - REACH
    return LogitHistogram(
        int(rows), loss / weight if weight else math.nan, centres, others[used], clicks[used]
    )
