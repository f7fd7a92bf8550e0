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

BINS, REACH = 1 << 16, 16.0  # logits from -REACH to REACH, so those within 0.0005 count as ties for the AUC
_UNIT = 1 << 20  # of the mean weight. Whole numbers give one sum in whatever order atomics add them


class LogitHistogram(NamedTuple):
    """One task's logits on the validation rows, counted in narrow bins."""

    rows: int  # that have a weight over 0
    logloss: float  # of the logits themselves, not of the bins
    logits: np.ndarray  # the centres of the bins in use
    others: np.ndarray  # the weight of non-clicks in each bin
    clicks: np.ndarray  # the weight of clicks in each bin

    def metrics(self) -> Metrics:
        """The AUC and the log loss."""
        labels, scores = np.repeat([0, 1], len(self.logits)), np.tile(1 / (1 + np.exp(-self.logits)), 2)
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
    counts = torch.zeros(tasks * 2 * BINS, dtype=torch.int64, device=device)
    totals = torch.zeros(3, tasks, dtype=torch.float64, device=device)
    first_bins = torch.arange(tasks, device=device) * (2 * BINS)
    for batch in step.network.feed(loader.in_order()):
        logits, labels, weights = step.logits(batch).double(), batch.labels.double(), batch.weights.double()
        logits[:, 0] += shift
        losses = binary_cross_entropy_with_logits(logits, labels, weights, reduction="none")
        totals += torch.stack([losses, weights, weights.sign()]).sum(1)
        bins = ((logits.nan_to_num() + REACH) * (BINS / 2 / REACH)).clamp(0, BINS - 1).floor() + BINS * labels
        units = (weights * (loader.batch_size * _UNIT)).ceil().long()
        counts.index_add_(0, (bins.long() + first_bins).flatten(), units.flatten())
    by_task = group.sum(counts).view(tasks, 2, BINS).cpu().numpy() / _UNIT
    return [_histogram(*own, *sums) for own, sums in zip(by_task, group.sum(totals).T.tolist(), strict=True)]


def _histogram(
    others: np.ndarray, clicks: np.ndarray, loss: float, weight: float, rows: float
) -> LogitHistogram:
    used = np.flatnonzero(others + clicks)
    centres = (used + 0.5) * (2 * REACH / BINS) - REACH
    return LogitHistogram(
        int(rows), loss / weight if weight else math.nan, centres, others[used], clicks[used]
    )
