"""Measuring what one column says about the label.

Throughout, `groups` numbers each row's value from 0, and `labels` has a 0 or 1 for each row.
"""

import numpy as np

from ctrflow.data.auc import auc

FOLDS = 5
SMOOTHING = 5  # how many rows the prior counts for in a group's click rate
LEAK_AUC = 0.98  # a column that reaches this by itself is taken for a leak
# A column is a leak too if non-clicks are this much rarer among the rows in which it is set than overall.
LEAK_NON_CLICKS = 0.02
LEAK_CHANCE = 1e-6  # those rows must be so many that chance would make them all clicks less often than this


def in_bins(numbers: np.ndarray, bins: int = 32) -> np.ndarray:
    """Returns each number's quantile bin, counted from 1. NaN is in bin 0."""
    known = numbers[~np.isnan(numbers)]
    edges = np.unique(
        np.quantile(known, np.linspace(0, 1, min(bins, len(known) // 20 + 2) + 1), method="lower")
    )
    return np.where(np.isnan(numbers), 0, 1 + np.searchsorted(edges, numbers))


def held_out_rates(groups: np.ndarray, labels: np.ndarray, prior: np.ndarray | None = None) -> np.ndarray:
    """Returns each row's click rate among its group's rows in the other folds, smoothed towards `prior`."""
    folds, size = np.random.default_rng(0).integers(FOLDS, size=len(labels)), groups.max() + 1
    rows, clicks = (
        np.bincount(folds * size + groups, weights, FOLDS * size).reshape(FOLDS, size)
        for weights in (None, labels)
    )
    rows, clicks = (counts.sum(axis=0)[groups] - counts[folds, groups] for counts in (rows, clicks))
    return np.asarray((clicks + SMOOTHING * (labels.mean() if prior is None else prior)) / (rows + SMOOTHING))


def why_it_leaks(
    groups: np.ndarray, numbers: np.ndarray | None, is_set: np.ndarray, labels: np.ndarray
) -> str | None:
    """Returns how the column gives the label away, or None if it does not.

    `numbers` are the column's values if it is numeric. `is_set` marks the rows that are not null or, in a
    column without nulls, the rows that lack its commonest value.
    """
    rankings = [held_out_rates(groups, labels)]
    if numbers is not None:
        order = np.nan_to_num(numbers, nan=-1e300)
        rankings += [held_out_rates(in_bins(numbers), labels), order, -order]
    if (best := max(auc(scores, labels, 1 - labels) for scores in rankings)) >= LEAK_AUC:
        return f"it gives the label away: by itself it has an AUC of {best:.3f}"
    count, clicks = int(is_set.sum()), int(labels[is_set].sum())
    is_nearly_all = count - clicks <= LEAK_NON_CLICKS * (1 - labels.mean()) * count
    if is_nearly_all and labels.mean() ** count < LEAK_CHANCE:
        some = "all" if clicks == count else f"{clicks:,} of the"
        return f"it gives the label away: {some} {count:,} rows in which it is set are clicks"
    return None


def values_beat_order(groups: np.ndarray, numbers: np.ndarray, labels: np.ndarray) -> bool | None:
    """Returns whether equal numbers have more alike labels than their size explains, as ids do.

    The result is False if only the numbers' size tells of the label, and None if nothing does.
    """
    by_size = held_out_rates(in_bins(numbers, 16), labels)
    residuals = labels - by_size
    # Within a value, residuals of different rows are unrelated unless the value itself matters.
    sums, squares = np.bincount(groups, residuals), np.bincount(groups, residuals**2)
    spread = np.sqrt(2 * max((squares**2 - np.bincount(groups, residuals**4)).sum(), 1e-12))
    if (sums**2 - squares).sum() > 4 * spread:
        return True
    gain = (labels - labels.mean()) ** 2 - residuals**2
    return False if gain.mean() > 2 * gain.std() / np.sqrt(len(gain)) else None
