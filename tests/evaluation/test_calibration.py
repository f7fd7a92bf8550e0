import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from ctrflow.evaluation.metrics.calibration import MAX_SCALE, MIN_SCALE, Calibration, fit_calibration


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def fit(logits, labels, weights=1.0):
    return fit_calibration(logits, (1.0 - labels) * weights, 1.0 * labels * weights, len(labels))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.5, -1), (2, 1), (1, -3)])
def test_a_weighted_histogram_gives_scikit_learns_line(scale, shift):
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(-1, 1.5, 50_000), rng.exponential(1e-3, 50_000)
    labels = rng.random(len(logits)) < sigmoid(scale * logits + shift)
    edges = np.linspace(-16, 16, 2049)
    others, clicks = (np.histogram(logits, edges, weights=weights * (labels == n))[0] for n in (0, 1))
    ours = fit_calibration((edges[1:] + edges[:-1]) / 2, others, clicks, len(logits))
    theirs = LogisticRegression(C=1e9, tol=1e-8).fit(logits[:, None], labels, weights)
    assert (ours.scale, ours.shift) == pytest.approx(
        (theirs.coef_.item(), theirs.intercept_.item()), abs=5e-3
    )


@pytest.mark.parametrize("rows", [10, 50, 300])
def test_few_rows_do_a_calibrated_model_little_harm(rows):
    rng = np.random.default_rng(rows)
    later = rng.normal(-1, 1, 2000)
    truth, harms = sigmoid(later), []

    def expected_loss(logits):
        return (truth * np.logaddexp(0, -logits) + (1 - truth) * np.logaddexp(0, logits)).mean()

    for logits in rng.normal(-1, 1, (40, rows)):
        line = fit(logits, rng.random(rows) < sigmoid(logits))
        harms.append(expected_loss(line.scale * later + line.shift) - expected_loss(later))
    assert np.mean(harms) < 0.002  # plain maximum likelihood costs about 1 / rows


@pytest.mark.parametrize("size", [1e-6, 1, 30, 1e4])
@pytest.mark.parametrize("rows", [2, 20, 2000])
def test_separable_and_reversed_rows_keep_the_order_and_lose_nothing(rows, size):
    logits = np.linspace(-size, size, rows)
    for labels in (logits > 0, logits < 0):
        line, signs = fit(logits, labels), np.where(labels, -1, 1)
        assert MIN_SCALE <= line.scale <= MAX_SCALE
        before, after = (np.logaddexp(0, signs * z).sum() for z in (logits, line.scale * logits + line.shift))
        assert after <= before


def test_reversed_and_constant_logits_are_moved_to_the_click_rate():
    labels = np.arange(5000) < 500
    for logits in (np.full(5000, 3.0), np.linspace(0, 6, 5000)):
        line = fit(logits, labels)
        scores = sigmoid(line.scale * logits + line.shift)
        assert scores.mean() == pytest.approx(0.1, abs=1e-3)
        assert log_loss(labels, scores) < 0.35


def test_no_rows_or_one_class_change_nothing():
    assert fit(np.empty(0), np.empty(0)) == fit(np.arange(5.0), np.ones(5)) == Calibration()
