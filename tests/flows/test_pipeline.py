"""The pipeline as users run it: real Prefect, MLflow, ONNX Runtime and, if installed, NVTabular."""

import asyncio
import json
import re
import signal
import sqlite3
from contextlib import closing

import mlflow
import numpy as np
import psutil
import pyarrow as pa
import pytest
from prefect.settings import temporary_settings
from sklearn.metrics import log_loss, roc_auc_score

import ctrflow
from ctrflow.cli import summary
from ctrflow.evaluation.gate.verdict import Verdict
from ctrflow.flows import embedded
from ctrflow.flows.api import find_all
from ctrflow.registry.client import connect, tracking_uri
from ctrflow.tasks.results import RunResult
from tests import forks, processes
from tests.features.fitting import needs_nvtabular
from tests.flows.project import newest_artifact
from tests.processes import call_prefect, free_port, wait_for
from tests.registry.versions import create_registry
from tests.synthetic import NVTABULAR_IF_INSTALLED, click_log, settings, write_log

LOG = click_log()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "my home [1]"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "my home [1]"


def flow_runs(server, config):
    newest = call_prefect(f"{server}/flow_runs/filter", {"sort": "EXPECTED_START_TIME_DESC"})
    return [entry for entry in newest if entry["parameters"].get("config") == str(config)]


@pytest.fixture
def configure(tmp_path):
    def write(log=LOG, **changes):
        write_log(tmp_path / "project", log)
        changes["features"] = NVTABULAR_IF_INSTALLED | changes.get("features", {})
        (tmp_path / "project/ads.yaml").write_text(json.dumps(settings(**changes)))
        return tmp_path / "project/ads.yaml"

    return write


def run(config):
    done = forks.ctrflow("run", config, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def status():
    return json.loads(forks.ctrflow("status", "ads", "--json").stdout)


@pytest.mark.filterwarnings("error:.*never awaited", "error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_a_models_life(configure, home, monkeypatch, prefect_url):
    weaker = {"features": {"multi_hot": {"tags": {"hash": 1}}}}  # it cannot tell the tags apart
    first, _ = run(path := configure(**weaker))
    assert (first["version"], first["promoted"]) == (1, True)
    assert first["rows"] == {"train": 3200, "validation": 400, "test": 400}

    second = ctrflow.run(configure())
    assert (second.version, second.promoted, second.champion) == (2, True, 2)
    labels, scores = LOG["clicked"][3600:], ctrflow.load("ads").predict(LOG[3600:])
    assert second.metrics.auc == pytest.approx(roc_auc_score(labels, scores))
    assert second.metrics.logloss == pytest.approx(log_loss(labels, scores), abs=1e-6)
    check_tracking(second, monkeypatch)
    check_report(second, prefect_url)
    np.testing.assert_array_equal(
        mlflow.pyfunc.load_model("models:/ads@champion").predict(LOG[3600:].to_pandas()), scores
    )

    async def as_in_a_notebook():
        return ctrflow.run(configure(**weaker, model={"type": "dcn"}))

    assert not (home / "prefect").exists()
    with temporary_settings({"api.url": None}):  # so this run starts its own server
        third = asyncio.run(as_in_a_notebook())
    assert (third.version, third.promoted, third.champion) == (3, False, 2)
    assert "Checks    failed: log loss; passed: rows, signal" in summary.of_run(third)
    assert status()["versions"][2]["reason"] == third.reason

    again, progress = run(configure(evaluation={"user": "user", "slices": ["city"]}))
    printed = summary.of_run(RunResult.model_validate(again))
    assert f"Per user  AUC {again['metrics']['user_auc']:.4f}" in printed
    assert "Gate      unchanged: version 2 is already the champion" in printed
    waiting = RunResult.model_validate(again | {"outcome": "waiting"})
    assert "Gate      passed, and waiting for approval: " in summary.of_run(waiting)
    assert '"city" has 4 slices. The weakest is ' in printed
    assert (again["version"], again["promoted"], again["bundle"]) == (2, False, str(second.bundle))
    assert (again["outcome"], again["challenger"]) == ("unchanged", None)
    assert (again["judged_before"], third.judged_before) == (True, False)
    repeated = third.model_copy(update={"judged_before": True})
    assert repeated.headline == "rejected (version 3, which is not new and was judged before)"
    assert "version 3 is not new, and was judged before" in summary.of_run(repeated)
    assert progress.count("reused") == 8  # all but the evaluation, which is added to the version's run
    with connect() as client:
        logged = client.get_run(client.get_model_version("ads", "2").run_id).data.metrics
    assert logged["test/user_auc"] == again["metrics"]["user_auc"]
    assert logged["slices/city/.null/rows"] == LOG["city"][3600:].null_count

    assert forks.ctrflow("rollback", "ads").returncode == 0
    after_rollback = ctrflow.run(configure(cache={"enabled": False}))  # the same weights, as version 4
    assert (after_rollback.promoted, after_rollback.champion) == (False, 1)
    assert after_rollback.reason.startswith("version 4 has the weights of version 2, which was withdrawn")
    assert forks.ctrflow("promote", "ads", 3).returncode == 0
    assert status()["champion"] == 3

    with sqlite3.connect(home / "prefect/prefect.db") as prefect:
        assert prefect.execute("SELECT state_name FROM flow_run").fetchall() == [("Rejected",)]
        assert prefect.execute("SELECT state_name FROM task_run").fetchall() == [("Completed",)] * 13
    runs = [(entry["state_name"], entry["parent_task_run_id"]) for entry in flow_runs(prefect_url, path)]
    assert sorted(runs) == [(name, None) for name in ("Promoted", "Promoted", "Rejected", "Unchanged")]


def check_report(result, server):
    artifact = newest_artifact(server, "gate-ads")
    with connect() as client:
        folder = client.get_run(client.get_model_version("ads", "2").run_id).info.artifact_uri
    title, _, rest = mlflow.artifacts.load_text(f"{folder}/gate/verdict.md").partition("\n")
    assert artifact["data"].startswith(title) and artifact["data"].endswith(rest)
    assert artifact["data"].startswith("# Gate: ads, version 2: promoted")
    assert (
        Verdict.model_validate(mlflow.artifacts.load_dict(f"{folder}/gate/verdict.json")).checks
        == result.checks
    )


def check_tracking(result, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    with connect() as client:
        run_id = client.get_model_version("ads", "2").run_id
        data = client.get_run(run_id).data
        assert (data.params["model.type"], data.params["train.batch_size"]) == ("dcn_v2", "128")
        assert (data.tags["ctrflow.embedding"], data.tags["ctrflow.reason"]) == ("numba", result.reason)
        assert len(data.tags["ctrflow.data_fingerprint"]) == 64
        assert data.metrics["test/auc"] == result.metrics.auc
        assert data.metrics["test/pr_auc"] == result.metrics.pr_auc
        assert len(client.get_metric_history(run_id, "test/auc")) == 1
        assert data.metrics["importance/tags"] > data.metrics["importance/city"]
        assert data.metrics["train/rows_per_second"] > 0
        (cache,) = result.cache
        assert data.tags["ctrflow.cache.tags"] == cache.verdict
        assert data.metrics["cache/tags/rows_saved"] == cache.rows_saved > 0.1
        assert data.metrics["cache/tags/speed"] == cache.timing.speed
        sizes, curve = (
            {point.step: point.value for point in client.get_metric_history(run_id, f"cache/tags/{name}")}
            for name in ("clusters_by_size", "rows_saved_by_budget_permille")
        )
        assert sizes == cache.cluster_sizes
        assert sorted(curve) == [125, 250, 500, 1000, 2000]
        assert curve[125] < curve[1000] == cache.rows_saved < curve[2000]
        assert [file.path for file in client.list_artifacts(run_id, "cache")] == [
            f"cache/cache-{cache.coder}.png"
        ]
        assert min(data.metrics["train/peak_memory_bytes"], data.metrics["calibration/scale"]) > 0
        assert data.metrics["gate/challenger_logloss"] < data.metrics["gate/champion_logloss"]
        assert [point.step for point in client.get_metric_history(run_id, "validation/logloss")] == list(
            range(25, 101, 25)
        )
        assert {file.path for file in client.list_artifacts(run_id, "plots")} == {
            f"plots/{name}.png"
            for name in ("roc", "precision-recall", "calibration", "importance", "learning-curves")
        }
        assert {file.path for file in client.list_artifacts(run_id, "profile")} == {
            "profile/profile.json",
            "profile/click-rate.png",
            "profile/columns-1.png",
        }
    assert mlflow.models.get_model_info("models:/ads/2").signature.inputs.input_names() == [
        "price",
        "user",
        "city",
        "tags",
    ]


@pytest.mark.slow
def test_a_killed_run_leaves_no_server_and_the_next_opens_its_records(configure, home, monkeypatch):
    # The runs get anywhere only if they reach their own Prefect servers past this dead proxy.
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    config = configure()

    def states(table):
        with closing(sqlite3.connect(home / "prefect/prefect.db")) as prefect:
            return {state for (state,) in prefect.execute(f"SELECT state_type FROM {table}")}

    process = forks.start(["run", config], config.with_name("killed")).process
    try:
        wait_for(lambda: list(home.glob("stages/split-*")))
        wait_for(lambda: "RUNNING" in states("task_run"))
        (server,) = psutil.Process(process.pid).children()
    finally:
        process.kill()
    wait_for(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
    assert states("flow_run") == {"CRASHED"}
    assert states("task_run") <= {"COMPLETED", "CRASHED"}  # the kill may fall between two tasks
    assert forks.ctrflow("status", "ads").returncode == 2

    assert "no champion to compare with" in processes.ctrflow("monitor", config).stdout


@needs_nvtabular
@pytest.mark.slow
def test_an_nvtabular_run_that_is_killed_leaves_no_model_and_the_next_resumes(
    configure, home, prefect_url, tmp_path, monkeypatch
):
    config = configure(features={"engine": "nvtabular"})
    for stage in ("features", "export"):  # each kill comes as the stage's draft is about to be published
        killed = forks.start(["run", config], tmp_path / stage, killed_at=f"/stages/{stage}-")
        assert killed.wait() == -signal.SIGKILL
        assert "features  with nvtabular" in killed.log
        assert list(home.glob(f"stages/{stage}-*")) == []
        assert forks.ctrflow("status", "ads").returncode == 2

    result, progress = run(config)
    assert (result["version"], result["promoted"]) == (1, True)
    reused = ["split", "features", "profile", "train", "cache", "scores"]  # the gate reuses the scores
    assert re.findall(r"(\w+) +reused", progress) == reused

    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "undisturbed"))
    resumed, undisturbed = (ctrflow.load(found["bundle"]).predict(LOG) for found in (result, run(config)[0]))
    np.testing.assert_array_equal(resumed, undisturbed)


@pytest.mark.slow
def test_a_task_that_a_kill_left_running_holds_up_no_later_run(prefect_url, monkeypatch):
    """Prefect gives its run time anew in each answer."""
    task = {"task_key": "killed", "dynamic_key": "0", "state": {"type": "RUNNING"}}
    assert call_prefect(f"{prefect_url}/task_runs/", task)["estimated_run_time"] > 0
    ask, asked = embedded.ask, []
    monkeypatch.setattr(embedded, "ask", lambda *arguments: asked.append(arguments) or ask(*arguments))
    embedded.wait_for_events(prefect_url)
    assert 2 <= len(asked) < 2 * embedded.STOP_SECONDS


def test_every_page_of_an_answer_is_read(prefect_url):
    names = [f"paged-{number}" for number in range(5)]
    for name in names:
        call_prefect(f"{prefect_url}/flows/", {"name": name})
    query = {"flows": {"name": {"any_": names}}, "sort": "NAME_ASC", "limit": 2}
    assert [flow["name"] for flow in find_all(prefect_url, "flows", query)] == names


@pytest.mark.slow
def test_a_prefect_server_that_does_not_answer_is_one_message(configure, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{free_port()}/api")
    done = processes.ctrflow("monitor", configure())
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 2)
    assert "ctrflow: Prefect's server failed: Failed to reach API" in done.stderr


def test_a_failing_stage_is_one_message_and_status_1(configure, prefect_url):
    done = forks.ctrflow("run", configure(name="wild", train={"embedding_learning_rate": 1e30}), "--json")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("ctrflow: Training diverged")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"path": "click.csv"}}, 'Did you mean "clicks.csv"?'),
        ({"features": {"dense": ["prise"]}}, 'clicks.csv has no column "prise". Did you mean "price"?'),
        ({"train": {"epoch": 3}}, 'Did you mean "epochs"?'),
        (
            {"log": LOG.set_column(5, "clicked", pa.array([0, 1] * 1999 + [1, 5]))},
            'row 4000, column clicked: "5"',
        ),
        ({"log": LOG[:12]}, "too few rows"),
        ({"log": LOG.sort_by("clicked")}, "of one class"),
    ],
)
def test_bad_input_is_one_line_and_status_2_before_anything_starts(configure, home, changes, message):
    done = processes.ctrflow("run", configure(**changes))
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line
    assert not home.exists()


@pytest.mark.slow
def test_a_prefect_server_and_a_calling_flow_are_honoured(configure, home, prefect_url):
    import prefect

    config = configure(name="nested", features={"engine": "polars"})
    create_registry()
    prefect.flow(lambda: ctrflow.run(config).version, name="nightly")()
    (ours,) = flow_runs(prefect_url, config)
    assert (ours["state_name"], bool(ours["parent_task_run_id"])) == ("Promoted", True)
    assert not (home / "prefect").exists()
