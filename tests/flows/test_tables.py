"""The commands on a Delta Lake table, an Iceberg table and PostgreSQL."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from mlflow import MlflowClient

from ctrflow.registry.address import tracking_uri
from tests import forks
from tests.flows.project import DAY, Project
from tests.synthetic import click_log
from tests.tables import PASSWORD, new_table

pytestmark = pytest.mark.slow
FLAGS = {
    "delta": ["logs"],
    "iceberg": ["web.logs", "--catalog", "lake"],
    "postgres": ["${WAREHOUSE_URL}", "--query", "select * from logs order by time"],
}


def day(number):
    log = click_log(DAY, seed=number, start=1_700_000_000 + number * DAY)
    return log.append_column("row", pa.array(number * DAY + np.arange(DAY)))


@pytest.mark.parametrize("kind", FLAGS)
def test_every_command_reads_a_table(kind, prefect_url, server_home, tmp_path, monkeypatch, request):
    project = Project(tmp_path)
    table = new_table(kind, tmp_path, monkeypatch, request)
    project.configure(data={"path": None, **table.location}, score=table.location, train={"epochs": 2})
    table.append(day(0)[:3000])
    table.append(day(0)[3000:])
    flags = [tmp_path / "logs"] if kind == "delta" else FLAGS[kind]

    drafted = forks.ctrflow("init", *flags, "--label", "clicked")
    assert "Warning" not in drafted.stderr
    assert yaml.safe_load(drafted.stdout)["data"].keys() >= {*table.location, "time"}
    assert project.run("run")["promoted"]
    table.compact()
    assert project.run("retrain")["reason"] == "no new data since the champion"

    table.flip(range(30))
    table.delete(range(3900, 4000))
    table.append(day(1))
    assert "in 4,700 rows" in project.run("monitor")["reason"]
    second = project.run("retrain")
    assert (second["continues"], second["rows"]["train"]) == (1, 0.8 * (700 + DAY) + 30)
    if kind != "postgres":
        client = MlflowClient(tracking_uri())
        tags = client.get_run(client.get_model_version("ads", "2").run_id).data.tags
        assert tags["ctrflow.data_snapshots"].endswith(f"logs at {table.version()}")

    assert project.run("score", "-o", tmp_path / "scores.parquet")["rows"] == 2 * DAY - 100
    predicted = np.array(forks.ctrflow("predict", "ads", *flags).stdout.split()[1:], float)
    scores = pq.read_table(tmp_path / "scores.parquet")["score"]
    np.testing.assert_allclose(np.sort(predicted), np.sort(scores), atol=1e-6)

    table.flip(range(5000, 5010))
    assert project.run("retrain")["rows"]["train"] == 0.8 * (2 * DAY - 100)  # corrections alone: from scratch
    if kind == "postgres":
        sql = table.location["sql"] | {"query": "select * from logs where time > 0"}
        project.configure(data={"path": None, "sql": sql}, train={"epochs": 2})
        table.append(day(2))
        assert project.run("retrain")["continues"] is None
        secret = os.environ["WAREHOUSE_URL"].split(":")[2].partition("@")[0]
        written = [path for root in (tmp_path, server_home) for path in root.rglob("*") if path.is_file()]
        assert len(written) > 50
        for path in written:
            assert not any(form.encode() in path.read_bytes() for form in (secret, PASSWORD)), path
