import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pyarrow.csv
import pytest

import ctrflow
from ctrflow.registry.reference import locate
from ctrflow.registry.snapshot import take_snapshot
from ctrflow.registry.versions import CHALLENGER, CHAMPION, open_model
from tests.registry.versions import add_version
from tests.synthetic import click_log

HEAVY = {"dask", "matplotlib", "mlflow", "polars", "prefect", "sqlalchemy", "torch"}


@pytest.fixture
def model(built, tmp_path):
    for number in (1, 2, 3, 4):
        add_version(built, tmp_path, number)
    with open_model("ads") as model:
        assert model.settle(1, None, CHAMPION, "first")
        yield model


def answers(model):
    versions = model.versions()
    return (
        [model.alias(alias) for alias in (CHAMPION, CHALLENGER, "audit")],
        versions,
        model.moves(),
        [(model.version(v.version), model.bundle(v.version), model.live(v.version)) for v in versions],
    )


def test_a_snapshot_gives_what_mlflow_gives_after_each_change(model):
    client, seen = model._client, []
    client.create_registered_model("other")
    client.create_model_version("other", "s3://bucket/model", tags={"ctrflow.auc": "0.1"})
    for change in (
        lambda: model.settle(2, 1, CHAMPION, "better", 0.01, {"liked": 0.02}),
        lambda: model.settle(3, 2, CHALLENGER, "waits"),
        model.rollback,
        lambda: client.set_registered_model_alias("ads", "audit", "4"),
        lambda: client.set_model_version_tag("ads", "1", "ctrflow.reason", "edited in the UI"),
        lambda: client.delete_model_version("ads", "4"),
        lambda: (client.delete_registered_model_alias("ads", CHAMPION), locate("ads/1")),
    ):
        change()
        found = answers(take_snapshot("ads"))
        assert found == answers(model) and found not in seen
        seen.append(found)
    with pytest.raises(ctrflow.InputError, match="ads has no version 4"):
        take_snapshot("ads").bundle(4)


def test_mlflow_answers_whatever_is_not_plain(model, home, tmp_path, monkeypatch):
    assert take_snapshot("ads") and not take_snapshot("ADS")
    for name, value in {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/other.db",
        "MLFLOW_REGISTRY_URI": f"sqlite:///{tmp_path}/other.db",
        "MLFLOW_ENABLE_WORKSPACES": "true",
        "CTRFLOW_HOME": str(shutil.copytree(home, tmp_path / "copy")),
    }.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert not take_snapshot("ads"), name

    model._client.set_registered_model_alias("ads", CHAMPION, "2")
    assert not take_snapshot("ads")
    assert (locate("ads").version, take_snapshot("ads").alias()) == (2, 2)

    remote = model._client.create_model_version("ads", "s3://bucket/model")
    assert not take_snapshot("ads")
    model._client.delete_model_version("ads", remote.version)
    assert take_snapshot("ads")

    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        database.execute("ALTER TABLE model_versions ADD COLUMN is_archived BOOLEAN")
    assert not take_snapshot("ads") and locate("ads").version == 2


def test_status_and_predict_import_no_heavy_package(model, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "ctrflow", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "ctrflow.registry.reference" in imported and not imported & HEAVY
        return done.stdout

    listed = [version.model_dump(mode="json") for version in model.versions()]
    assert json.loads(run("status", "ads", "--json"))["versions"] == listed
    pyarrow.csv.write_csv(click_log(30), rows := tmp_path / "rows.csv")
    assert run("predict", "ads", rows) == run("predict", model.bundle(1), rows)
