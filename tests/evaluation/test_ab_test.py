"""The statistics of an A/B test, and its join of the request log with the labels."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.ab_simulation import World, rates
from ctrflow import InputError
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.ab_test import measuring
from ctrflow.evaluation.ab_test.comparison import UserSums, compare_arms, is_split_off
from ctrflow.evaluation.ab_test.measuring import Contenders, measure_ab_test
from ctrflow.evaluation.drift.request_labels import RequestLabels, row_keys
from ctrflow.evaluation.drift.window import files_so_far

START = datetime(2030, 1, 1, tzinfo=UTC)
CLICKED = Column(name="clicked", role="label")


def arm(rng, users, rate, rows=10, loss=0.3):
    counts = rng.poisson(rows, users) + 1
    return UserSums(counts, rng.binomial(counts, rate), rng.gamma(counts, loss))


@pytest.mark.parametrize(
    "world",
    [
        World("returning", users=400, daily_rows=50, activity=0.3, taste=0),
        World("unequal", users=2000, percent=10, activity=2.0, robots=2),
    ],
    ids=lambda world: world.title,
)
def test_daily_looks_seldom_find_a_winner_among_equals_where_a_fixed_interval_often_does(world):
    found = rates(world, tests=100, days=20)
    assert max(found["click_rate"], found["logloss"]) <= 5 and not found["split is off"]
    assert found["fixed, by user"] > 10


def test_a_real_difference_and_a_lossy_arm_are_found():
    world = World("", users=4000, activity=0.5)
    assert rates(world, 20, 14, lift=1.3)["challenger won"] == 20
    assert rates(world, 20, 14, lift=0.7)["champion won"] == 20
    assert rates(world, 20, 14, lost=0.3)["split is off"] == 20


def test_the_interval_covers_the_true_difference_and_a_lower_log_loss_is_better():
    rng = np.random.default_rng(0)
    for _ in range(20):
        arms = arm(rng, 9000, 0.1), arm(rng, 1000, 0.08, loss=0.25)
        found = compare_arms(*arms, 10, "logloss")
        assert found.click_rate.low < -0.02 < found.click_rate.high < 0
        assert found.logloss.low < -0.05 < found.logloss.high < 0
        assert (found.outcome, found.click_rate.better) == ("challenger won", "champion")
        assert compare_arms(*arms, 10, "click_rate").outcome == "champion won"


def test_one_user_who_clicks_all_day_wins_no_test():
    rng = np.random.default_rng(0)
    champion, challenger = arm(rng, 9000, 0.1), arm(rng, 1000, 0.1)
    challenger.rows[0] = challenger.clicks[0] = 1_000_000
    found = compare_arms(champion, challenger, 10, "click_rate")
    assert found.click_rate.value > 0.8 and found.outcome == "undecided"


@pytest.mark.parametrize(("users", "rate"), [(90, 0.3), (1000, 0.0005), (1000, 0), (1000, 1)])
def test_few_users_or_one_class_give_no_interval(users, rate):
    rng = np.random.default_rng(0)
    found = compare_arms(arm(rng, users, rate), arm(rng, users, rate), 50, "click_rate")
    assert found == ("too early", None, None)


def test_a_challenger_without_any_click_has_lost():
    rng = np.random.default_rng(0)
    assert compare_arms(arm(rng, 9000, 0.1), arm(rng, 1000, 0), 10, "click_rate").outcome == "champion won"


def test_the_split():
    assert not any(is_split_off(*case) for case in [(9500, 500, 0.05), (20, 0, 0.05), (0, 50, 1)])
    assert all(is_split_off(*case) for case in [(9650, 350, 0.05), (2000, 0, 0.05), (50_000, 52_000, 0.5)])


def test_ids_that_count_up_and_their_rows_have_distinct_keys():
    numbers = np.arange(1_000_000)
    ids = pa.chunked_array([pa.array(numbers // 100).cast(pa.string())])
    assert len(np.unique(row_keys(ids, numbers % 100))) == len(numbers)


def canary_log(seed, requests=3000, percent=50.0, champion=1, first=0):
    """Two rows for each request, from 600 users. Odd users are the challenger's."""
    rng = np.random.default_rng(seed)
    number = first + np.arange(requests).repeat(2)
    user = rng.integers(600, size=requests).repeat(2)
    role = np.where(user % 2, "challenger", "champion")
    return pl.DataFrame(
        {
            "ctrflow_request_id": [f"r{n}" for n in number],
            "ctrflow_row": np.tile(np.int32([0, 1]), requests),
            "ctrflow_time": [START + timedelta(minutes=int(n)) for n in number],
            "ctrflow_role": role,
            "ctrflow_score": np.float32(rng.uniform(0.05, 0.6, len(user))),
            "ctrflow_canary_arm": role,
            "ctrflow_canary_key": user,
            "clicked": rng.binomial(1, np.where(user % 2, 0.4, 0.2)),
        }
    ).with_columns(
        ctrflow_canary_champion=pl.lit(champion, pl.Int32),
        ctrflow_canary_challenger=pl.lit(2, pl.Int32),
        ctrflow_canary_percent=percent,
    )


def measure(folder, logs, labels=None):
    (folder / "log").mkdir(exist_ok=True)
    for number, log in enumerate(logs):
        pq.write_table(log.drop("clicked").to_arrow(), folder / "log" / f"{number:03}.parquet")
    labels = pl.concat(logs, how="diagonal_relaxed") if labels is None else labels
    labels.select("ctrflow_request_id", "ctrflow_row", "clicked").write_csv(folder / "labels.csv")
    known = RequestLabels.read(files_so_far("labels.csv", folder), CLICKED)
    return measure_ab_test(
        Contenders(3, [1, 3], 2), files_so_far("log", folder), "clicked", lambda: known, "click_rate"
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_are_those_of_a_plain_join_however_the_log_is_cut(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(measuring, "MERGE_ROWS", 10**seed * 50)
    log = canary_log(seed)
    labelled = log.sample(fraction=0.7, shuffle=True, seed=seed)
    found = measure(tmp_path, list(log.iter_slices(333)), labelled)
    score, clicked = pl.col("ctrflow_score").cast(float), pl.col("clicked")
    for role in ("champion", "challenger"):
        expected = labelled.filter(ctrflow_canary_arm=role).select(
            users=pl.col("ctrflow_canary_key").n_unique(),
            rows=pl.len(),
            click_rate=clicked.mean(),
            logloss=-(clicked * score.log() + (1 - clicked) * (1 - score).log()).mean(),
        )
        assert getattr(found, role).model_dump(exclude={"version", "logged_rows"}) == pytest.approx(
            expected.row(0, named=True)
        )
        assert getattr(found, role).logged_rows == len(log.filter(ctrflow_canary_arm=role))
    assert found.days == 3
    assert (found.start, found.end) == (labelled["ctrflow_time"].min(), labelled["ctrflow_time"].max())
    assert (found.outcome, found.unit, found.champion.version) == ("challenger won", "users", 3)


def test_only_rows_of_this_champion_and_since_the_last_change_of_percentage_count(tmp_path):
    now = canary_log(0)
    alone = measure(tmp_path, [now])
    others = [
        canary_log(4, first=40_000),
        canary_log(1, first=10_000, percent=5.0),
        canary_log(2, first=20_000, champion=7),
    ]
    undrawn = canary_log(3, first=30_000).select(pl.exclude("^ctrflow_canary_.*$"))
    shadows = now.select(pl.exclude("^ctrflow_canary_.*$")).with_columns(ctrflow_role=pl.lit("shadow"))
    assert measure(tmp_path, [*others, pl.concat([now, shadows], how="diagonal"), undrawn]) == alone


def test_a_request_that_the_champion_had_to_answer_stays_in_the_challengers_arm(tmp_path):
    log, is_early = canary_log(0), pl.col("ctrflow_time") < START + timedelta(minutes=100)
    found = measure(
        tmp_path,
        [log.with_columns(ctrflow_role=pl.when(is_early).then(pl.lit("champion")).otherwise("ctrflow_role"))],
    )
    handed_over = log.filter(is_early, ctrflow_canary_arm="challenger")
    assert (found.fallback_rows, found.last_fallback) == (len(handed_over), handed_over["ctrflow_time"].max())
    assert found.challenger == measure(tmp_path, [log]).challenger


def test_without_routing_keys_each_request_is_one_unit(tmp_path):
    found = measure(tmp_path, [canary_log(0).with_columns(ctrflow_canary_key=pl.lit(None, pl.Int64))])
    assert (found.unit, found.champion.users + found.challenger.users) == ("requests", 3000)


def test_the_labels_own_score_is_judged_where_a_version_has_several(tmp_path):
    log = canary_log(0)
    several = log.with_columns(ctrflow_score_clicked="ctrflow_score", ctrflow_score=pl.lit(0.99, pl.Float32))
    assert measure(tmp_path, [several]) == measure(tmp_path, [log])


def test_an_arm_without_labels_is_a_split_that_is_off_and_no_labels_are_no_test(tmp_path):
    log = canary_log(0)
    found = measure(tmp_path, [log], log.filter(ctrflow_role="champion"))
    assert (found.outcome, found.challenger.click_rate, found.click_rate) == ("split is off", None, None)
    assert "version 2 has 0.0% of the users with a label, but should have 50%" in str(found)
    assert measure(tmp_path, [log], canary_log(0, first=10_000)) is None


def test_a_win_is_doubted_if_one_arm_loses_its_non_clicks(tmp_path):
    log = canary_log(0).with_columns(clicked=np.random.default_rng(1).binomial(1, 0.2, 6000))
    is_lost = (
        (pl.col("ctrflow_role") == "challenger") & (pl.col("clicked") == 0) & (pl.col("ctrflow_row") == 0)
    )
    found = measure(tmp_path, [log], log.filter(~is_lost))
    assert found.outcome == "challenger won" and "lost labels may explain that" in str(found)
    assert not measure(tmp_path, [canary_log(0)]).may_be_lost_labels


def test_request_ids_are_joined_as_any_other_ids_are(tmp_path):
    log = canary_log(0)
    spelt = log.with_columns(pl.col("ctrflow_request_id").str.slice(1) + ".0")
    assert measure(tmp_path, [spelt]) == measure(tmp_path, [log])


def test_rows_that_are_counted_from_1_are_refused_but_labels_of_later_rows_alone_are_not(tmp_path):
    log = canary_log(0)
    assert measure(tmp_path, [log], log.filter(ctrflow_row=1)).outcome == "challenger won"
    with pytest.raises(InputError, match=r"labels\.csv, column ctrflow_row: .* counted from 1"):
        measure(tmp_path, [log], log.with_columns(pl.col("ctrflow_row") + 1))


def test_a_damaged_log_file_is_named(tmp_path):
    (tmp_path / "log").mkdir()
    (tmp_path / "log" / "cut.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(InputError, match=r"cut\.parquet is damaged"):
        measure(tmp_path, [canary_log(0)])
