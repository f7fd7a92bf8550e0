import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss

import ctrflow
from ctrflow.bundle.manifest import Manifest
from ctrflow.config.schema import PromotionConfig
from ctrflow.data import partitions, spill
from ctrflow.evaluation.gate import _compare, judge
from ctrflow.evaluation.metrics import Scoreboard
from ctrflow.evaluation.unseen import unseen_rows
from tests.synthetic import build, click_log, prepare

LOG = click_log()  # what the `built` fixture saw: it trained and tuned on the first 3,600 rows
TIMED = {"time": "time"}


def verdict(challenger, champion, **promotion):
    rival = champion.bundle if champion else None
    return judge(challenger.bundle, rival, challenger.source, challenger.split, PromotionConfig(**promotion))


def loss(built, rows):
    return pytest.approx(log_loss(rows["clicked"], ctrflow.load(built.bundle).predict(rows)), abs=1e-5)


def unseen(champion, challenger):
    masks = unseen_rows(champion.bundle, ctrflow.load(champion.bundle)._columns, challenger.split)
    return np.concatenate(list(masks()))


def test_a_first_model_must_beat_the_constant_predictor(built, tmp_path):
    good = verdict(built, None)
    rate = np.mean(LOG["clicked"][:3200])
    assert good.promote
    assert good.figures["constant_logloss"] == pytest.approx(log_loss(LOG["clicked"][3600:], [rate] * 400))

    flipped = np.array(LOG["clicked"]) ^ (np.arange(4000) < 3600)
    bad = verdict(build(tmp_path, LOG.set_column(5, "clicked", pa.array(flipped))), None)
    assert not bad.promote
    assert "does not beat the constant predictor" in bad.reason


def test_a_model_that_tells_no_rows_apart_is_never_promoted(tmp_path):
    features = {"dense": [], "categorical": {"user": {"hash": 1}}, "multi_hot": []}
    constant = build(tmp_path, LOG, features=features)
    score = float(ctrflow.load(constant.bundle).predict(LOG[:1])[0])
    manifest = Manifest.read(constant.bundle)
    poor = manifest.data.model_copy(update={"click_rates": {"train": score / 2}})
    manifest.model_copy(update={"data": poor}).write(constant.bundle)
    assert verdict(constant, None).reason == "AUC 0.5000 is no better than chance"


def test_the_margin_decides_even_between_models_of_different_columns(built, tmp_path):
    weaker = build(tmp_path, LOG, features={"multi_hot": []})
    kept = verdict(weaker, built)
    assert not kept.promote
    assert kept.figures == {
        "rows": 400,
        "challenger_logloss": loss(weaker, LOG[3600:]),
        "champion_logloss": loss(built, LOG[3600:]),
    }
    gap = kept.figures["challenger_logloss"] - kept.figures["champion_logloss"]
    assert not verdict(weaker, built, margin=gap * 0.99).promote
    assert verdict(weaker, built, margin=gap * 1.01).promote
    assert verdict(built, weaker, margin=0).promote


def test_the_default_margin_follows_the_click_rate():
    labels = (np.arange(10_000) < 10).astype(np.int8)
    champion, near, far = (Scoreboard().add(labels, np.where(labels, p, 0.001)) for p in (0.1, 0.0999, 0.05))
    assert _compare(near, champion, None, "log loss").promote
    assert not _compare(far, champion, None, "log loss").promote  # 0.0007 worse


def test_equal_scores_pass(built):
    assert verdict(built, built, margin=0).promote


def test_rows_that_the_champion_saw_are_left_out(built, tmp_path):
    wider = build(tmp_path, LOG, data={"split": [0.6, 0.1, 0.3]})
    figures = verdict(wider, built).figures
    assert figures == {
        "rows": 400,
        "challenger_logloss": loss(wider, LOG[3600:]),
        "champion_logloss": loss(built, LOG[3600:]),
    }


def test_seen_rows_are_recognised_after_a_shuffle(built, tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 250)
    monkeypatch.setattr(spill, "BUCKET_ROWS", 250)
    log = LOG.drop_null()  # rows without a price can be equal, and equal rows are counted, not named
    order = np.random.default_rng(0).permutation(len(log))
    mask = unseen(built, prepare(tmp_path, log.take(order)))
    np.testing.assert_array_equal(mask, np.array(log["time"])[order][-len(mask) :] >= 3600)


def test_seen_rows_are_recognised_in_single_precision(built, tmp_path):
    log = LOG[:3000].drop_null()
    rounded = log["price"].cast(pa.float32()).cast(pa.float64())
    assert not unseen(built, prepare(tmp_path, log.set_column(3, "price", rounded))).any()


def test_further_copies_of_common_rows_count_as_new(tmp_path):
    few = {"dense": [], "categorical": ["user"], "multi_hot": []}
    champion = build(tmp_path, LOG, features=few)
    grown = pa.concat_tables([LOG, click_log(200, seed=1)])
    assert unseen(champion, prepare(tmp_path, grown, features=few)).all()
    assert not unseen(champion, prepare(tmp_path, LOG[:3600], features=few)).any()


def test_times_in_another_unit_prove_nothing(tmp_path):
    log = click_log(500, start=45_000)
    champion = build(tmp_path, log, data=TIMED)
    seconds = log.set_column(0, "time", pa.array((np.array(log["time"]) - 25_569) * 86_400))
    assert unseen(champion, champion).all()
    assert not unseen(champion, prepare(tmp_path, seconds, data=TIMED)).any()


def test_with_a_time_column_only_later_rows_count(tmp_path):
    champion = build(tmp_path / "a", LOG, data=TIMED)  # tuned until time 3599
    overlapping = click_log(seed=1, start=-30)[::-1]
    assert verdict(build(tmp_path / "b", overlapping, data=TIMED), champion).figures["rows"] == 370
    untimed = verdict(build(tmp_path / "c", overlapping), champion)  # its test rows are the earliest
    assert not untimed.promote
    assert "0 of 400 test rows are new to the champion (later than 3599 in time)" in untimed.reason


def test_rows_that_only_the_champion_cannot_read_move_no_seen_row_into_the_test(tmp_path):
    champion = build(tmp_path / "a", click_log(1000, seed=3, start=-1000), data=TIMED)
    prices = [str(price or "") for price in LOG["price"].to_pylist()]
    dirty = LOG.set_column(3, "price", pa.array(prices[:3900] + ["free"] * 100))
    challenger = build(tmp_path / "b", dirty, data=TIMED | {"max_bad_rows": 100}, features={"dense": []})
    figures = verdict(challenger, champion).figures
    assert figures["rows"] == 300  # the test part now starts at 3,510, but the challenger saw those to 3,600
    assert figures["champion_logloss"] == loss(champion, LOG[3600:3900])


def test_what_cannot_be_judged_keeps_the_champion(built, tmp_path):
    renamed = LOG.rename_columns({"clicked": "bought"})
    for result, reason in [
        (verdict(built, None, min_rows=401), "only 400 test rows"),
        (
            verdict(build(tmp_path / "a", renamed, data={"label": "bought"}), built),
            'predicts "clicked", not "bought"',
        ),
        (
            verdict(
                build(tmp_path / "b", LOG.drop_columns("city"), features={"categorical": ["user"]}), built
            ),
            'no column "city"',
        ),
    ]:
        assert not result.promote
        assert reason in result.reason
