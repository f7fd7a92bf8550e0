"""The life of a model with live features, through the commands and a server that follows its champion."""

import json
import time

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow.registry.client import tracking_uri
from ctrflow.registry.reference import locate
from tests import forks
from tests.news import DAYS, as_requests, configure, replayed_scores, write_day
from tests.processes import call, free_port, serving, wait_for
from tests.registry.versions import create_registry
from tests.serving.live.stores import running_valkey

pytestmark = pytest.mark.slow


def command(*words):
    done = forks.ctrflow(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_events_outlast_a_retrain_and_a_rollback(tmp_path, prefect_url, monkeypatch):
    config, later = tmp_path / "news.yaml", pa.concat_tables(DAYS[1:])
    configure(tmp_path, serving={"store": f"redis://127.0.0.1:{(port := free_port())}"})
    write_day(tmp_path, DAYS[0])
    create_registry()
    assert command("run", config)["promoted"]
    assert "cannot be used" in command("status", "news")["live"]["store_error"]

    with running_valkey(tmp_path, port), serving("news") as server:

        def assert_served(version):
            wait_for(lambda: call(f"{server.url}/health")[1]["version"] == str(version))
            found = call(f"{server.url}/invocations", {"dataframe_records": as_requests(later[-40:])})[1]
            expected = replayed_scores(locate(f"news/{version}").folder, later, tmp_path)[-40:]
            np.testing.assert_allclose(found["predictions"], expected, atol=1e-5)

        assert call(f"{server.url}/events", {"dataframe_records": later.to_pylist()})[0] == 200
        assert_served(1)
        age = time.time() - later["shown_at"][-1].as_py()
        assert command("status", "news")["live"]["age_seconds"] == pytest.approx(age, abs=60)

        write_day(tmp_path, DAYS[1])
        drift = command("monitor", config)["drift"]
        assert drift["auc"]["value"] > 0.7  # a stale state would give about 0.5
        assert not any("(" in finding["column"] for finding in drift["findings"])
        assert command("ingest", config)["rows"] == len(DAYS[1])
        retrained = command("retrain", config)
        assert (retrained["continues"], retrained["promoted"]) == (1, True)
        assert_served(2)
        assert forks.ctrflow("rollback", "news").returncode == 0
        assert_served(1)

    command("score", config, tmp_path / "replayed.parquet", "-o", tmp_path / "scores.parquet", "--replay")
    expected = replayed_scores(locate("news").folder, later, tmp_path)
    np.testing.assert_allclose(pq.read_table(tmp_path / "scores.parquet")["score"], expected, atol=1e-6)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    frame = later[:4].drop_columns(["request", "clicked"]).to_pandas()
    np.testing.assert_allclose(
        mlflow.pyfunc.load_model("models:/news@champion").predict(frame), expected[:4], atol=1e-6
    )


def test_the_stores_password_is_stored_nowhere(tmp_path, prefect_url, server_home, home):
    configure(
        tmp_path, serving={"store": f"redis://:hunter2-secret@127.0.0.1:{free_port()}"}, train={"epochs": 1}
    )
    write_day(tmp_path, DAYS[0])
    create_registry()
    command("run", tmp_path / "news.yaml")
    files = [file for folder in (home, server_home) for file in folder.rglob("*") if file.is_file()]
    assert any(b"redis://127.0.0.1" in file.read_bytes() for file in files)
    assert [file for file in files if b"hunter2-secret" in file.read_bytes()] == []
