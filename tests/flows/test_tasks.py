"""A pipeline with several labels and a vector, through the real commands."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.registry.client import connect
from ctrflow.registry.versions import open_model
from tests.flows.project import Project
from tests.processes import call, serving
from tests.videos import LABELS, OUTPUTS, video_log, write_project


def test_it_is_trained_retrained_scored_served_and_monitored(prefect_url, tmp_path):
    project, days = Project(tmp_path), [video_log(8000, seed=day, start=8000 * day) for day in range(3)]
    sections = {
        "promotion": {"margin": "5%"},
        "retrain": {"settle": "0.01s"},
        "monitor": {"request_log": "requests", "labels": "labels"},
    }
    project.config.write_text(json.dumps(write_project(tmp_path, days[0], **sections)))
    first = project.run("run")
    assert (first["outcome"], list(first["tasks"])) == ("promoted", LABELS)
    assert first["tasks"]["clicked"] == first["metrics"]

    pq.write_table(days[1], tmp_path / "logs/day-1.parquet")
    second = project.run("retrain")
    assert (second["outcome"], second["continues"]) == ("promoted", 1)
    with open_model("ads") as model, connect() as client:
        assert set(model.version(2).other_decays) == set(LABELS[1:])
        metrics = client.get_run(model.version(2).run_id).data.metrics
    assert metrics["tasks/liked/auc"] == second["tasks"]["liked"]["auc"]
    assert "gate/tasks/liked/upper_bound" in metrics

    project.run("score", tmp_path / "logs/day-1.parquet", "-o", tmp_path / "scores.parquet")
    assert pq.read_table(tmp_path / "scores.parquet").column_names == [*OUTPUTS, "file", "row"]

    rows = days[2][:3000]
    with serving("ads", "--request-log", tmp_path / "requests") as server:
        call(f"{server.url}/invocations", {"inputs": rows.to_pydict()}, {"X-Request-Id": "all"})
    (tmp_path / "labels").mkdir()
    keys = {"ctrflow_request_id": ["all"] * len(rows), "ctrflow_row": range(len(rows))}
    pq.write_table(pa.table(keys | {"clicked": rows["clicked"]}), tmp_path / "labels/clicks.parquet")
    pq.write_table(pa.table(keys | {"liked": rows["liked"][::-1]}), tmp_path / "labels/likes.parquet")
    findings = project.run("monitor")["drift"]["findings"]
    assert [(found["column"], found["kind"]) for found in findings if found["is_drift"]] == [("liked", "AUC")]
