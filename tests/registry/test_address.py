"""Stores that ctrflow refuses, and the secrets in a store's address."""

import traceback

import pytest

import ctrflow
from ctrflow.registry.address import check_addresses, hide_secrets
from ctrflow.registry.client import create_tables
from tests.flows.project import Project
from tests.processes import free_port


@pytest.mark.parametrize("variable", ["MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"])
@pytest.mark.parametrize(
    "uri", ["databricks", "databricks://profile", "databricks-uc", "uc:http://127.0.0.1:1"]
)
def test_databricks_is_refused_before_any_call(variable, uri, monkeypatch):
    monkeypatch.setattr("ctrflow.registry.client.MlflowClient", lambda *_: pytest.fail("it connected"))
    monkeypatch.setenv(variable, uri)
    with pytest.raises(ctrflow.InputError, match=f"^{variable} names Databricks"):
        create_tables()


def test_databricks_is_refused_before_a_run_does_any_work(tmp_path, home, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    with pytest.raises(ctrflow.InputError, match="names Databricks"):
        ctrflow.run(Project(tmp_path / "project").config)
    assert not (home / "stages").exists()


@pytest.mark.parametrize(
    ("uri", "refusal"),
    [
        ("https://dbc-1.cloud.databricks.com", "names Databricks"),
        ("http://me:s3/cret@127.0.0.1:5000", "each / in it as %2F"),
        ("postgresql://me:s3@cret@127.0.0.1/mlflow", "each @ as %40"),
        ("postgresql://127.0.0.1:5432/mlflow?password=s3@cret", "each @ as %40"),
        ("http://127.0.0.1:5000/?token=s3cret", "has a query"),
        ("http://me:s3%2Fcret@127.0.0.1:5000/mlflow", None),
        ("http://me:s3@cret@127.0.0.1:5000", None),
        ("postgresql://me@server:s3/cret@127.0.0.1:5432/mlflow?sslmode=require", None),
        ("sqlite:////home/me@work/databricks/mlflow.db", None),
        ("databricks-runs", None),
    ],
)
def test_only_an_address_that_cannot_work_is_refused(uri, refusal, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    if not refusal:
        return check_addresses()
    with pytest.raises(ctrflow.InputError, match=refusal) as caught:
        check_addresses()
    assert "cret" not in str(caught.value)


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql+psycopg://127.0.0.1:{port}/mlflow?password=s3cret",
        "postgresql+psycopg://me:s3/cret@127.0.0.1:{port}/mlflow",
        "postgresql+psycopg://me:s3cret/mlflow",  # without its host, the password is taken for a port
        "postgresql+nodriver://me:s3/cret@127.0.0.1:{port}/mlflow",
        "postgres://me:s3/cret@127.0.0.1:{port}/mlflow",
        "postgres://127.0.0.1:{port}/mlflow?password=s3cret",
        "http://me:s3cret@127.0.0.1:{port}",
    ],
)
def test_no_failure_shows_the_password(uri, monkeypatch, capfd, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(port=free_port()))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(ctrflow.CtrflowError) as caught:
        ctrflow.load("ads")
    shown = "".join([*traceback.format_exception(caught.value), *capfd.readouterr(), caplog.text])
    assert "cret" not in shown.replace("secret", "")


def test_a_password_is_hidden_also_without_its_url(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:s3%21cret@db/mlflow")
    assert hide_secrets('"s3!cret" is no password of mlflow') == '"***" is no password of mlflow'
