"""Homes that were copied or moved, while MLflow's tables still hold the first home's addresses."""

import shutil

import mlflow
import numpy as np
import pytest

import ctrflow
from ctrflow.registry.amending import add_to_run
from ctrflow.registry.client import MlflowClient, create_tables
from ctrflow.registry.pruning import prune_runs, prune_versions
from ctrflow.registry.tracking import RunLog, log_run, operations_experiment
from ctrflow.registry.versions import open_model
from tests.processes import call
from tests.registry.versions import add_version, create_registry, mlflow_server
from tests.synthetic import click_log

REPORT = RunLog({}, {}, [], {"gate/verdict.md": "a report"}, {})


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def add_two_versions(built, tmp_path):
    """Version 1 is the champion, and 2 was rejected."""
    assert [add_version(built, tmp_path, number) for number in (1, 2)] == [1, 2]
    with open_model("ads") as model:
        for number, alias in ((2, None), (1, "champion")):
            model._client.set_tag(model.version(number).run_id, "ctrflow.data_fingerprint", "x")
            assert model.settle(number, None, alias, "judged")
    log_run(operations_experiment("ads"), "monitor", REPORT)


@pytest.mark.parametrize("names_its_database", [False, True])
def test_a_copy_touches_only_itself(built, tmp_path, home, monkeypatch, names_its_database):
    add_two_versions(built, tmp_path)
    with open_model("ads") as model:
        model.promote(2)
    before, copy = files(home), shutil.copytree(home, tmp_path / "home é copy")
    monkeypatch.setenv("CTRFLOW_HOME", str(copy))
    if names_its_database:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{copy}/mlflow.db")

    with open_model("ads") as model:
        deleted = model.bundle(2)
        assert model.rollback() == 1
        add_to_run("ads", 1, REPORT)
        log_run(operations_experiment("ads"), "monitor", REPORT)
        assert model.bundle(add_version(built, tmp_path, 3)).is_relative_to(copy)
    assert prune_versions("ads", newest=0, seconds=0, dry_run=False) == [2]
    prune_runs("ads", tmp_path)
    assert files(home) == before
    assert (deleted.is_relative_to(copy), deleted.exists()) == (True, False)
    assert len(list(copy.rglob("verdict.md"))) == 3


@pytest.mark.slow
def test_a_moved_home_works_in_ctrflow_and_in_mlflow(built, tmp_path, home, monkeypatch):
    add_two_versions(built, tmp_path)
    add_to_run("ads", 1, REPORT)
    for name in ("moved é", "moved again"):
        home = home.rename(tmp_path / name)
        monkeypatch.setenv("CTRFLOW_HOME", str(home))
        create_tables()  # all that `ctrflow up` does before it starts MLflow's UI
    store, rows = f"sqlite:///{home}/mlflow.db", click_log(5)
    with mlflow_server(tmp_path, "--backend-store-uri", store) as address:
        version = MlflowClient(store, store).get_model_version("ads", "1")
        assert (
            call(f"{address}/get-artifact?run_uuid={version.run_id}&path=gate/verdict.md")[1] == b"a report"
        )
        assert call(f"{address}/model-versions/get-artifact?name=ads&version=1&path=MLmodel")[0] == 200
    expected = ctrflow.load(built.bundle).predict(rows)
    np.testing.assert_array_equal(ctrflow.load("ads").predict(rows), expected)
    np.testing.assert_array_equal(
        mlflow.pyfunc.load_model(version.source).predict(rows.to_pandas()), expected
    )


def test_a_copy_gets_the_files_that_it_once_stored_in_the_original(built, tmp_path, home, monkeypatch):
    add_two_versions(built, tmp_path)
    copy = shutil.copytree(home, tmp_path / "copy", ignore=shutil.ignore_patterns("artifacts"))
    monkeypatch.setenv("CTRFLOW_HOME", str(copy))
    with open_model("ads") as model:
        shutil.rmtree(home)
        model.promote(2)  # which verifies its checksums
        assert model.bundle(2).is_relative_to(copy)


def test_a_copy_of_the_users_own_sqlite_store_deletes_no_file_of_the_original(
    built, tmp_path, home, monkeypatch
):
    create_registry()
    (project := tmp_path / "project").mkdir()
    store = f"sqlite:///{shutil.copy(home / 'mlflow.db', project)}"
    MlflowClient(store).create_experiment("ads", str(project / "mlruns" / "1"))
    MlflowClient(store).create_experiment(operations_experiment("ads"), str(project / "mlruns" / "2"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    add_two_versions(built, tmp_path)
    copy = shutil.copytree(project, tmp_path / "copy")
    for folder, left in ((copy, 2), (project, 1)):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        assert prune_versions("ads", newest=0, seconds=0, dry_run=False) == [2]
        prune_runs("ads", folder)
        assert len(list(project.rglob("MLmodel"))) == left
