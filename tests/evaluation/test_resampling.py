import numpy as np
import pytest
from scipy import stats

from ctrflow.evaluation.metrics.resampling import BLOCKS, resample_ratio


def test_bounds_on_a_normal_mean_are_students_and_repeat():
    values = np.random.default_rng(0).normal(3, 2, BLOCKS)
    found = resample_ratio(values, np.ones(BLOCKS), 0.95)
    expected = stats.t.interval(0.9, BLOCKS - 1, values.mean(), stats.sem(values))
    assert found.estimate == pytest.approx(values.mean())
    assert (found.low, found.high) == pytest.approx(expected, abs=0.15 * stats.sem(values))
    assert found == resample_ratio(values, np.ones(BLOCKS), 0.95)


def test_the_upper_bound_holds_for_few_skewed_blocks():
    rng, used = np.random.default_rng(0), np.arange(BLOCKS) < 30
    bounds = [resample_ratio(used * rng.exponential(size=BLOCKS), used * 1.0, 0.95).high for _ in range(200)]
    assert 0.91 <= np.mean(np.array(bounds) >= 1) <= 0.99


def test_blocks_without_spread_give_a_point():
    found = resample_ratio(np.full(BLOCKS, 2.0), np.ones(BLOCKS), 0.95)
    assert (found.low, found.estimate, found.high) == (2, 2, 2)
