"""The AUC that the profile and `init` share agrees with scikit-learn's."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from ctrflow.data.auc import auc


@pytest.mark.parametrize("distinct", [1, 5, 10**6])
def test_rows_and_groups_of_rows_give_scikit_learns_auc(distinct):
    rng = np.random.default_rng(0)
    scores, weights = rng.integers(distinct, size=500), rng.random(500)
    labels = (rng.random(500) < 0.2 + 0.5 * scores / distinct).astype(np.int8)
    assert auc(scores, labels, 1 - labels) == pytest.approx(roc_auc_score(labels, scores))
    values, groups = np.unique(scores, return_inverse=True)
    clicks, non_clicks = np.bincount(groups, weights * labels), np.bincount(groups, weights * (1 - labels))
    expected = roc_auc_score(labels, scores, sample_weight=weights)
    assert auc(values, clicks, non_clicks) == pytest.approx(expected)
