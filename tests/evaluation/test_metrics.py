import numpy as np
import pytest
from sklearn import calibration, metrics

from ctrflow.evaluation.metrics import auc, calibration_curve, log_loss, measure


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_metrics_match_scikit_learn_with_ties(decimals):
    rng = np.random.default_rng(decimals)
    scores = rng.random(500).round(decimals).clip(0.01, 0.99)
    labels = (rng.random(500) < scores).astype(np.int8)
    ours = measure(labels, scores)
    assert ours.auc == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert ours.logloss == pytest.approx(metrics.log_loss(labels, scores))


def test_calibration_matches_scikit_learn():
    scores, draws = np.random.default_rng(0).random((2, 1000))
    expected = calibration.calibration_curve(draws < scores, scores, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(calibration_curve(draws < scores, scores), expected[::-1])


def test_a_certain_mistake_has_a_finite_loss():
    assert log_loss(np.array([0, 1]), np.array([1, 0], np.float32)) == pytest.approx(-np.log(1e-7))


def test_auc_of_one_class_is_an_error():
    with pytest.raises(ValueError, match="one class"):
        auc(np.ones(3), np.arange(3))
