"""One model with weights, and with users and slices that are no features."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from mlflow.entities import Metric
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

import ctrflow
from ctrflow.config.schema import Config, PromotionConfig
from ctrflow.data.sources.source import Source, preview
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.data.values.columns import run_columns
from ctrflow.evaluation.gate.judge import judge
from ctrflow.evaluation.gate.schema import find_changes
from ctrflow.evaluation.reports.evaluation import PLOTS, Evaluation
from ctrflow.evaluation.stage import evaluate_bundle
from ctrflow.registry.client import connect
from ctrflow.tasks.evaluation_log import describe_evaluation
from tests import synthetic
from tests.registry.versions import create_registry

ODD = "$\\nope$ 価格/.."
TEXTS = ["$5^$", "€5^€", "..", ".null", "a/b", "W" * 300, "W" * 301, None]
LOG = synthetic.click_log()
WEIGHTS = np.where(np.array(LOG["clicked"]), 1, 2.5) * (np.arange(4000) % 10 > 0)
LOG = LOG.append_column("w", [WEIGHTS]).append_column(ODD, [TEXTS * 500])
LOG = LOG.append_column("visit", [np.arange(4000) // 20])
TEST, COUNTED = LOG[3600:], WEIGHTS[3600:]
CHANGES = {
    "data": {
        "weight": "w",
        "max_bad_rows": 1,
        "join": [{"path": "users.csv", "key": "user"}, {"path": "visits.csv", "key": "visit"}],
    },
    "features": {"dense": ["price", "age"], "crosses": [["user", "city"]]} | synthetic.NVTABULAR_IF_INSTALLED,
    "evaluation": {"user": "visit", "slices": [ODD, "faith", "device", "age"]},
}


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weighted")
    users = [{"user": n, "age": n % 2, "faith": f"secret{n % 3}"} for n in range(40)]
    pyarrow.csv.write_csv(pa.Table.from_pylist([*users, users[0] | {"user": None}]), folder / "users.csv")
    pyarrow.csv.write_csv(pa.table({"visit": range(195), "device": ["phone"] * 195}), folder / "visits.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        built = synthetic.build(folder, LOG, **CHANGES)
        built.evaluation = evaluate_bundle(built.bundle, built.split, built.config.evaluation)
    return built


def loss(scores):
    return pytest.approx(log_loss(TEST["clicked"], scores, sample_weight=COUNTED), abs=1e-5)


def test_every_figure_is_weighted_as_by_scikit_learn(weighted):
    found, labels = Evaluation.read(weighted.evaluation), np.array(TEST["clicked"])
    scores = ctrflow.load(weighted.bundle).predict(TEST)

    def auc(rows):
        return roc_auc_score(labels[rows], scores[rows], sample_weight=COUNTED[rows])

    assert found.metrics.auc == pytest.approx(auc(slice(None)))
    assert found.metrics.logloss == loss(scores)
    assert found.metrics.pr_auc == pytest.approx(
        average_precision_score(labels, scores, sample_weight=COUNTED)
    )
    assert found.metrics.predicted_over_observed == pytest.approx(COUNTED @ scores / (COUNTED @ labels))
    assert found.metrics.predicted_over_observed == pytest.approx(1, abs=0.1)  # it was trained with them
    visits = np.arange(400).reshape(20, 20)
    by_visit = np.average([auc(rows) for rows in visits], weights=COUNTED[visits].sum(axis=1))
    assert found.metrics.user_auc == pytest.approx(by_visit)

    odd, faith, device, age = ({piece.value: piece for piece in column.slices} for column in found.slices)
    assert odd.keys() == set(TEXTS)
    assert faith["secret1"].auc == pytest.approx(auc(np.array(TEST["user"]) % 3 == 1))
    assert age["1"].auc == pytest.approx(auc(np.array(TEST["user"]) % 2 == 1))
    assert (device["phone"].rows, device[None].rows) == (270, 90)  # without those of weight 0
    assert {entry.column for entry in found.importance.columns} == {"price", "age", "user", "city", "tags"}


def test_the_bundle_neither_needs_nor_carries_weights_and_groups(weighted):
    model = ctrflow.load(weighted.bundle)
    bare = TEST.select(["price", "user", "city", "tags"])
    np.testing.assert_array_equal(model.predict(bare), model.predict(TEST))
    assert not any(b"secret" in path.read_bytes() for path in weighted.bundle.rglob("*") if path.is_file())


def test_a_side_table_that_is_read_twice_has_its_bad_row_once(weighted):
    assert SplitSummary.read(weighted.split).bad_rows == 1
    preview(weighted.source, run_columns(weighted.config))


def test_a_missing_slice_column_is_named(tmp_path):
    synthetic.write_log(tmp_path, LOG[:200])
    config = Config.model_validate(synthetic.settings(evaluation={"slices": "visits"}))
    with pytest.raises(ctrflow.InputError, match=r'no column "visits"\. Did you mean "visit"'):
        preview(Source.open(config.data, tmp_path), run_columns(config))


def test_users_text_makes_plots_and_distinct_keys_that_mlflow_takes(weighted):
    assert {path.stem for path in (weighted.evaluation / PLOTS).iterdir()} == {
        *("roc", "precision-recall", "calibration", "importance"),
        *(f"slices-{number}" for number in range(1, 5)),
    }
    points = describe_evaluation(weighted.config.evaluation, weighted.evaluation).points
    assert len({point.metric for point in points}) == len(points)
    assert "slices/device/phone/auc" in {point.metric for point in points}
    create_registry()
    with connect() as client:
        run = client.create_run(client.create_experiment("keys")).info.run_id
        client.log_batch(run, [Metric(point.metric, point.value, 0, 0) for point in points])
        assert set(client.get_run(run).data.metrics) == {point.metric for point in points}


def test_the_gates_constant_is_the_weighted_click_rate(weighted):
    verdict = judge(weighted.bundle, None, weighted.source, weighted.split, PromotionConfig())
    rate = np.average(TEST["clicked"], weights=COUNTED)
    assert verdict.figures["rows"] == 360
    assert verdict.figures["challenger_logloss"] == loss(ctrflow.load(weighted.bundle).predict(TEST))
    assert verdict.figures["constant_logloss"] == loss([rate] * 400)


def test_a_champion_without_weights_is_judged_with_them_and_that_is_said(weighted, built):
    verdict = judge(weighted.bundle, built.bundle, weighted.source, weighted.split, PromotionConfig())
    assert verdict.figures["champion_logloss"] == loss(ctrflow.load(built.bundle).predict(TEST))
    assert 'figures are weighted by "w"' in verdict.reason
    assert verdict.reason.endswith("the champion was trained without weights")
    change, *_ = find_changes(built.bundle, weighted.source, weighted.split, weighted.profile)
    assert ('judged with those in "w"' in change.text, change.stops) == (True, False)


def test_the_gate_takes_its_user_and_slices_from_the_evaluation(weighted, built):
    def checks(**promotion):
        config, evaluation = PromotionConfig(**promotion), weighted.config.evaluation
        verdict = judge(weighted.bundle, built.bundle, weighted.source, weighted.split, config, evaluation)
        return {check.name: check for check in verdict.checks}

    found = checks()
    assert found["rows"].reason.endswith("resampled by user")
    assert {piece.column for piece in found["slices"].slices} == {ODD, "faith", "device", "age"}
    assert {piece.column for piece in checks(slices="city")["slices"].slices} == {"city"}
    assert "there are 20 users" in checks(min_users=21)["rows"].reason
    with pytest.raises(ctrflow.InputError, match=r'promotion\.slices: "cty" is not a feature'):
        checks(slices="cty")
