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


class ValidationCounts(NamedTuple):
    rows: int  # of a weight over 0
    logloss: float  # not from the bins
    logits: np.ndarray  # the centres of the bins in use
    others: np.ndarray  # the weight of non-clicks in each
    clicks: np.ndarray

    def metrics(self) -> Metrics:
        labels, scores = np.repeat([0, 1], len(self.logits)), np.tile(1 / (1 + np.exp(-self.logits)), 2)
        board = Scoreboard().add(labels, scores, np.concatenate([self.others, self.clicks]))
        return Metrics(auc=board.metrics().auc, logloss=self.logloss)

    def calibration(self) -> Calibration:
        return fit_calibration(self.logits, self.others, self.clicks, self.rows)


@torch.no_grad()
def tally(step: Step, loader: Loader, shift: float, group: ProcessGroup) -> ValidationCounts:
    """`shift` is added to every logit. If one is not finite, neither is the log loss."""
    counts = torch.zeros(2 * BINS, dtype=torch.int64, device=step.device)
    totals = torch.zeros(3, dtype=torch.float64, device=step.device)
    for batch in step.network.feed(loader.in_order()):
        logits, labels, weights = (
            step.logits(batch).double() + shift,
            batch.labels.double(),
            batch.weights.double(),
        )
        losses = binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
        totals += torch.stack([losses, weights.sum(), weights.sign().sum()])
        bins = ((logits.nan_to_num() + REACH) * (BINS / 2 / REACH)).clamp(0, BINS - 1).floor() + BINS * labels
        counts.index_add_(0, bins.long(), (weights * (loader.batch_size * _UNIT)).ceil().long())
    others, clicks = group.sum(counts).view(2, BINS).cpu().numpy() / _UNIT
    used, (loss, weight, rows) = np.flatnonzero(others + clicks), group.sum(totals).tolist()
    centres = (used + 0.5) * (2 * REACH / BINS) - REACH
    return ValidationCounts(
        int(rows), loss / weight if weight else math.nan, centres, others[used], clicks[used]
    )
