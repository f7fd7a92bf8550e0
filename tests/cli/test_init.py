import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from ctrflow import InputError
from ctrflow.config.data import FileFormat
from ctrflow.config.loading import load_config
from ctrflow.config.location import Location
from ctrflow.data.inference.draft import draft_config
from tests import forks, news, processes
from tests.synthetic import click_log

ROWS = 4000
ODD_NAME = 'a: "b" #c\u2028'


def wide_log():
    log, rng = click_log(ROWS), np.random.default_rng(1)
    clicked, seconds = np.array(log["clicked"]), 1_700_000_000 + 600 * np.arange(ROWS)
    return pa.table(
        {
            "n": np.arange(ROWS),
            "request": [f"{n:x}" for n in rng.integers(2**60, size=ROWS)],
            "signed_up": (seconds - rng.integers(10**7, size=ROWS)).astype("datetime64[s]"),
            "shown": seconds.astype("datetime64[s]"),
            "f1": np.array(log["user"]) * 37 % 101,  # ids, whose click rates differ
            "f2": rng.integers(1000, 1400, ROWS),  # ids that tell nothing
            "f3": np.array(log["price"].fill_null(5)).astype(int),  # an amount
            "f4": rng.lognormal(5, 1, ROWS).astype(int),  # an amount that tells nothing
            "price": log["price"],
            "city": log["city"],
            ODD_NAME: rng.integers(3, size=ROWS),
            "tag": [f"t{n}" for n in rng.integers(12, size=ROWS)],
            "tags": log["tags"],
            "version": ["v2"] * ROWS,
            "dwell": clicked * rng.exponential(30, ROWS),
            "clicked_at": pa.array(seconds + 5, mask=clicked == 0),
            "bought": clicked * (rng.random(ROWS) < 0.1),
            "clicked": clicked,
        }
    )


def draft(path, label="clicked", positive=None, **form):
    text = draft_config(
        Location(path=str(path)), [label], positive, FileFormat(**form), path.parent / "pipeline.yaml"
    )
    (path.parent / "draft.yaml").write_text(text)
    return load_config(path.parent / "draft.yaml"), text


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "log.jsonl"])
def test_roles_are_found_and_what_is_left_out_is_explained(tmp_path, name):
    log, path = wide_log(), tmp_path / name
    if name == "log.jsonl":
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in log.to_pylist()))
    else:
        (pyarrow.csv.write_csv if name == "log.csv" else pyarrow.parquet.write_table)(log, path)
    config, text = draft(path)
    features = config.features
    assert (config.name, config.data.time) == ("log", "shown")
    assert list(features.dense) == ["f3", "f4", "price"]
    assert [name.strip() for name in features.categorical] == ["f1", "f2", "city", ODD_NAME.strip(), "tag"]
    assert features.multi_hot["tags"].vocabulary == "tag"
    assert features.times["shown"].parts == ("hour", "weekday")
    for reason in (
        '"n": hardly any value comes twice',
        '"request": hardly any value comes twice',
        '"version": it is always "v2"',
        '"dwell": it gives the label away',
        '"clicked_at": it gives the label away',
        '"bought": it gives the label away: all',
    ):
        assert reason in text


def test_other_outcomes_of_a_row_are_left_out_and_their_namesakes_are_not(tmp_path):
    log, rng = click_log(ROWS).select(["user", "clicked"]), np.random.default_rng(0)
    clicked = np.array(log["clicked"])

    def flag(if_clicked, otherwise):
        return rng.random(ROWS) < np.where(clicked, if_clicked, otherwise)

    outcomes = {
        "is_like": flag(0.05, 0.01),
        "AddToCart": flag(0.1, 0.02).astype(int),
        "watch_time_ms": rng.exponential(1000 + 9000 * clicked).round(),
        "f7": flag(0.7, 0.002),  # nearly implies a click, whatever its name
    }
    features = {
        "is_follower": flag(0.5, 0.05),
        "liked_before": flag(0.3, 0.05),
        "clicked_7": flag(0.3, 0.05),
        "view": rng.choice(["list", "grid"], ROWS),
        "order": rng.integers(10, size=ROWS),
        "play_time": rng.exponential(60, ROWS),  # the video's length
        "avg_watch_time": rng.exponential(1000 + 9000 * clicked),
    }
    pyarrow.csv.write_csv(pa.table(log.to_pydict() | outcomes | features), tmp_path / "log.csv")
    config, text = draft(tmp_path / "log.csv")
    assert {*config.features.dense, *config.features.categorical} == {"user", *features}
    assert all(f'"{name}": it ' in text for name in outcomes)


def test_a_column_that_is_named_after_what_is_ranked_holds_ids_however_they_are_spread(tmp_path):
    sizes = np.random.default_rng(0).lognormal(5, 1, ROWS).astype(int)
    log = pa.table({"film": sizes, "film_length": sizes, "clicked": click_log(ROWS)["clicked"]})
    pyarrow.parquet.write_table(log, tmp_path / "log.parquet")
    features = draft(tmp_path / "log.parquet")[0].features
    assert (list(features.categorical), list(features.dense)) == (["film"], ["film_length"])


def test_a_log_without_its_label_gets_a_hint_about_click_files(tmp_path):
    pyarrow.parquet.write_table(click_log(100).drop_columns("clicked"), tmp_path / "log.parquet")
    with pytest.raises(InputError, match=r'has no column "clicked".*data\.events'):
        draft(tmp_path / "log.parquet")


def test_an_untidy_file_gets_the_settings_that_it_needs(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        f"{1 + n // 100:02}/03/2024 {n % 100 // 5:02}:00;{'?' if n % 9 == 0 else f'{n % 50},5'};a^{n % 7};"
        + ("click" if rng.random() < 0.3 else "view")
        for n in range(1000)
    ]
    lines[500] = "cut;short"
    (tmp_path / "log.csv").write_text("\n".join(["Report", "Time;Price;Seen;Outcome", *lines]), "utf-16")
    config, text = draft(tmp_path / "log.csv", "outcome", encoding="utf-16")
    data = config.data
    assert (data.label, data.positive, data.max_bad_rows, data.nulls[-1]) == ("Outcome", ("click",), 2, "?")
    assert (data.time, data.time_format) == ("Time", "%d/%m/%Y %H:%M")
    assert "day and month could be the other way round" in text
    assert (list(config.features.dense), config.features.multi_hot["Seen"].separator) == (["Price"], "^")


def test_a_rating_needs_positive_and_is_then_a_label(tmp_path):
    rng = np.random.default_rng(0)
    rows = zip(
        rng.integers(50, size=500), rng.integers(1, 6, 500), 14102100 + np.arange(500) % 24, strict=True
    )
    (path := tmp_path / "ratings.dat").write_text("".join(f"{u}::{r}::{t}\n" for u, r, t in rows))
    with pytest.raises(InputError, match=r"name its columns in data\.columns"):
        draft(path, "stars")
    with pytest.raises(InputError, match="--positive"):
        draft(path, "stars", columns=["user", "stars", "hour"])
    data = draft(path, "stars", [">=4"], columns=["user", "stars", "hour"])[0].data
    assert (data.positive, data.columns, data.time_format) == (
        (">=4",),
        ("user", "stars", "hour"),
        "%y%m%d%H",
    )


def test_slips_in_real_logs_are_named_and_do_not_change_roles(tmp_path):
    rng, log = np.random.default_rng(0), click_log(ROWS)
    user, rows = np.array(log["user"]), np.arange(ROWS)
    columns = {
        "ts": pa.array((1_700_000_000 + 60 * rows).astype("datetime64[s]"), mask=rows == 7),
        "day": rows // 1440,
        "ratio": np.where(rows % 50, rng.random(ROWS), np.inf),
        "user_followers": rng.lognormal(6, 1, 40).astype(int)[user],
        "cost": [f"${n / 100}" for n in rng.integers(999, size=ROWS)],
        "clicks": np.array(log["clicked"]) * np.where(rows % 200, 1, 2),
    }
    pyarrow.parquet.write_table(pa.table(columns).take(rng.permutation(ROWS)), tmp_path / "log.parquet")
    config, text = draft(tmp_path / "log.parquet", "clicks")
    assert (config.data.time, config.data.max_bad_rows, config.data.positive) == ("ts", 2, (">=1",))
    assert (config.features.names, config.data.nulls[-1]) == (["ratio", "user_followers", "ts"], "inf")
    assert list(config.features.dense) == ["ratio", "user_followers"]
    assert '"day": it follows the time' in text
    assert '"cost": it holds numbers among other text' in text


def test_a_config_that_cannot_run_is_still_written_with_a_warning(tmp_path, caplog):
    pyarrow.csv.write_csv(click_log(40), tmp_path / "log.csv")
    assert list(draft(tmp_path / "log.csv")[0].features.dense) == ["price"]
    assert draft((tmp_path / "log.csv").rename(tmp_path / "my log.csv"))[0].name == "my-log"
    assert "will not run until this is fixed" in caplog.text


@pytest.mark.slow
def test_the_config_runs_unedited_and_is_never_overwritten(tmp_path):
    (tmp_path / "configs").mkdir()
    pyarrow.csv.write_csv(wide_log(), tmp_path / "my log.csv")
    command = ["init", "my log.csv", "--label", "clicked", "-o", "configs/ads.yaml"]
    done = processes.ctrflow(*command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "")
    assert '"dwell": it gives the label away' in done.stderr
    assert "may hold your edits" in processes.ctrflow(*command, cwd=tmp_path).stderr

    result = json.loads(forks.ctrflow("run", tmp_path / "configs/ads.yaml", "--json").stdout)
    assert (result["name"], result["promoted"]) == ("ads", True)
    assert 0.75 < result["metrics"]["auc"] < 0.97


def test_live_features_follow_the_keys_and_the_pace_of_the_log(tmp_path):
    def live_of(log):
        pyarrow.parquet.write_table(log, tmp_path / "log.parquet")
        return draft(tmp_path / "log.parquet")[0].features.live

    def windows(live):
        return {counter.name: " ".join(map(str, counter.windows)) for counter in live.counters}

    log = news.DAYS[0]
    log = log.append_column("country", pa.array([f"c{user[4:]}" for user in log["user"].to_pylist()]))
    live, seconds = live_of(log), log["shown_at"].to_numpy() - news.START
    assert {"user", "article", "user x article"} <= windows(live).keys()
    assert not any("country" in name for name in windows(live))  # it is fixed for each user
    assert windows(live)["article"] == "10min 1h all"
    assert [(one.of, one.by, one.where) for one in live.histories.values()] == [("article", ("user",), None)]

    slower = live_of(log.set_column(1, "shown_at", pa.array(news.START + 1000 * seconds)))
    assert (windows(slower)["article"], str(slower.expiry)) == ("1d 7d 30d all", "365d")
    for too_short in (seconds // 20 + news.START, seconds):  # 25 minutes, and numbers that only give an order
        assert live_of(log.set_column(1, "shown_at", pa.array(too_short))) is None


@pytest.mark.parametrize("name", ["request", "page"])
def test_the_rows_that_were_shown_together_are_the_group_and_no_feature(tmp_path, name):
    requests = news.DAYS[0]["request"].to_numpy()
    log = news.DAYS[0].set_column(
        0, name, [requests if name == "request" else [f"r{n:05}" for n in requests]]
    )
    log = log.append_column("position", [1 + np.arange(len(log)) % news.SHOWN])
    log = log.append_column("banner_pos", [requests % 3])  # it is the same for all of a request
    log = log.append_column("query_topic", [[f"t{n // 4 % 25}" for n in requests]])  # it comes again
    pyarrow.parquet.write_table(log, tmp_path / "log.parquet")
    config, _ = draft(tmp_path / "log.parquet")
    assert config.evaluation.group == name and name not in config.features.names
    assert config.features.served_as == {"position": "1"}
    pyarrow.parquet.write_table(log.drop_columns(name), tmp_path / "log.parquet")
    assert draft(tmp_path / "log.parquet")[0].evaluation.group is None


def test_another_label_is_not_offered_for_a_missing_one(tmp_path):
    (path := tmp_path / "log.csv").write_text("is_click,user\n1,a\n0,b\n")
    with pytest.raises(InputError, match=r'no column "is_like". Its unused columns are: "user".$'):
        draft_config(Location(path=str(path)), ["is_click", "is_like"], None, FileFormat(), None)
