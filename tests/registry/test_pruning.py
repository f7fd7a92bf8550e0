from pathlib import Path

import pytest

from ctrflow.config.operations import CleanConfig
from ctrflow.config.values import Duration
from ctrflow.registry import pruning
from ctrflow.registry.pruning import prune_runs, prune_versions
from ctrflow.registry.versions import open_model
from ctrflow.stages import using_stages
from ctrflow.tasks.cleaning import clean_up
from ctrflow.tasks.pipelines import Pipeline
from tests.registry.versions import add_version


@pytest.fixture
def model(built, tmp_path):
    for number in range(1, 8):
        add_version(built, tmp_path, number)
    with open_model("ads") as model:
        for number in range(1, 8):
            model.settle(number, None, None, "it did not pass")
        yield model


def test_only_what_no_alias_and_no_rollback_needs_is_deleted(model, built, tmp_path):
    model.promote(1)
    model.promote(3)
    model.make_challenger(4)
    model._client.set_registered_model_alias("ads", "audit", "5")
    folders, run = {n: model.bundle(n) for n in range(1, 8)}, model.version(2).run_id
    model._client.create_registered_model("copy")
    model._client.create_model_version("copy", model._entry(6).source, model.version(6).run_id)
    for number in range(1, 8):
        model._client.set_tag(model.version(number).run_id, "ctrflow.data_fingerprint", "x")

    assert prune_versions("ads", newest=0, seconds=3600, dry_run=False) == []
    assert prune_versions("ads", newest=1, seconds=0, dry_run=True) == [2, 6]
    assert prune_versions("ads", newest=1, seconds=0, dry_run=False) == [2, 6]
    prune_runs("ads", Path.cwd())
    assert [version.version for version in model.versions()] == [1, 3, 4, 5, 7]
    assert [number for number, folder in folders.items() if not folder.exists()] == [2]
    assert model._client.get_run(run).data.params == {"n": "2"}
    assert model.rollback() == 1
    assert add_version(built, tmp_path, 2) == 8


def test_a_version_that_is_promoted_during_the_cleaning_stays(model, monkeypatch):
    delete = pruning._delete_unless_needed

    def overtaken(model, number):
        if number == 2:
            model.promote(2)
        return delete(model, number)

    monkeypatch.setattr(pruning, "_delete_unless_needed", overtaken)
    assert prune_versions("ads", newest=4, seconds=0, dry_run=False) == [1, 3]


def test_a_version_stays_until_its_verdict_wherever_its_run_is(model, built, tmp_path, monkeypatch):
    assert [add_version(built, tmp_path, number) for number in (2, 8, 9)] == [2, 8, 9]  # 2 is judged again
    assert prune_versions("ads", newest=0, seconds=0, dry_run=False) == [1, 3, 4, 5, 6, 7]
    assert model.settle(2, None, None, "it did not pass") and model.settle(8, None, "champion", "it passed")
    assert prune_versions("ads", newest=0, seconds=0, dry_run=False) == [2]
    monkeypatch.setattr(pruning, "VERDICT_SECONDS", 0)  # the run of 9 has died
    assert prune_versions("ads", newest=0, seconds=0, dry_run=False) == [9]


def test_cleaning_leaves_all_versions_while_a_run_is_under_way(model, built, tmp_path):
    settings = CleanConfig(after=Duration(seconds=1e-3), versions=0)
    pipeline = Pipeline(built.config.model_copy(update={"clean": settings}), tmp_path / "ads.yaml")
    with using_stages():
        result = clean_up.fn(pipeline, False)
    assert (result.versions, "versions were left, since a run is using" in result.reason) == ((), True)
    assert clean_up.fn(pipeline, False).versions == tuple(range(1, 8))


def test_an_upload_is_left_alone_until_it_is_surely_dead(model, monkeypatch):
    client = model._client
    experiment = client.get_experiment_by_name("ads").experiment_id
    ours, theirs = (
        client.create_run(experiment, tags=t).info.run_id for t in ({"ctrflow.data_fingerprint": "x"}, {})
    )
    for run in (ours, theirs):
        client.log_text(run, "weights", "model/table-0.npy")
    prune_runs("ads", Path.cwd())
    assert client.list_artifacts(ours)
    monkeypatch.setattr(pruning, "UPLOAD_SECONDS", 0)
    prune_runs("ads", Path.cwd())
    assert (client.list_artifacts(ours), client.get_run(ours).info.status) == ([], "KILLED")
    assert client.list_artifacts(theirs)


def test_a_deleted_run_loses_its_files_unless_a_version_needs_them(model, monkeypatch):
    monkeypatch.setattr("ctrflow.registry.client.PAGE", 2)
    folders = [model.bundle(number) for number in (1, 2)]
    for number in (1, 2):
        model._client.set_tag(run := model.version(number).run_id, "ctrflow.data_fingerprint", "x")
        model._client.delete_run(run)
    model._client.delete_model_version("ads", "1")
    prune_runs("ads", Path.cwd())
    assert [folder.exists() for folder in folders] == [False, True]
