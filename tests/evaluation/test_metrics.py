import numpy as np
import pytest
from sklearn import calibration, metrics

from ctrflow.evaluation.metrics import Scoreboard


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_metrics_match_scikit_learn_with_ties(decimals):
    rng = np.random.default_rng(decimals)
    scores = rng.random(500).round(decimals).clip(0.01, 0.99)
    labels = (rng.random(500) < scores).astype(np.int8)
    ours = Scoreboard().add(labels[:99], scores[:99]).add(labels[99:], scores[99:]).metrics()
    assert ours.auc == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert ours.logloss == pytest.approx(metrics.log_loss(labels, scores))


def test_a_million_scores_take_bounded_memory_and_lose_nothing_that_shows():
    rng, board = np.random.default_rng(0), Scoreboard()
    scores = rng.beta(1, 200, 1_000_000).astype(np.float32)
    labels = rng.random(len(scores)) < scores
    for rows in np.array_split(np.arange(len(scores)), 7):
        board.add(labels[rows], scores[rows])
    assert len(board.roc_curve()[0]) <= 2**18 + 1
    assert board.metrics().auc == pytest.approx(metrics.roc_auc_score(labels, scores), abs=1e-6)


def test_calibration_matches_scikit_learn():
    scores, draws = np.random.default_rng(0).random((2, 1000))
    expected = calibration.calibration_curve(draws < scores, scores, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(Scoreboard().add(draws < scores, scores).calibration_curve(), expected[::-1])


def test_a_certain_mistake_has_a_finite_loss():
    assert Scoreboard().add(np.array([0, 1]), np.array([1, 0], np.float32)).log_loss() == pytest.approx(
        -np.log(1e-7)
    )


def test_auc_of_one_class_is_an_error():
    with pytest.raises(ValueError, match="one class"):
        Scoreboard().add(np.ones(3), np.arange(3) / 3).metrics()
