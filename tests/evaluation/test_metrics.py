import numpy as np
import pytest
from sklearn import calibration, metrics

from ctrflow.evaluation.metrics.scoreboard import Scoreboard


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_metrics_match_scikit_learn_with_ties(decimals, weighted):
    rng = np.random.default_rng(decimals)
    scores = rng.random(500).round(decimals).clip(0.01, 0.99)
    labels = (rng.random(500) < scores).astype(np.int8)
    weights = rng.exponential(size=500) * (rng.random(500) < 0.8) if weighted else None
    board = Scoreboard()
    for rows in (slice(99), slice(99, None)):
        board.add(labels[rows], scores[rows], weights[rows] if weighted else None)

    def theirs(metric, scores=scores):
        return metric(labels, scores, sample_weight=weights)

    rate, loss = np.average(labels, weights=weights), theirs(metrics.log_loss)
    assert (board.rows, board.clicks) == (500, labels.sum())
    assert board.metrics().auc == pytest.approx(theirs(metrics.roc_auc_score))
    assert board.metrics().logloss == pytest.approx(loss)
    assert board.pr_auc() == pytest.approx(theirs(metrics.average_precision_score))
    assert board.normalized_entropy() == pytest.approx(loss / theirs(metrics.log_loss, np.full(500, rate)))
    assert board.constant_log_loss(0.2) == pytest.approx(theirs(metrics.log_loss, np.full(500, 0.2)))
    assert board.mean_score() == pytest.approx(np.average(scores, weights=weights))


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
    board = Scoreboard().add(draws < scores, scores)
    np.testing.assert_allclose(board.calibration_curve(), expected[::-1])
    assert board.calibration_error() == pytest.approx(np.abs(expected[0] - expected[1]).mean())


def test_a_whole_weight_calibrates_as_that_many_copies_of_the_row():
    rng = np.random.default_rng(0)
    (scores, draws), copies = rng.random((2, 1000)), rng.integers(0, 5, 1000)
    weighted = Scoreboard().add(draws < scores, scores, copies)
    copied = Scoreboard().add((draws < scores).repeat(copies), scores.repeat(copies))
    np.testing.assert_allclose(weighted.calibration_curve(), copied.calibration_curve())
    assert weighted.calibration_error() == pytest.approx(copied.calibration_error())


def test_a_certain_mistake_has_a_finite_loss():
    assert Scoreboard().add(np.array([0, 1]), np.array([1, 0], np.float32)).log_loss() == pytest.approx(
        -np.log(1e-7)
    )


def test_auc_of_one_class_is_an_error():
    with pytest.raises(ValueError, match="one class"):
        Scoreboard().add(np.ones(3), np.arange(3) / 3).metrics()
    with pytest.raises(ValueError, match="one class"):
        Scoreboard().add(np.array([0, 1, 1]), np.arange(3) / 3, np.array([0, 1, 2])).metrics()
