"""`ctrflow.compare`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

import ctrflow
from ctrflow import InputError
from ctrflow.config.promotion import PromotionConfig
from ctrflow.config.schema import EvaluationConfig
from ctrflow.evaluation.gate.judge import judge
from ctrflow.evaluation.metrics.auc_difference import auc_difference
from ctrflow.evaluation.metrics.resampling import BLOCKS
from tests.experiments.conftest import QUICK
from tests.registry.versions import add_bundle, create_registry

pytestmark = pytest.mark.usefixtures("in_shop")


def test_the_bounds_are_the_gates(shop):
    """The two models read other columns, and only one has live features and `serve_as`."""
    split = shop.full.split
    found = ctrflow.compare(shop.full.config, old=shop.plain, new=shop.full)
    verdict = judge(
        shop.full.folder,
        shop.plain.folder,
        split.source,
        split.folder,
        PromotionConfig(),
        split.config.evaluation,
    )
    gate, new = verdict.figures, found["new"]
    assert (found.rows, found["old"].logloss) == (gate["rows"], pytest.approx(gate["champion_logloss"]))
    expected = [gate["difference"], gate["lower_bound"], gate["upper_bound"], gate["group_auc_gain_bound"]]
    assert [*dict(new.logloss_difference).values(), new.group_auc_difference.high] == pytest.approx(expected)
    assert new.auc == pytest.approx(shop.full.metrics.auc)
    assert '"old" is scored with "position" set to "1"' in repr(found)


def test_results_folders_versions_and_outside_scores_stand_in_one_table(shop, tmp_path):
    create_registry()
    add_bundle(shop.plain.folder)
    labels = shop.plain.test_rows()["clicked"]
    noise = np.random.default_rng(0).normal(size=len(labels))
    found = ctrflow.compare(
        a=shop.plain,
        saved=shop.plain.save(tmp_path / "a"),
        loaded=ctrflow.load(tmp_path / "a"),
        version="ads/1",
        good=(good := expit(4 * labels - 3 + noise)),
        poor=expit(noise).tolist(),
        jittered=shop.plain.test_scores()[:, None] + 1e-4 * noise[:, None],
    )
    verdicts = [standing.verdict for standing in found.tasks["clicked"].values()]
    assert verdicts == [*["same"] * 4, "better", "worse", "too close to tell"]
    shuffled = pd.Series(shop.plain.test_scores()).sort_values()
    assert ctrflow.compare(a=shop.plain, shuffled=shuffled)["shuffled"].verdict == "same"
    assert list(found.tasks["bought"]) == ["a", "saved", "loaded", "version"]
    assert found.tasks["bought"]["a"].auc == pytest.approx(shop.plain.summary.tasks["bought"].auc)
    assert found["good"].logloss == pytest.approx(log_loss(labels, good))
    assert found["good"].auc_difference.estimate == pytest.approx(
        roc_auc_score(labels, good) - found["a"].auc
    )
    assert found.to_frame()["logloss_difference.high"][4] == found["good"].logloss_difference.high
    assert "&lt;b&gt;" in ctrflow.compare(**{"<b>": shop.plain})._repr_html_()


def test_a_variant_with_changed_and_added_columns_is_scored_on_its_own_values(shop):
    frame = shop.frame.with_columns(
        price=-100 * pl.col("price"), item="x" + pl.col("item"), top=pl.col("position") < 3
    )
    config = QUICK | {"data": {"label": "clicked", "time": "timestamp"}}
    variant = ctrflow.fit(config | {"features": {"dense": ["price"], "categorical": ["item", "top"]}}, frame)
    assert ctrflow.compare(a=shop.plain, b=variant)["b"].logloss == pytest.approx(variant.metrics.logloss)

    reordered = config | {
        "data": config["data"] | {"path": frame.sort("item")},
        "features": {"dense": ["price"]},
    }
    with pytest.raises(InputError, match="same rows in the same order"):
        ctrflow.compare(reordered, b=variant)


def test_rankings_within_a_key_of_live_features_are_not_judged(shop):
    """Each click raises the scores of its user's later rows, which lowers the AUC within users."""
    config, split = shop.full.config | {"evaluation": {"user": "user"}}, shop.full.split
    found = ctrflow.compare(config, old=shop.plain, new=shop.full)
    assert (found["new"].group_auc, 'no AUC within "user"' in repr(found)) == (None, True)
    assert ctrflow.compare(config, old=shop.plain)["old"].group_auc > 0.5
    by_user = EvaluationConfig(user="user")
    verdict = judge(
        shop.full.folder, shop.plain.folder, split.source, split.folder, PromotionConfig(), by_user
    )
    assert {check.name: check.status for check in verdict.checks}["ranking"] == "skipped"


def test_rows_that_a_model_has_learnt_are_left_out(shop):
    config = QUICK | {"features": {"dense": ["price"]}}
    config["data"] = {"label": "clicked", "time": "timestamp", "split": {"validation": 0.1, "test": 0.5}}
    early = ctrflow.fit(config, data=shop.frame, progress=False)
    found = ctrflow.compare(early=early, late=shop.plain.folder, outside=early.test_scores())
    assert found.rows == shop.plain.summary.rows.test < early.summary.rows.test
    assert (found["late"].auc, found["outside"].verdict) == (pytest.approx(shop.plain.metrics.auc), "same")
    assert 'which "late" may have learnt' in repr(found)

    older = {**early.config, "data": {**early.config["data"], "path": shop.frame[:6000]}}
    with pytest.raises(InputError, match='"late" was fitted on other data'):
        ctrflow.compare(older, late=shop.plain)
    with pytest.raises(InputError, match='"late" was trained or validated on these test rows'):
        ctrflow.compare(config=older, late=shop.plain.folder)
    older["data"] |= {"label": "bought"}
    with pytest.raises(InputError, match='"late" predicts "clicked", but these rows have "bought"'):
        ctrflow.compare(older, late=shop.plain)
    older["data"] |= {"label": "clicked", "path": shop.frame.drop("category")}
    with pytest.raises(InputError, match=r'"late" cannot score these rows.*has no column "category"'):
        ctrflow.compare(older, late=shop.plain.folder)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (lambda good: good[1:], "but there are 1,200 test rows"),
        (lambda good: np.stack([1 - good, good], axis=1), "give the second"),
        (lambda good: np.log(good), "row 1: .* is no probability"),
        (lambda good: np.append(good[1:], np.nan), "row 1200: nan is no probability"),
        (lambda good: object(), "type object"),
        (lambda good: "nowhere/at/all", "is no folder"),
    ],
)
def test_bad_scores_are_refused(shop, scores, message):
    with pytest.raises(InputError, match=message):
        ctrflow.compare(a=shop.plain, b=scores(shop.plain.test_scores()))


def test_models_need_names_and_test_rows(shop):
    with pytest.raises(InputError, match="Give each model a name"):
        ctrflow.compare(shop.plain, b=shop.full)
    with pytest.raises(InputError, match="Name the config"):
        ctrflow.compare(a=shop.plain.folder)


def test_each_bound_on_the_auc_difference_misses_about_one_time_in_twenty():
    rng = np.random.default_rng(0)

    def draw(rows):
        logit, noise = rng.normal(size=(2, rows))
        labels, weights = (rng.random(rows) < expit(logit - 1)).astype(int), rng.integers(1, 4, rows)
        return labels, weights, (logit + 0.5 * noise).round(1), (logit + noise).round(1)

    labels, weights, *scores = draw(400_000)
    truth = np.subtract(*(roc_auc_score(labels, own, sample_weight=weights) for own in scores))
    assert auc_difference(
        labels, weights, *scores, np.arange(400_000) % BLOCKS, 0.95
    ).estimate == pytest.approx(truth)
    found = [auc_difference(*draw(1500), np.arange(1500) % BLOCKS, 0.95) for _ in range(400)]
    for misses in ([one.low > truth for one in found], [one.high < truth for one in found]):
        assert 0.02 < np.mean(misses) < 0.085
