"""Sequences from the log and from live histories, through training, export, both back ends and a retrain."""

import numpy as np
import pytest

import ctrflow
from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.format.tables import StoredTable
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import Config, EvaluationConfig
from ctrflow.evaluation.metrics.importance import measure_importance
from ctrflow.training.report import TrainingReport
from tests.bundle.test_gpu import on_device
from tests.sequences import SETTINGS, START, build_shop, shop_log
from tests.synthetic import NVTABULAR_IF_INSTALLED, hand_over

LOG = shop_log()
NOW = START + 10 * len(LOG)
ECHO = '''
import torch
from torch import nn


class Echo(nn.Module):
    """Its logit tells what it was given."""

    def __init__(self, dense, sparse, dim):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, dense, vectors, sequences):
        seen, searches = sequences["seen"], sequences["searches"]
        assert searches.ages is None and searches.labels is None and searches.embeddings.shape[1:] == (6, 8)
        newest = seen.labels[:, -1, 0] + 2 * seen.labels[:, -2, 0] + seen.ages[:, -1] / 100
        return newest - searches.mask.sum(1) + 0 * (self.unused + seen.embeddings.sum((1, 2)))
'''


@pytest.fixture(scope="module", params=["dcn_v2", "din"])
def shop(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        tables = "int8" if request.param == "din" else "fp32"
        return folder, build_shop(folder, LOG, model={"type": request.param}, serving={"tables": tables})


def auc_of(built):
    return TrainingReport.read(built.weights).best.metrics.auc


def ranking(user="u1", searches=("i3", "i7"), items=30):
    return {
        "time": [NOW],
        "user": [user],
        "searches": [list(searches)],
        "item": [f"i{n}" for n in range(items)],
    }


def test_attention_finds_the_newest_item_which_a_mean_cannot(shop, tmp_path):
    if shop[1].config.model.type == "din":
        assert auc_of(shop[1]) > 0.63  # DIN knows the ages of a history, but not the order of a column
        return
    assert auc_of(shop[1]) > 0.85 > 0.8 > auc_of(build_shop(tmp_path, LOG, model={"attention_heads": 0}))
    scores = ctrflow.load(shop[1].bundle).predict(ranking(searches=["i0", "i3", "i7"], items=24))
    assert scores[1::3].mean() > 2 * scores[0::3].mean()


def test_a_ranking_looks_up_its_history_once_and_scores_as_single_rows_do(shop, monkeypatch):
    bundle, request = Bundle(shop[1].bundle), ranking(items=300)
    singles = [bundle.score_rows(request | {"item": [item]}) for item in request["item"][::29]]
    read, values = [], StoredTable.values
    monkeypatch.setattr(StoredTable, "values", lambda table, ids: read.append(len(ids)) or values(table, ids))
    monkeypatch.setattr(bundle.backend, "_call_rows", 64)
    np.testing.assert_allclose(bundle.score_rows(request)[::29], np.concatenate(singles), atol=1e-6)
    assert read == [2 + 1, 5 + 1]  # each sequence's items, and the one that is always added


@pytest.mark.parametrize("percent", [None, 50])
def test_the_gpu_back_end_scores_as_the_cpu_does(shop, percent, on_triton):
    ours, reference = on_device(shop[1].bundle, "off", percent), Bundle(shop[1].bundle)
    records = LOG[-7:].to_pylist()
    for requests in (
        [ranking(items=9)],
        [ranking("nobody", [], 3)],
        [records, ranking(searches=["i1"] * 20, items=4), records[:1]],
    ):
        batch = RequestBatch.of([reference.encode_rows(request) for request in requests])
        np.testing.assert_allclose(ours.score_batch(batch), reference.score_batch(batch), rtol=0, atol=1e-5)


def test_a_history_is_shuffled_together_with_its_details(shop):
    found = measure_importance(Bundle(shop[1].bundle), shop[1].split, EvaluationConfig(importance_rows=400))
    rises = {entry.column: entry.logloss_rise for entry in found.columns}
    assert rises.keys() == {"item", "searches", "seen", "feed age"} and rises["seen"] > 0.005


def test_a_retrain_goes_on_from_the_attention_that_was_learnt(shop, monkeypatch):
    folder, built = shop
    monkeypatch.setenv("CTRFLOW_HOME", str(folder / "home"))
    changes = {"model": {"type": built.config.model.type}, "serving": {"tables": built.config.serving.tables}}
    again = build_shop(folder, shop_log(3000, len(LOG)), hand_over(built), train={"epochs": 1}, **changes)
    assert auc_of(again) > auc_of(built) - 0.05


def test_an_own_module_gets_the_items_in_order_with_their_labels_and_ages(tmp_path):
    (tmp_path / "echo_model.py").write_text(ECHO)
    model = {"type": "echo_model:Echo", "hidden": None}
    built = build_shop(tmp_path, LOG[:1500], model=model, train={"epochs": 1, "calibrate": False})
    past = [row for row in LOG[:1500].to_pylist() if row["user"] == "u1"]
    score = ctrflow.load(built.bundle).predict(ranking(items=1) | {"time": [past[-1]["time"] + 1023]})[0]
    expected = past[-1]["clicked"] + 2 * past[-2]["clicked"] + 10 / 100 - 2
    assert np.log(score / (1 - score)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "kind", ["dcn_v2", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("din", "ple", "deepfm"))]
)
def test_a_sequence_may_be_the_only_feature(kind, tmp_path):
    features = {"categorical": [], "live": None, "sequences": ["searches"]} | NVTABULAR_IF_INSTALLED
    built = build_shop(tmp_path, LOG[:1000], features=features, model={"type": kind}, train={"epochs": 1})
    scores = ctrflow.load(built.bundle).predict({"searches": ["i1|i2", ["i1", "i2"], "i2|i1", None]})
    assert scores[0] == scores[1] != scores[3] and (abs(scores[0] - scores[2]) > 1e-7) == (
        kind in ("dcn_v2", "ple")
    )


def test_din_needs_a_sequence(tmp_path):
    with pytest.raises(ctrflow.InputError, match="din attends over sequences"):
        build_shop(tmp_path, LOG[:500], features={"sequences": None, "live": None}, model={"type": "din"})


def test_a_sequence_has_a_limit():
    with pytest.raises(ValueError, match="less than or equal to 1000"):
        Config.model_validate(SETTINGS | {"features": {"sequences": {"searches": {"last": 1001}}}})
