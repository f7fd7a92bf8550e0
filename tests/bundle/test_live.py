"""Models with live features: scoring from the bundle's own state, retraining and the gate."""

import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrflow
from ctrflow.bundle.replaying import replay_files
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import open_clicks
from ctrflow.data.splitting.stage import read_part
from ctrflow.errors import InputError
from ctrflow.evaluation.gate.compatibility import rows_for_both
from ctrflow.evaluation.gate.judge import judge
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.features.live.features import LiveFeatures
from ctrflow.registry.pyfunc import _load_pyfunc
from tests.features.fitting import contents, needs_nvtabular
from tests.news import DAYS, SETTINGS, as_requests, build_news, configure, replayed_scores, write_day
from tests.synthetic import build, click_log, encode, hand_over


def auc(log, scores):
    return Scoreboard().add(log["clicked"].to_numpy(), scores).auc()


def test_fresh_features_rank_articles_that_training_never_saw(news, tmp_path):
    log = DAYS[1][800:]
    assert auc(log, replayed_scores(news.bundle, DAYS[1], tmp_path)[800:]) > 0.7
    assert 0.4 < auc(log, ctrflow.load(news.bundle).predict(as_requests(log))) < 0.6


def test_every_form_of_rows_gets_the_features_that_the_replay_gave(news, tmp_path):
    tested = pa.concat_tables(read_part(news.split, "test"))
    model, log = ctrflow.load(news.bundle), DAYS[0][-len(tested) :]
    expected, shouted = (
        Bundle(news.bundle).score_table(tested)[:, 0],
        log.rename_columns([n.upper() for n in log.column_names]),
    )
    for rows in (
        log,
        log.to_pylist(),
        log.to_pydict(),
        log.to_pandas(),
        shouted.to_pylist(),
        shouted.to_pydict(),
    ):
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-6)
    np.testing.assert_allclose(_load_pyfunc(str(news.bundle)).predict(log.to_pandas()), expected, atol=1e-6)
    np.testing.assert_allclose(replayed_scores(news.bundle, log, tmp_path), expected, atol=1e-6)
    ranking = log[-4:].to_pydict() | {name: [log[name][-1].as_py()] for name in ("user", "shown_at")}
    np.testing.assert_allclose(model.predict(ranking), expected[-4:], atol=1e-6)
    assert len(model.predict([])) == len(model.predict(log[:0])) == 0


def test_a_request_needs_ids_and_context_and_is_for_now_without_a_time(news, monkeypatch):
    model, log = ctrflow.load(news.bundle), DAYS[1][:4]
    assert {column.name for column in Bundle(news.bundle).signature.inputs} == {
        "article",
        "device",
        "topics",
        "user",
    }
    expected, timeless = model.predict(log), log.drop_columns("shown_at")
    assert np.abs(model.predict(timeless) - expected).max() > 1e-3
    monkeypatch.setattr(time, "time", lambda: float(log["shown_at"][0].as_py()))
    for rows in (timeless, timeless.to_pylist(), [row | {"shown_at": None} for row in timeless.to_pylist()]):
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-6)


def test_a_replay_from_before_the_bundles_horizon_starts_from_nothing(tmp_path):
    built = build_news(
        tmp_path, DAYS[0], features={"live": SETTINGS["features"]["live"] | {"recent_events": 10}}
    )
    expected = Bundle(built.bundle).score_table(
        pa.concat_tables(read_part(built.split, "validation", "test"))
    )
    shuffled = np.random.default_rng(0).permutation(len(DAYS[0]))
    found = replayed_scores(built.bundle, DAYS[0].take(shuffled), tmp_path)[np.argsort(shuffled)]
    np.testing.assert_allclose(found[-len(expected) :], expected[:, 0], atol=1e-6)


def test_a_replay_never_takes_a_missing_label_for_non_clicks(tmp_path):
    def with_labels(log):
        liked = np.arange(len(log)) % 5 == 0
        liked_at = pa.array(log["shown_at"].to_numpy() + 90, mask=~liked)
        more = {"shared": np.arange(len(log)) % 3 // 2, "liked": liked * 1, "liked_at": liked_at}
        return pa.table(log.to_pydict() | more)

    def write_likes(log):
        likes = log.select(["request", "article", "liked_at"]).drop_null()
        pq.write_table(likes, tmp_path / "likes.parquet")

    first, later = with_labels(DAYS[0][:2000]), with_labels(DAYS[0][2000:2600])
    events = {"liked": {"path": "likes.parquet", "time": "liked_at", "window": "5min"}}
    write_likes(first)
    changes = {"data": {"label": ["clicked", "shared", "liked"], "events": events}, "train": {"epochs": 1}}
    built = build_news(tmp_path, first.drop_columns(["liked", "liked_at"]), **changes)

    expected = replayed_scores(built.bundle, later, tmp_path)
    no_likes = pa.table(later.to_pydict() | {"liked": [0] * len(later)})
    assert np.abs(replayed_scores(built.bundle, no_likes, tmp_path) - expected).max() > 1e-4
    np.testing.assert_array_equal(
        replayed_scores(built.bundle, later.drop_columns("liked"), tmp_path), expected
    )
    with pytest.raises(InputError, match=r'no column "shared", which a replay counts. Add it, or leave out'):
        replayed_scores(built.bundle, later.drop_columns("shared"), tmp_path)
    with pytest.raises(InputError, match=r'no column "liked".* joins the clicks of data.events'):
        replayed_scores(built.bundle, later.drop_columns(["liked", "liked_at"]), tmp_path)
    write_likes(later)
    files, clicks = [DataFile(str(tmp_path / "replayed.parquet"))], open_clicks(built.config.data, tmp_path)
    joined = replay_files(Bundle(built.bundle), files, FileFormat(), (), clicks)
    np.testing.assert_array_equal(np.concatenate([some.scores[:, 0] for some in joined]), expected)


@pytest.mark.parametrize("ids", [["request", "article"], []])
def test_a_retrain_goes_on_from_the_stored_state_and_counts_a_late_click(ids, tmp_path):
    changes, clicks = {"data": {"id": ids}}, DAYS[0]["clicked"].to_numpy()
    early = DAYS[0].set_column(6, "clicked", pa.array(clicks * (np.arange(len(clicks)) % 50 > 0)))
    write_day(tmp_path, early[:3000])
    parent = hand_over(build_news(tmp_path, early[3000:], **changes))
    write_day(tmp_path, DAYS[0][3000:])
    write_day(tmp_path, DAYS[1])
    whole = encode(config := configure(tmp_path, **changes), tmp_path, None)
    write_day(tmp_path, early[:3000]).unlink()  # only the stored state knows these rows now
    retrained, rows = encode(config, tmp_path, parent), DAYS[1][-200:]
    keys = [column.key for column in LiveFeatures(whole.split).definitions.outputs]
    found, expected = (
        pa.concat_tables(read_part(one.split, "test"))[-len(rows) :] for one in (retrained, whole)
    )
    assert found.select(keys).to_pylist() == expected.select(keys).to_pylist()


def test_the_gate_gives_each_model_its_own_features_for_the_same_rows(news, tmp_path):
    write_day(tmp_path, DAYS[0])
    live = {"lag": "6h", "counters": [{"by": "article", "windows": ["20min", "all"]}]}
    challenger = build_news(tmp_path, DAYS[1], features={"live": live})
    common = rows_for_both(champion := Bundle(news.bundle), challenger.source, challenger.split)
    rows = pa.concat_tables(read_part(common, "test"))
    for bundle in (champion, Bundle(challenger.bundle)):
        expected = replayed_scores(bundle.folder, DAYS[1], tmp_path)[-len(rows) :]
        np.testing.assert_allclose(bundle.score_table(bundle.as_requests(rows))[:, 0], expected, atol=1e-6)
    strict = challenger.config.promotion.model_copy(update={"margin": "1%"})
    verdict = judge(challenger.bundle, news.bundle, challenger.source, challenger.split, strict)
    assert verdict.outcome == "rejected", verdict.reason


@needs_nvtabular
@pytest.mark.slow
def test_both_engines_give_the_same_shards(news, tmp_path):
    write_day(tmp_path, DAYS[0])
    other = encode(configure(tmp_path, features={"engine": "nvtabular"}), tmp_path, None)
    assert contents(other.shards) == contents(news.shards)


def test_a_request_gets_the_side_tables_version_of_its_time(tmp_path):
    start = 1_700_000_000
    lines = [f"{user},{start + since},{-user - (since > 0)}" for user in range(40) for since in (0, 3800)]
    (tmp_path / "users.csv").write_text("\n".join(["user,since,spent", *lines]) + "\n")
    data = {"time": "time", "join": [{"path": "users.csv", "key": "user", "time": "since"}]}
    built = build(tmp_path, click_log(start=start), data=data, features={"dense": ["price", "spent"]})
    model, row = ctrflow.load(built.bundle), {"user": 7, "city": "Oslo", "price": 3, "tags": "t1"}
    old, new = model.predict([row | {"spent": spent} for spent in (-7, -8)])
    asked = [row | {"time": moment} for moment in (start + 3799, start + 3800, None)]
    assert old != new
    for rows in (asked, pa.Table.from_pylist(asked)):
        np.testing.assert_allclose(model.predict(rows), [old, new, new], atol=1e-6)
    assert judge(built.bundle, None, built.source, built.split, built.config.promotion).outcome == "promoted"
