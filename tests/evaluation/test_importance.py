import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import ctrflow
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import EvaluationConfig
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.data.storage import partitions
from ctrflow.evaluation.metrics import importance
from ctrflow.evaluation.metrics.importance import measure_importance
from tests.synthetic import click_log, prepare


def measure(built, split=None, **config):
    return measure_importance(Bundle(built.bundle), split or built.split, EvaluationConfig(**config))


def shuffled_by_hand(built, rows, name, weights=None):
    """The mean rise in log loss and drop in AUC, through the public `predict`."""
    model, rng = ctrflow.load(built.bundle), np.random.default_rng(1)

    def figures(table):
        scores = model.predict(table)
        return np.array(
            [f(rows["clicked"], scores, sample_weight=weights) for f in (log_loss, roc_auc_score)]
        )

    others = (rows[name].take(rng.permutation(len(rows))) for _ in range(3))
    after = np.mean([figures(rows.drop_columns(name).append_column(name, cells)) for cells in others], axis=0)
    return (after - figures(rows)) * [1, -1]


def test_it_finds_the_columns_that_matter_and_repeats_itself(built):
    found = measure(built)
    assert found == measure(built)
    assert found.rows == 400
    *useful, noise = found.columns
    assert noise.column == "city"
    assert abs(noise.logloss_rise) < 0.01
    assert all(entry.logloss_rise > 2 * entry.standard_error for entry in useful)


def test_a_small_sample_of_rare_weighted_clicks_stands_for_all_rows(built, tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 1000)
    log = click_log(16_000, seed=2)
    log = log.filter((np.array(log["clicked"]) == 0) | (np.arange(len(log)) % 10 == 0))[:6000]
    log = log.append_column("w", [np.arange(6000) % 3])
    split = prepare(tmp_path, log, data={"weight": "w", "split": [0.1, 0.8, 0.1]}).split
    found, rows = measure(built, split, importance_rows=1000), log[600:5400]
    assert found.rows == 1000
    for entry in found.columns:
        rise, drop = shuffled_by_hand(built, rows, entry.column, np.array(rows["w"]))
        assert entry.logloss_rise == pytest.approx(rise, abs=3 * entry.standard_error + 0.002)
        assert entry.auc_drop == pytest.approx(drop, abs=0.03)

    task = SplitSummary.read(split).main_task
    sample, stands_for, donors = importance._sample(split, task, 400, np.random.default_rng(0))
    counted = np.array(rows["clicked"])[np.array(rows["w"]) > 0]
    assert task.labels(sample).sum() == 200
    np.testing.assert_allclose(np.bincount(task.labels(sample), stands_for), np.bincount(counted))
    assert task.labels(donors).mean() == pytest.approx(counted.mean(), abs=0.04)
    assert counted.mean() < 0.2


def test_it_can_be_switched_off_and_wide_rows_get_a_smaller_sample(built, monkeypatch, caplog):
    assert measure(built, importance=False) is None
    monkeypatch.setattr(importance, "MAX_VALUES", 4 * 7 * 300)  # four columns, and three tags in a row
    assert measure(built).rows == pytest.approx(300, abs=15)
    monkeypatch.setattr(importance, "MAX_VALUES", 1000)
    assert measure(built) is None
    assert "evaluation.importance_rows" in caplog.text
    assert measure(built, importance_rows=200).rows == 200
