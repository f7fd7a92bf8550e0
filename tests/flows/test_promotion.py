"""The gate and the registry together, without Prefect."""

import json
import math
from pathlib import Path

import pytest

from ctrflow import InputError
from ctrflow.config.promotion import PromotionConfig
from ctrflow.registry.pruning import prune_versions
from ctrflow.registry.versions import CHALLENGER, open_model
from ctrflow.tasks import promotion
from ctrflow.tasks.aliases import promote_by_hand
from tests.registry.test_versions import crash
from tests.registry.versions import add_bundle, add_version
from tests.synthetic import build, click_log


def gate(built, version, **settings):
    config = built.config.model_copy(update={"promotion": PromotionConfig(**settings)})
    return promotion.promote_if_better(config, version, built.source, built.split)[0]


def logged(model, version, folder):
    run_id = model.version(version).run_id
    file = model._client.download_artifacts(run_id, "gate/verdict.json", str(folder))
    against = model._client.get_run(run_id).data.tags["ctrflow.judged_against"]
    return json.loads(Path(file).read_text())["outcome"], against


@pytest.fixture
def model(built, tmp_path):
    assert [add_version(built, tmp_path, number) for number in (1, 2, 3)] == [1, 2, 3]
    with open_model("ads") as model:
        yield model


def test_manual_approval_leaves_the_version_at_the_challenger_alias(model, built, tmp_path):
    first, report = promotion.promote_if_better(built.config, 1, built.source, built.split)
    assert (first.outcome, "Judged alone, as there is no champion: " in report) == ("promoted", True)
    report = promotion.promote_if_better(built.config, 1, built.source, built.split)[1]
    assert "Not judged: version 1 is already the champion." in report
    waiting = gate(built, 2, approval="manual")
    assert waiting.reason.endswith("until you approve it with `ctrflow promote ads 2`")
    assert (model.alias(), model.alias(CHALLENGER), logged(model, 2, tmp_path)) == (1, 2, ("waiting", "1"))
    model.promote(2)
    assert (gate(built, 2).outcome, model.alias(CHALLENGER)) == ("unchanged", None)

    assert gate(built, 3, min_rows=10**6).outcome == "inconclusive"
    figures = model._client.get_run(run := model.version(3).run_id).data.metrics
    assert figures["gate/rows"] == 400

    assert model.rollback() == 1
    assert gate(built, 3).reason.startswith(
        "version 3 has the weights of version 2, which was withdrawn, and"
    )
    assert (model.alias(), logged(model, 3, tmp_path)) == (1, ("rejected", "1"))
    assert all(map(math.isnan, model._client.get_run(run).data.metrics.values()))  # this verdict has none
    assert gate(built, 2).reason.startswith("version 2 was withdrawn, and the gate never")

    promote_by_hand("ads", 3, True)
    with pytest.raises(InputError, match=r"^Version 3 is the challenger of ads, .*: ctrflow promote ads 3$"):
        promote_by_hand("ads", None, False)
    with pytest.raises(InputError, match="Name the version that is to be the challenger"):
        promote_by_hand("ads", None, True)
    assert "is the champion of ads, bypassing the gate;" in promote_by_hand("ads", 3, False).reason


@pytest.mark.parametrize("start", ["by a server", "by hand", "in MLflow's UI"])
def test_a_version_that_passes_does_not_end_a_trial(model, built, start):
    model.promote(1)
    if start == "in MLflow's UI":
        model._client.set_registered_model_alias("ads", CHALLENGER, "2")
    else:
        assert model.settle(2, 1, CHALLENGER, "it passed")
        (model.report_trial if start == "by a server" else model.make_challenger)(2)
    assert gate(built, 3, approval="manual").outcome == "waiting"
    assert (model.alias(), model.alias(CHALLENGER)) == (1, 2)
    assert "version 2 is on trial and stays the challenger, so approve" in model.version(3).reason
    assert "with `ctrflow promote ads 3`, or try it instead" in model.version(3).reason
    assert prune_versions("ads", newest=0, seconds=0, dry_run=False) == []
    assert promote_by_hand("ads", 3, False).reason == "version 3 is the champion of ads"
    assert not model.version(1).withdrawn


def test_a_trial_that_no_server_reports_any_more_blocks_nothing(model, built, tmp_path, monkeypatch):
    assert model.settle(1, None, CHALLENGER, "it passed")
    model.report_trial(1)
    assert all(model.settle(number, None, CHALLENGER, "it passed") for number in (2, 3, 1))
    assert (model.alias(CHALLENGER), model.approvable()) == (1, [1, 3])  # only the newest waits beside it
    monkeypatch.setattr("ctrflow.registry.versions.TRIAL_SECONDS", 0)
    assert model.settle(add_version(built, tmp_path, 4), None, CHALLENGER, "it passed")
    assert (model.alias(CHALLENGER), model.approvable()) == (4, [4])


def test_the_version_that_passed_during_a_trial_is_approved_once_that_has_ended(model):
    model.make_challenger(2)
    assert model.settle(3, None, CHALLENGER, "it passed")
    with pytest.raises(InputError, match=r"Version 3 waits for approval: ctrflow promote ads 3\."):
        promote_by_hand("ads", None, False)
    model._client.delete_registered_model_alias("ads", CHALLENGER)
    assert promote_by_hand("ads", None, False).version == model.alias() == 3


def test_a_version_whose_run_was_deleted_is_still_judged(model, built, tmp_path):
    model._client.delete_experiment(experiment := model._client.get_experiment_by_name("ads").experiment_id)
    assert (gate(built, 1).outcome, model.alias()) == ("promoted", 1)
    with pytest.raises(InputError, match=f"mlflow experiments restore --experiment-id {experiment}$"):
        add_version(built, tmp_path, 4)


def test_a_champion_that_arrives_during_the_judging_is_judged_against(model, built, tmp_path, monkeypatch):
    weaker = build(tmp_path, click_log(), features={"multi_hot": []})
    version = add_bundle(weaker.bundle)
    judge, outcomes = promotion.judge, []

    def overtaken(*arguments):
        assert not any(key.startswith("ctrflow.lock.") for key in model.read().tags)
        if not outcomes:
            model.promote(1)
        outcomes.append((verdict := judge(*arguments)).outcome)
        return verdict

    monkeypatch.setattr(promotion, "judge", overtaken)
    assert gate(weaker, version).outcome == "rejected"
    assert outcomes == ["promoted", "rejected"]
    assert (model.alias(), logged(model, version, tmp_path)) == (1, ("rejected", "1"))


def test_a_run_is_tagged_as_promoted_only_once_the_alias_has_moved(model, built, monkeypatch):
    def outcome():
        return model._client.get_run(model.version(1).run_id).data.tags.get("ctrflow.outcome")

    with monkeypatch.context() as patch:
        patch.setattr(type(model._client), "set_registered_model_alias", crash)
        with pytest.raises(OSError, match="power cut"):
            gate(built, 1)
    assert outcome() is None
    assert gate(built, 1).outcome == outcome() == "promoted"


@pytest.mark.slow
def test_a_rollback_is_not_undone_by_a_retrain_that_was_under_way(model, built, every_operator, tmp_path):
    weaker = build(tmp_path, click_log(), features={"multi_hot": []})
    model.promote(add_bundle(weaker.bundle))
    model.promote(1)
    child = add_bundle(every_operator.bundle, parent=built.bundle)
    assert model.settle(child, 1, CHALLENGER, "passed")
    assert model.rollback() == 4
    with pytest.raises(InputError, match="Version 5 continues version 1, which was withdrawn"):
        promote_by_hand("ads", None, False)
    assert gate(every_operator, child).reason.startswith("version 5 continues version 1, which was withdrawn")
    assert model.alias() == 4
