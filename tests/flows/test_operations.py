"""The flows that keep a model fresh, from the command line, with real Prefect and MLflow."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import ctrflow
from ctrflow.cli import summary
from ctrflow.registry.client import connect
from ctrflow.registry.versions import open_model
from ctrflow.stages import using_stages
from ctrflow.tasks.aliases import promote_by_hand, roll_back_by_hand
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.results import CleanResult, RunResult, ScoreResult
from ctrflow.tasks.retraining import find_new_data
from tests.flows.project import DAY, Project, events, newest_artifact, versions
from tests.processes import call, call_prefect, serving, wait_for
from tests.synthetic import click_log


@pytest.fixture
def project(tmp_path, prefect_url):
    (project := Project(tmp_path / "project")).add_day(0)
    return project


def runs(experiment):
    with connect() as client:
        return client.search_runs(
            [client.get_experiment_by_name(experiment).experiment_id], order_by=["start_time"]
        )


@pytest.mark.slow
def test_retraining_day_by_day(project, prefect_url):
    first = project.run("retrain")
    assert (first["version"], first["promoted"], first["continues"]) == (1, True, None)
    idle = project.run("retrain")
    assert (idle["version"], idle["promoted"], idle["reason"]) == (1, False, "no new data since the champion")
    assert (idle["rows"]["train"], idle["metrics"]["auc"]) == (0, first["metrics"]["auc"])
    assert newest_artifact(prefect_url, "retrain-ads")["description"].endswith(": nothing to do")

    copy = project.add_day(1, click_log(DAY))
    assert find_new_data.fn(Pipeline.open(project.config)).reason == (
        f"no new data since the champion; {copy} has the same bytes as {copy.with_name('day-0.csv')}"
    )

    project.add_day(1)
    project.configure(promotion={"min_auc": 0.99})
    rejected = project.run("retrain")
    assert (rejected["outcome"], rejected["continues"], sum(rejected["rows"].values())) == (
        "rejected",
        1,
        800 + DAY,
    )
    assert newest_artifact(prefect_url, "retrain-ads")["description"].endswith(": rejected, version 2")

    project.add_day(2)
    project.configure(promotion={"approval": "manual"})
    waiting = project.run("retrain")
    assert (waiting["outcome"], waiting["continues"], sum(waiting["rows"].values())) == (
        "waiting",
        1,
        800 + 2 * DAY,
    )
    report = newest_artifact(prefect_url, "retrain-ads")
    assert "ctrflow promote ads 3" in report["data"]  # nothing is deployed, so there is no form to link to
    assert project.run("retrain")["judged_before"]  # as a schedule's next tick does
    assert promote_by_hand("ads", None, False).version == 3
    with pytest.raises(ctrflow.InputError, match="waits for approval, so name one"):
        promote_by_hand("ads", None, False)

    run = runs("ads")[-1]
    assert report["data"].startswith("# retrain: ads, version 3: waiting")
    assert f"/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}?" in report["data"]
    assert f"| test/auc | {waiting['metrics']['auc']:.4g} |" in report["data"]
    tags = run.data.tags
    assert (
        f"({prefect_url.removesuffix('/api')}/v2/runs/flow-run/{report['flow_run_id']})"
        in tags["mlflow.note.content"]
    )
    assert (run.info.run_name, tags["ctrflow.continues"], tags["mlflow.source.name"]) == (
        "version 3: live",
        "1",
        str(project.config),
    )
    assert {len(tags[f"ctrflow.{key}"]) for key in ("data_fingerprint", "config", "code")} == {64}
    query = {"logs": {"flow_run_id": {"any_": [report["flow_run_id"]]}}}
    assert "from version 1, with 2 new files" in str(call_prefect(f"{prefect_url}/logs/filter", query))

    project.add_day(3, click_log(50, start=3 * DAY))
    project.configure(model={"embedding_dim": 4})
    anew = project.start("retrain")
    assert (anew.result()["continues"], sum(anew.result()["rows"].values())) == (None, 3 * DAY + 50)
    assert "from scratch, on all files, since the config's model changed" in anew.log
    assert [event["payload"]["version"] for event in events(prefect_url, "ctrflow.approval")] == [3]


@pytest.mark.slow
def test_monitoring_new_data_and_then_the_request_log_with_late_labels(project, prefect_url, tmp_path):
    assert project.run("monitor")["reason"] == "there is no champion to compare with"
    project.run("run")
    assert project.run("monitor")["drift"] is None
    project.add_day(1)
    calm = project.run("monitor")
    assert (calm["drifted"], calm["drift"]["rows"], calm["drift"]["auc"]["rows"]) == (False, DAY, DAY)
    assert calm["reason"].startswith("in 4,000 rows")

    assert events(prefect_url, "ctrflow.drift") == []
    log = click_log(seed=2)
    project.add_day(
        2, log.set_column(1, "user", pa.array(log["user"].to_numpy() + 20)).drop_columns("clicked")
    )
    project.configure(monitor={"rows": DAY})
    assert 'the unknown ids of "user" moved by' in project.run("monitor")["reason"]
    assert (
        wait_for(lambda: events(prefect_url, "ctrflow.drift"))[0]["resource"]["prefect.resource.id"]
        == "ctrflow.model.ads"
    )
    assert "| user | unknown ids | drift |" in newest_artifact(prefect_url, "monitor-ads")["data"]
    assert runs("ads operations")[-1].data.metrics["distance/unknown ids"] == pytest.approx(0.5, abs=0.02)

    project.configure(monitor={"request_log": "requests", "labels": "labels"})
    assert "there is no file in requests yet" in project.run("monitor")["reason"]
    with serving("ads", "--request-log", project.folder / "requests") as server:
        for number in range(20):
            body = {"dataframe_records": log[100 * number : 100 * number + 100].to_pylist()}
            call(f"{server.url}/invocations", body, {"X-Request-Id": f"r{number}"})
    unlabelled = project.run("monitor")
    assert (unlabelled["drifted"], unlabelled["drift"]["rows"], unlabelled["drift"]["auc"]) == (
        False,
        2000,
        None,
    )
    assert "AUC is not checked: labels has too few" in unlabelled["reason"]
    (project.folder / "labels").mkdir()
    keys = {"ctrflow_request_id": [f"r{n // 100}" for n in range(1500)], "ctrflow_row": np.arange(1500) % 100}
    for clicked, is_drift in ((log["clicked"][:1500], False), (log["clicked"][1500:3000], True)):
        pyarrow.csv.write_csv(pa.table(keys | {"clicked": clicked}), project.folder / "labels" / "a.csv")
        found = project.run("monitor")
        assert (found["drifted"], "AUC fell" in found["reason"], found["drift"]["auc"]["rows"]) == (
            is_drift,
            is_drift,
            1500,
        )


@pytest.mark.slow
def test_tuning_goes_on_after_a_kill_and_retrains_keep_its_choices(project, home):
    space = {"train.learning_rate": {"low": 1e-5, "high": 0.05, "log": True}, "model.hidden": [[8], [16, 8]]}
    too_slow = {"learning_rate": 1e-5, "embedding_learning_rate": 1e-5, "epochs": 5}
    project.configure(train=too_slow, tune={"trials": 8, "space": space})
    assert project.start("tune", killed_at="tune      trial 2").wait() == -9
    command = project.start("tune")
    tuned = command.result()
    assert (tuned["promoted"], command.log.count("rows in batches of")) == (True, 5)
    assert tuned["tuned"]["train.learning_rate"] > 1e-4
    assert len(list(home.glob("stages/train-*"))) == 2  # the first trial's, and the best

    (parent,) = (run for run in runs("ads") if run.info.run_name == "tune" and run.info.status == "FINISHED")
    trials = [run for run in runs("ads") if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert (len(trials), {run.data.tags["ctrflow.trial"] for run in trials}) == (8, {"complete", "pruned"})
    best = max(trials, key=lambda run: run.data.metrics["best/validation_auc"])
    assert (
        best.data.params == parent.data.params == {key: str(value) for key, value in tuned["tuned"].items()}
    )
    assert runs("ads")[-1].data.params["model.hidden"] == best.data.params["model.hidden"]

    project.add_day(1)
    project.configure(model={"hidden": tuned["tuned"]["model.hidden"]})  # as the docs advise
    retrained = project.run("retrain")
    assert (retrained["continues"], retrained["tuned"]) == (1, tuned["tuned"])


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"train.learning_rat": [1]}, 'Did you mean "train.learning_rate"?'),
        ({"model.dropout": {"low": 0, "high": 1.5}}, "tune.space: model.dropout: this should be less than 1"),
        ({"train.epochs": {"low": 3}}, "give a list of values, or a range"),
    ],
)
def test_a_bad_search_space_is_refused_at_once(tmp_path, space, message):
    (project := Project(tmp_path / "project", tune={"space": space})).add_day(0)
    command = project.start("tune")
    assert (command.wait(), message in command.log, "starting" in command.log) == (2, True, False)


@pytest.mark.slow
def test_refreshing_and_retraining_after_a_change_of_the_cache_was_undone(project):
    def configure(**cache):
        project.configure(cache={"enabled": True} | cache, model={"embedding_dim": 64})

    configure()
    project.run("run")
    configure(gpu_percents=[0.1, 100])
    second = RunResult.model_validate(project.run("run"))
    lines = [line for line in summary.of_run(second).splitlines() if "on the GPU" in line]
    assert (second.version, second.promoted, len(lines)) == (2, True, 2)
    assert "with 0.1% on the GPU, the cache is off, since its maps alone need" in lines[0]
    assert f"take {second.host_reads[1].reads_with:,} reads from host memory with the cache" in lines[1]
    assert project.run("refresh-cache")["version"] == 3
    reason = project.run("refresh-cache")["reason"]
    assert "reads from host memory in total with 0.1% and 100% on the GPU" in reason
    assert "a refresh must save 1% of these reads" in reason

    # From now on, tags come in other company.
    company = np.random.default_rng(0).choice(["t0|t5|t7|t10", "t1|t2|t6|t11", "t3|t4|t8|t9"], DAY)
    project.add_day(1, click_log(DAY, seed=1, start=DAY).set_column(4, "tags", pa.array(company)))
    configure()
    refreshed = project.run("refresh-cache")
    assert (refreshed["version"], refreshed["promoted"]) == (4, True)
    assert "the champion's clusters for 100% on the GPU are dropped" in refreshed["reason"]

    promote_by_hand("ads", 3, False)
    repeated = project.run("refresh-cache")
    assert (repeated["version"], versions()) == (3, ([1, 2, 3, 4], 3))
    assert "the result is version 4, which was withdrawn" in repeated["reason"]
    configure(budget=2)
    assert (project.run("refresh-cache")["promoted"], versions()[1]) == (True, 5)

    project.add_day(2)
    retrained = project.run("retrain")
    assert retrained["continues"] == 5 and retrained["checks"], retrained["reason"]  # the gate judged it


@pytest.mark.slow
def test_a_refresh_says_that_the_cache_is_off(project):
    project.configure(cache={"enabled": False})
    project.run("run")
    assert project.run("refresh-cache")["reason"].endswith("off in both counts: cache.enabled is false")
    project.configure(cache={"budget": 0})
    assert project.run("refresh-cache")["reason"].endswith("tags is off: no sum was stored")


@pytest.mark.slow
def test_scoring_refreshing_the_cache_and_cleaning(project, home, tmp_path):
    project.configure(cache={"enabled": True}, serving={"tables": "int8"})
    project.run("run")
    day = project.add_day(1)
    project.run("retrain")
    log, out = pyarrow.csv.read_csv(day), tmp_path / "out" / f"{datetime.now(UTC):%Y-%m-%d}.parquet"
    scored = project.run("score", day, "-o", tmp_path / "out/{date}.parquet", "--keep", "user,time")
    table, scores = pq.read_table(out), ctrflow.load("ads").predict(log)
    assert (scored["version"], scored["rows"], table.column_names) == (
        2,
        DAY,
        ["score", "file", "row", "user", "time"],
    )
    np.testing.assert_array_equal(table["score"], scores)
    assert summary.of_result(ScoreResult.model_validate(scored)).splitlines()[1:] == [
        f"ads: done (version 2). 4,000 rows were scored from 1 file into {out}.",
        f"The mean score is {scores.mean(dtype=float):.4g}.",
    ]
    assert table.slice(DAY - 1).to_pylist()[0] | {"score": 0} == {
        "score": 0, "file": str(day), "row": DAY, "user": str(log["user"][-1]), "time": str(2 * DAY - 1)
    }  # fmt: skip
    (bad := tmp_path / "bad.csv").write_text(day.read_text() + "1,2,Oslo,12 EUR,t1,0\n")
    failed = project.start("score", bad, "-o", out)
    assert (failed.wait(), "row 4001, column price" in failed.log) == (2, True)
    assert (pq.read_table(out).num_rows, list(out.parent.iterdir())) == (DAY, [out])

    # From now on, tags come in other company.
    company = np.random.default_rng(0).choice(["t0|t5|t7|t10", "t1|t2|t6|t11", "t3|t4|t8|t9"], 4 * DAY)
    project.add_day(2, click_log(4 * DAY, start=2 * DAY).set_column(4, "tags", pa.array(company)))
    refreshed = project.run("refresh-cache")
    assert (refreshed["version"], refreshed["promoted"]) == (3, True)
    assert refreshed["reads_after"] < 0.8 * refreshed["reads_before"]
    np.testing.assert_allclose(ctrflow.load("ads").predict(log), scores, atol=1e-6)
    assert project.run("refresh-cache")["promoted"] is False
    with open_model("ads") as model:
        assert (model.handover(3) / "ledger.json").read_bytes() == (
            model.handover(2) / "ledger.json"
        ).read_bytes()

    stages = set(home.glob("stages/[!.]*"))
    idle = CleanResult.model_validate(project.run("clean"))
    assert (idle.freed_bytes, summary.of_result(idle)) == (0, "\nads: done. There is nothing to delete.")
    (logged := project.folder / "requests/2020-01-01").mkdir(parents=True)
    for name in ("120000-0123456789ab.parquet", "mine.parquet"):
        (logged / name).touch()
    project.configure(
        clean={"after": "0.001s", "versions": 0, "request_log": "0.001s"}, monitor={"request_log": "requests"}
    )
    trial = project.run("clean", "--dry-run")
    assert trial["versions"] == [2]
    assert trial["reason"].startswith(f"would delete version 2, and {trial['freed_bytes'] / 1e6:.1f} MB of")
    with using_stages():
        assert "a run is using them" in project.run("clean")["reason"]
    assert (set(home.glob("stages/[!.]*")), versions()) == (stages, ([1, 2, 3], 3))
    assert (project.run("clean")["freed_bytes"] > 0, versions()) == (True, ([1, 3], 3))
    assert (list(home.glob("stages/*")), [file.name for file in logged.iterdir()]) == ([], ["mine.parquet"])
    assert len(list(home.glob("artifacts/ads/*/artifacts/model"))) == 2
    assert roll_back_by_hand("ads", False).version == 1  # past the twin of the champion
    assert len(ctrflow.load("ads").predict(log)) == DAY
