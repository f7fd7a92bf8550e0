from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss

import ctrflow
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import PromotionConfig, ServingConfig
from ctrflow.data.storage import partitions, spill
from ctrflow.evaluation.gate.judge import judge
from ctrflow.evaluation.gate.unseen import unseen_rows
from ctrflow.export.stage import export_bundle
from tests.synthetic import build, click_log, prepare

LOG = click_log()  # what the `built` fixture saw: it trained and tuned on the first 3,600 rows
TIMED = {"time": "time"}


def verdict(challenger, champion, **promotion):
    champion_bundle = champion.bundle if champion else None
    return judge(
        challenger.bundle, champion_bundle, challenger.source, challenger.split, PromotionConfig(**promotion)
    )


def loss(built, rows):
    return pytest.approx(log_loss(rows["clicked"], ctrflow.load(built.bundle).predict(rows)), abs=1e-5)


def unseen(champion, challenger):
    masks = unseen_rows(champion.bundle, Bundle(champion.bundle).signature.inputs, challenger.split)
    return np.concatenate(list(masks()))


def compared(verdict):
    return {name: verdict.figures[name] for name in ("rows", "challenger_logloss", "champion_logloss")}


def test_a_first_model_must_beat_the_constant_predictor(built, tmp_path):
    good, labels = verdict(built, None), LOG["clicked"][3600:]
    assert good.outcome == "promoted"
    assert good.figures["constant_logloss"] == pytest.approx(log_loss(labels, [np.mean(labels)] * 400))
    passed = [check.name for check in good.checks if check.status == "passed"]
    assert passed == ["rows", "signal", "calibration", "leak", "parity", "latency"]

    flipped = np.array(LOG["clicked"]) ^ (np.arange(4000) < 3600)
    bad = verdict(build(tmp_path, LOG.set_column(5, "clicked", pa.array(flipped))), None)
    assert bad.outcome == "rejected"
    assert "does not beat the constant predictor" in bad.reason


def test_a_model_that_tells_no_rows_apart_is_never_promoted(tmp_path):
    features = {"dense": [], "categorical": {"user": {"hash": 1}}, "multi_hot": []}
    found = verdict(build(tmp_path, LOG, features=features), None)
    assert found.outcome == "rejected"
    assert "AUC 0.5000, under promotion.min_auc" in found.reason


def test_the_bound_decides_even_between_models_of_different_columns(built, tmp_path):
    weaker = build(tmp_path, LOG, features={"multi_hot": []})
    kept = verdict(weaker, built)
    assert kept.outcome == "rejected"
    new = LOG[3600:].filter(unseen(weaker, built) & unseen(built, built))  # a few equal its trained rows
    assert compared(kept) == {
        "rows": len(new),
        "challenger_logloss": loss(weaker, new),
        "champion_logloss": loss(built, new),
    }
    bound = kept.figures["upper_bound"]
    assert not verdict(weaker, built, margin=bound * 0.99).passed
    assert verdict(weaker, built, margin=bound * 1.01).passed
    wider = verdict(built, weaker, margin=0)
    assert (wider.outcome, 'it needs the column "tags", which callers' in wider.reason) == ("waiting", True)


def test_a_model_of_more_rows_replaces_one_of_fewer(built, tmp_path):
    early = build(tmp_path, LOG[:1000])
    assert verdict(early, None).outcome == "promoted"  # on 100 test rows
    assert verdict(built, early).outcome == "promoted"
    assert verdict(replace(built, bundle=early.bundle), built).outcome == "rejected"


def test_a_margin_without_its_percent_sign_is_pointed_out(built):
    assert "did you mean 0.5%?" in verdict(built, None, margin=0.5).reason
    assert "did you mean" not in verdict(built, None, margin=0.002).reason


def test_equal_scores_pass(built):
    assert verdict(built, built, margin=0).outcome == "promoted"


def test_int8_tables_are_judged_as_they_are_served(built):
    config = built.config.model_copy(update={"serving": ServingConfig(tables="int8")})
    stages = built.split, built.profile, built.shards, built.weights, built.caches
    small = replace(built, bundle=export_bundle(config, *stages))
    assert np.load(small.bundle / "table-0.npy").dtype == np.uint8
    rounded, exact = (ctrflow.load(each.bundle).predict(LOG[3600:]) for each in (small, built))
    served = np.subtract(*(log_loss(LOG["clicked"][3600:], np.float64(p)) for p in (rounded, exact)))

    found = verdict(small, built)
    assert found.outcome == "promoted"
    assert found.figures["difference"] == pytest.approx(served, rel=0.01)
    assert found.figures["lower_bound"] < served < found.figures["upper_bound"]
    assert next(check for check in found.checks if check.name == "parity").reason.startswith("with int8")
    assert not verdict(small, built, margin=0).passed or not verdict(built, small, margin=0).passed


def test_rows_that_the_champion_saw_are_left_out(built, tmp_path):
    wider = build(tmp_path, LOG, data={"split": [0.6, 0.1, 0.3]})
    assert compared(verdict(wider, built)) == {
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


def test_test_rows_that_were_trained_on_never_count(tmp_path):
    """Repeats as uneven as these could be chance, so they stay, and the test rows were also trained on."""
    log = LOG.drop_null()
    repeated = pa.concat_tables([log[:1000], log[:1100], log[:1110]])
    found = verdict(build(tmp_path, repeated.take(np.random.default_rng(0).permutation(3210))), None)
    assert (found.outcome, found.figures["rows"]) == ("inconclusive", 13)
    assert "the others equal trained rows. If those are no copies, set data.id" in found.reason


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


@pytest.mark.slow
def test_with_a_time_column_only_later_rows_count(tmp_path):
    champion = build(tmp_path / "a", LOG, data=TIMED)  # tuned until time 3599
    overlapping = click_log(seed=1, start=-30)[::-1]
    assert verdict(build(tmp_path / "b", overlapping, data=TIMED), champion).figures["rows"] == 370
    # Its test rows are the earliest, so there is nothing to cut into slices either.
    untimed = verdict(build(tmp_path / "c", overlapping), champion, slices=["price", "tags"])
    assert untimed.outcome == "inconclusive"
    assert "0 of the 400 test rows are new to the champion (later than 3599 in time)" in untimed.reason


def test_rows_that_only_the_champion_cannot_read_move_no_seen_row_into_the_test(tmp_path):
    champion = build(tmp_path / "a", click_log(1000, seed=3, start=-1000), data=TIMED)
    prices = [str(price or "") for price in LOG["price"].to_pylist()]
    dirty = LOG.set_column(3, "price", pa.array(prices[:3900] + ["free"] * 100))
    challenger = build(tmp_path / "b", dirty, data=TIMED | {"max_bad_rows": 100}, features={"dense": []})
    figures = verdict(challenger, champion).figures
    assert figures["rows"] == 300  # the test part now starts at 3,510, but the challenger saw those to 3,600
    assert figures["champion_logloss"] == loss(champion, LOG[3600:3900])


@pytest.mark.slow
def test_what_cannot_be_judged_keeps_the_champion(built, tmp_path):
    renamed = LOG.rename_columns({"clicked": "bought"})
    for result, reason in [
        (verdict(built, None, min_rows=401), "about 401 test rows are needed"),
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
        assert result.outcome == "inconclusive"
        assert reason in result.reason
