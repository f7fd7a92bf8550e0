"""The gate's checks of the data, on scores that are known and on real splits and profiles."""

import re

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit

from ctrflow.config.data import DataConfig
from ctrflow.config.promotion import PromotionConfig
from ctrflow.config.schema import Config
from ctrflow.data.profiling import plots as profile_plots
from ctrflow.data.profiling.stage import Profile, profile_data
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.clocks import DAY
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.drift.baseline import measure_auc
from ctrflow.evaluation.gate.click_rate import check_click_rate, recent_click_rates
from ctrflow.evaluation.gate.evidence import Evidence, ScoredRows
from ctrflow.evaluation.gate.judge import judge
from ctrflow.evaluation.gate.leaks import TaskRecords, check_for_leaks
from ctrflow.evaluation.metrics.resampling import BLOCKS
from tests.shop import shop_log
from tests.synthetic import run_stages

ROWS, START = 4000, 1_700_006_400
LOGIT = Column(name="logit", role="dense")
COLUMNS = [LOGIT, Column(name="counter", role="dense"), Column(name="page", role="categorical")]
TIMES = pytest.mark.parametrize("time", ["time", "number", None])


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(profile_plots, "draw_profile", lambda *arguments: None)


def day(number, rate=1.0, centre=-1.5):
    rng = np.random.default_rng(number)
    logit = rng.normal(centre, 1, ROWS)
    return {
        "time": START + number * DAY + np.arange(ROWS) * (DAY / ROWS),
        "number": number * ROWS + np.arange(ROWS),
        "logit": logit,
        "counter": rng.poisson(0.5, ROWS).astype(float),
        "page": rng.integers(10, size=ROWS),
        "clicked": (rng.random(ROWS) < rate * expit(logit)).astype(int),
    }


def split(folder, days, time="time"):
    folder.mkdir()
    for number, rows in enumerate(days):
        pq.write_table(pa.table(rows), folder / f"{number}.parquet")
    return split_data(Source.open(DataConfig(path=".", label="clicked", time=time), folder), COLUMNS)


def scored(folder):
    rows = pa.concat_tables(read_part(folder, "test"))
    return rows, rows["label:clicked"].to_numpy(), expit(rows[LOGIT.key].to_numpy())


def evidence(labels, ours, theirs):
    rows = ScoredRows(labels, np.ones(len(labels)), ours, theirs, np.arange(len(labels)) % BLOCKS)
    return Evidence(labels.mean()).add(rows)


def click_rate(folder, before, after, time="time", expected=1.0, earlier=()):
    """The champion learnt the days `before`, and predicts `expected` times a normal day's clicks."""
    its, now = SplitSummary.read(split(folder / "a", before, time)), split(folder / "b", before + after, time)
    _, labels, chance = scored(now)
    found = evidence(labels, chance * labels.mean() / chance.mean() / 2, chance * expected)
    history = [SplitSummary.read(split(folder / "c", earlier, time)).main_task] if earlier else []
    return check_click_rate(
        found,
        PromotionConfig(),
        its.main_task,
        lambda: found.reference_mean_score,
        lambda: recent_click_rates(now, its, its.main_task),
        history,
    )


@TIMES
@pytest.mark.parametrize(("days", "status"), [(1, "inconclusive"), (2, "inconclusive"), (3, "passed")])
def test_a_fall_of_the_click_rate_is_believed_once_it_has_lasted(tmp_path, time, days, status):
    check = click_rate(tmp_path, [day(0), day(1)], [day(2 + n, 0.4) for n in range(days)], time)
    assert (check.status, check.figures["click_rate_change"]) == (status, pytest.approx(0.4, abs=0.1))


def test_lost_clicks_are_noticed_where_the_test_rows_have_only_some_fifty(tmp_path):
    for number in range(10):
        (folder := tmp_path / str(number)).mkdir()
        before, after = [day(number, 0.8), day(number + 1, 0.8)], [day(number + 2, 0.32)]
        assert click_rate(folder, before, after, expected=0.8).status == "inconclusive"


def test_labels_that_are_lost_from_all_of_history_have_not_lasted(tmp_path):
    its = SplitSummary.read(split(tmp_path / "a", [day(n) for n in range(5)]))
    assert (
        len(recent_click_rates(split(tmp_path / "b", [day(n, 0.4) for n in range(6)]), its, its.main_task))
        == 2
    )


def test_a_broken_champions_predictions_do_not_make_good_labels_suspect(tmp_path):
    assert click_rate(tmp_path, [day(0)], [day(1)], expected=0.2).status == "passed"


def test_a_change_that_the_features_explain_is_no_fault_of_the_labels(tmp_path):
    check = click_rate(tmp_path, [day(0)], [day(1, centre=0.5)])
    assert (check.status, check.figures["click_rate_change"] > 2) == ("passed", True)


def test_live_click_rates_do_not_explain_away_lost_clicks(tmp_path):
    """The champion's replayed scores fall with the clicks, so they cannot tell what rate to expect."""
    config = Config.model_validate(
        {
            "name": "ads",
            "data": {"path": "*.csv", "label": "clicked", "time": "timestamp"},
            "features": {"dense": ["price"], "live": {"counters": [{"by": "item", "windows": ["6h"]}]}},
            "model": {"hidden": [16]},
            "train": {"epochs": 3, "learning_rate": 0.01},
            "evaluation": {"importance": False},
        }
    )
    shop_log(1, 2, 3, requests=1500).write_csv(tmp_path / "old.csv")
    champion = run_stages(config, tmp_path)
    shop_log(4, requests=1500).with_columns(
        clicked=pl.col("clicked") * (pl.int_range(pl.len()) % 2)
    ).write_csv(tmp_path / "new.csv")
    new = run_stages(config, tmp_path)
    verdict = judge(new.bundle, champion.bundle, new.source, new.split, config.promotion)
    checks = {check.name: check for check in verdict.checks}
    assert checks["calibration"].figures["rival_predicted_over_observed"] < 1.5  # its replayed scores
    assert (checks["click rate"].status, verdict.is_held) == ("inconclusive", True)


@pytest.mark.parametrize(("earlier", "status"), [(0.4, "inconclusive"), (1, "passed")])
def test_a_rise_to_an_earlier_champions_rate_is_a_repair(tmp_path, earlier, status):
    check = click_rate(tmp_path, [day(1, 0.4)], [day(2)], expected=0.4, earlier=[day(0, earlier)])
    assert check.status == status


def as_bundle(folder, days):
    """As much of a bundle as the check reads."""
    profile = Profile.read(profile_data(rows := split(folder, days)))
    return TaskRecords(profile, measure_auc(*scored(rows)[1:])), rows


def leak(folder, days, champion, leaked=0.0):
    """The challenger's logits are the true ones, and `leaked` times the label."""
    bundle, rows = as_bundle(folder / "b", days)
    table, labels, chance = scored(rows)
    ours = expit(table[LOGIT.key].to_numpy() + leaked * labels)
    return check_for_leaks(evidence(labels, ours, chance), bundle, champion, lambda: "bag")


LEAKS = {
    "counter": lambda rows: rows["counter"] + rows["clicked"],
    "page": lambda rows: np.where(rows["clicked"] & (rows["page"] < 7), 99, rows["page"]),
}


@pytest.mark.parametrize("column", LEAKS)
def test_a_column_that_begins_to_give_the_label_away_is_named(tmp_path, column):
    champion, _ = as_bundle(tmp_path / "a", [day(0), day(1)])
    check = leak(tmp_path, [rows | {column: LEAKS[column](rows)} for rows in map(day, (2, 3))], champion, 1.5)
    assert (check.status, check.reason.startswith(f'column "{column}" alone')) == ("inconclusive", True)


@pytest.mark.parametrize("champion", ["none", "without AUCs"])
def test_a_leak_is_found_without_earlier_aucs_of_the_columns(tmp_path, champion):
    days = [day(n) for n in range(7)]
    days[5:] = [rows | {"counter": np.where(rows["clicked"], 1.0, np.nan)} for rows in days[5:]]
    bundle = None if champion == "none" else as_bundle(tmp_path / "a", days[:2])[0]
    if bundle:
        without = re.sub(r'"auc":[\d.]+', '"auc":null', bundle.profile.model_dump_json())
        bundle = bundle._replace(profile=Profile.model_validate_json(without))
    assert leak(tmp_path, days, bundle, 5).reason.startswith('column "counter" alone has an AUC of 1.000')


def test_a_column_whose_auc_swings_by_a_tenth_is_no_leak(tmp_path):
    champion, _ = as_bundle(tmp_path / "a", [day(0), day(1)])
    noise = np.random.default_rng(0).normal(size=ROWS)
    days = [rows | {"counter": noise + 0.36 * rows["clicked"]} for rows in map(day, range(2, 10))]
    assert leak(tmp_path, days, champion, 0.5).reason.startswith("no column")


def test_a_gain_that_no_column_explains_is_distrusted_too(tmp_path):
    check = leak(tmp_path, [day(2), day(3)], as_bundle(tmp_path / "a", [day(0), day(1)])[0], 5)
    assert (check.status, 'relies most on column "bag"' in check.reason) == ("inconclusive", True)


@pytest.mark.parametrize("seed", range(0, 40, 4))
def test_a_model_that_makes_better_use_of_the_same_columns_passes(tmp_path, seed):
    champion, rows = as_bundle(tmp_path / "a", [day(seed)])
    _, labels, chance = scored(rows)
    noisy = chance + np.random.default_rng(0).normal(size=len(chance))
    champion = champion._replace(auc=measure_auc(labels, noisy))
    check = leak(tmp_path, [day(seed + n) for n in (1, 2, 3)], champion)
    assert (check.status, check.reason.startswith("no column")) == ("passed", True)
