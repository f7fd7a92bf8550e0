import importlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.operations import MonitorConfig
from ctrflow.data.readers.frames import read_rows
from ctrflow.evaluation.drift.baseline import Baseline, ScoredTable, measure_auc, read_signals
from ctrflow.evaluation.drift.detection import Drift, Finding, find_drift
from tests.synthetic import click_log


@pytest.fixture
def alarms(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("drift_alarms")


def drifted(built, log, **settings):
    bundle = Bundle(built.bundle)
    scored = ScoredTable.of(bundle, read_rows(log, bundle.signature.inputs))
    auc = measure_auc(log["clicked"].to_numpy(), scored.scores[:, 0])
    drift = find_drift(
        Baseline.read(built.bundle), read_signals(bundle, scored), auc, MonitorConfig(**settings)
    )
    return {(finding.column, finding.kind) for finding in drift.drifted}


def changed(name, change):
    log = click_log(2000, seed=5)
    values = change(log[name].to_numpy(), np.random.default_rng(0).random(len(log)))
    return log.set_column(log.column_names.index(name), name, pa.array(values, from_pandas=True))


@pytest.mark.parametrize(
    ("name", "change", "found"),
    [
        ("price", lambda v, _: v * 2, ("price", "values")),
        ("price", lambda v, u: np.where(u < 0.3, np.nan, v), ("price", "nulls")),
        ("price", lambda v, _: v * np.nan, ("price", "nulls")),
        ("city", lambda v, u: np.where(u < 0.3, "Oslo", v), ("city", "values")),
        ("user", lambda v, u: np.where(u < 0.25, v + 1000, v), ("user", "unknown ids")),
        ("tags", lambda v, u: np.where(u < 0.3, "", v), ("tags", "lengths")),
        ("tags", lambda v, u: np.where(u < 0.5, v + "|new", v), ("tags", "unknown ids")),
        ("price", lambda v, _: v * 20, ("score", "scores")),
        ("clicked", lambda v, u: np.where(u < 0.25, 1 - v, v), ("", "AUC")),
    ],
)
def test_each_kind_of_drift_is_named_and_no_other_column_is(built, name, change, found):
    drifts = drifted(built, changed(name, change))
    assert found in drifts
    assert {column for column, _ in drifts} <= {name, "score", ""}


@pytest.mark.parametrize(
    ("findings", "said"),
    [
        ([("values", 0.05, False)], "nothing has drifted"),
        ([("values", 0.8, False)], 'the values of "c" moved by 80%. That may be chance, so it does not'),
        ([("values", 1, True), ("nulls", 0.95, True)], 'the share of nulls in "c" moved by 95%'),
        ([("values", 1, True), ("nulls", 0.2, True)], 'the values of "c" moved by 100%; the share of nulls'),
    ],
)
def test_the_summary_hides_no_large_change_and_tells_none_twice(findings, said):
    findings = [Finding(column="c", kind=k, size=size, p_value=0.1, is_drift=d) for k, size, d in findings]
    drift = Drift(rows=200, findings=findings, auc=None, baseline_auc=None)
    assert drift.summary(MonitorConfig()).startswith(said)


def test_a_column_can_be_ignored(built):
    assert not drifted(built, changed("city", lambda v, _: v[:1].repeat(len(v))), ignore="city")


def test_a_real_model_raises_no_alarm_on_more_of_the_same(every_operator):
    windows = [click_log(rows, seed, start=10**6 * seed) for seed in range(1, 21) for rows in (200, 3000)]
    assert not any(drifted(every_operator, window) for window in windows)


@pytest.mark.parametrize(("sizes", "session"), [((500, 200), 1), ((1000, 5000), 10), ((20_000, 1000), 100)])
def test_at_most_one_undrifted_window_in_a_hundred_raises_an_alarm(alarms, sizes, session):
    rng = np.random.default_rng(1)
    trials = [alarms.trial(rng, sizes, session, ["nulls", *[None] * 5], MonitorConfig()) for _ in range(40)]
    found = np.array([[bool(window.drifted) for window in windows] for windows in trials])
    assert found[:, 0].mean() > 0.8
    assert found[:, 1:].mean() <= 0.01


def test_auc_and_its_variance():
    rng, aucs = np.random.default_rng(0), []
    for _ in range(300):
        scores = rng.normal(size=500).round(1)
        aucs.append(measure_auc(labels := (rng.logistic(size=500) < scores - 1).astype(np.int8), scores))
    assert aucs[-1].value == pytest.approx(roc_auc_score(labels, scores))
    assert 0.9 < np.mean([auc.variance for auc in aucs]) / np.var([auc.value for auc in aucs]) < 1.4
    assert measure_auc(np.zeros(5), np.arange(5)) is None
