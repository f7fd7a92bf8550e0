"""A feature that is known only in training, the metrics within requests, and the gate's use of both."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

import ctrflow
from ctrflow.bundle.replaying import replay_files
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.config.schema import PromotionConfig
from ctrflow.data.sources.data_file import DataFile
from ctrflow.evaluation.gate.judge import judge
from ctrflow.evaluation.reports.evaluation import Evaluation
from ctrflow.evaluation.stage import evaluate_bundle
from tests.bundle.test_gpu import on_device
from tests.synthetic import build

SHOWN, REQUESTS = 5, 3000
TOP = {"position": {"serve_as": 0}}


def page_log():
    """The click depends on the item, on its position, and most of all on the request's hour."""
    rng, request = np.random.default_rng(0), np.arange(REQUESTS).repeat(SHOWN)
    item, position = rng.integers(30, size=len(request)), np.tile(np.arange(SHOWN), REQUESTS)
    hour = rng.integers(4, size=REQUESTS)[request]
    clicked = rng.logistic(size=len(request)) < (item - 15) / 12 - 0.7 * position + 1.5 * hour - 1.5
    columns = {"request": request, "time": request, "item": item, "position": position, "hour": hour}
    return pa.table(columns | {"clicked": clicked.astype(int)})


LOG = page_log()
TEST = LOG[-len(LOG) // 10 :]


def build_pages(folder, categorical, dense=()):
    features = {"dense": dense or [], "categorical": categorical, "multi_hot": []}
    evaluation = {"group": "request", "importance": False}
    return build(folder, LOG, data={"time": "time"}, features=features, evaluation=evaluation)


def verdict(challenger, champion):
    return judge(
        challenger.bundle,
        champion and champion.bundle,
        challenger.source,
        challenger.split,
        PromotionConfig(),
        challenger.config.evaluation,
    )


@pytest.mark.parametrize("role", ["categorical", "dense"])
def test_every_score_is_that_of_the_served_position(tmp_path, role):
    built = (
        build_pages(tmp_path, {"item": {}} | TOP)
        if role == "categorical"
        else build_pages(tmp_path, ["item"], TOP)
    )
    model, items = ctrflow.load(built.bundle), TEST.select(["item"])
    scores = model.predict(items)
    for rows in (TEST, TEST.to_pylist(), items.to_pydict()):
        np.testing.assert_allclose(model.predict(rows), scores, atol=1e-6)
    np.testing.assert_allclose(on_device(built.bundle).score_rows(items[:50])[:, 0], scores[:50], atol=1e-5)
    assert scores.mean() == pytest.approx(np.mean(TEST["clicked"]), abs=0.04)

    found = Evaluation.read(evaluate_bundle(built.bundle, built.split, built.config.evaluation))
    auc = roc_auc_score(TEST["clicked"], scores)
    assert found.metrics.auc == pytest.approx(auc, abs=1e-3)
    assert verdict(built, None).figures["auc"] == pytest.approx(auc, abs=1e-3)
    labels = np.reshape(TEST["clicked"], (-1, SHOWN))
    is_judged = labels.std(axis=1) > 0
    assert found.ranking.judged_groups == is_judged.sum()
    assert found.ranking.ndcg == pytest.approx(
        ndcg_score(labels[is_judged], scores.reshape(-1, SHOWN)[is_judged])
    )


def test_a_served_value_that_training_never_saw_is_refused(tmp_path):
    with pytest.raises(ctrflow.InputError, match='serve_as of "position": too few training rows have "top"'):
        build_pages(tmp_path, {"position": {"serve_as": "top"}})


def test_the_gate_refuses_a_better_log_loss_that_ranks_worse(tmp_path):
    by_item, by_hour = build_pages(tmp_path, ["item"]), build_pages(tmp_path, ["hour"])
    found = verdict(by_hour, by_item)
    statuses = {check.name: check.status for check in found.checks}
    assert (found.outcome, statuses["log loss"], statuses["ranking"]) == ("rejected", "passed", "failed")
    assert found.figures["group_auc"] == 0.5
    assert 'AUC within "request"' in found.reason
    better = verdict(build_pages(tmp_path, ["item", "hour"]), by_item)
    assert [check.status for check in better.checks if check.name == "ranking"] == ["passed"]


@pytest.mark.parametrize("role", ["categorical", "dense"])
def test_a_champion_without_serve_as_is_judged_as_it_is_served(tmp_path, role):
    champion = build_pages(
        tmp_path, *([["item", "position"]] if role == "categorical" else [["item"], ["position"]])
    )
    found = verdict(build_pages(tmp_path, {"item": {}} | TOP), champion)
    served = ctrflow.load(champion.bundle).predict({"item": TEST["item"].to_pylist(), "position": [0]})
    assert found.figures["champion_logloss"] == pytest.approx(log_loss(TEST["clicked"], served), abs=1e-5)
    assert found.outcome == "promoted"


def test_a_side_table_that_gives_only_the_position_is_not_needed_in_requests(tmp_path):
    pq.write_table(pa.table({"slot": range(SHOWN), "position": range(SHOWN)}), tmp_path / "slots.parquet")
    data = {"time": "time", "join": [{"path": "slots.parquet", "key": "slot"}]}
    features = {"dense": [], "categorical": {"item": {}} | TOP, "multi_hot": []}
    built = build(tmp_path, LOG[:5000].rename_columns({"position": "slot"}), data=data, features=features)
    assert ctrflow.load(built.bundle).top_k({"item": [0, 29, 15]}, 3)["indices"].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    "live", [{"counters": [{"by": "item"}]}, {"histories": {"places": {"of": "position", "by": "item"}}}]
)
def test_a_replay_scores_with_the_served_position_too(tmp_path, live):
    features = {"dense": [], "categorical": {"item": {}} | TOP, "multi_hot": [], "live": live | {"lag": 0}}
    log = LOG[:5000].set_column(1, "time", [1_700_000_000 + LOG["time"][:5000].to_numpy()])
    bundle = Bundle(build(tmp_path, log, data={"time": "time"}, features=features).bundle)
    replayed = replay_files(bundle, [DataFile(str(tmp_path / "clicks.csv"))], FileFormat())
    by_position = np.concatenate([part.scores[:, 0] for part in replayed]).reshape(-1, SHOWN).mean(axis=0)
    assert np.ptp(by_position) < 0.03  # the click rates differ by 0.4
