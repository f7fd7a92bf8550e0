"""A team's work on the services of infra/compose.yaml, which team.py starts without containers."""

import io
import shutil
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import pyarrow.parquet as pq
import pytest
from prefect.settings import temporary_settings

import ctrflow
from ctrflow.data.sources.urls import without_secrets
from ctrflow.flows.api import find_all
from ctrflow.serving.live.store import STORE, StoreDown, open_store
from ctrflow.serving.live.valkey import ValkeyStore
from ctrflow.serving.observability.traffic_history import TrafficHistory
from tests.infra.files import INFRA, SECRETS
from tests.infra.team import LOGIN, TOKEN, Team
from tests.processes import call, call_prefect, is_listening, program, wait_for
from tests.processes import ctrflow as run_command
from tests.serving.live.stores import is_answering
from tests.synthetic import click_log


def test_the_teams_valkey_asks_for_the_token_and_keeps_events_through_a_kill(tmp_path, monkeypatch):
    program("valkey-server")
    with ExitStack() as stack:
        team = Team(tmp_path, stack)
        monkeypatch.setenv(STORE, url := team.environment("server")[STORE])
        for starts in (1, 2):
            team.start("valkey")
            wait_for(lambda: is_answering(open_store("ads", None)))
            open_store("ads", None).append(b"event", 0)
            assert len(open_store("ads", None).read(0)) == starts
            with pytest.raises(StoreDown, match=f"with the password, in {STORE}"):
                ValkeyStore(without_secrets(url), "ads").marks()
            team.stop("valkey")


@pytest.mark.slow
def test_a_delta_table_in_the_teams_store(tmp_path, monkeypatch):
    from deltalake import DeltaTable, write_deltalake

    with ExitStack() as stack:
        team = Team(tmp_path, stack)
        team.start_store()
        team.wait_for_buckets()
        for key, value in team.environment("worker").items():
            if key.startswith("AWS_"):
                monkeypatch.setenv(key, value)
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        write_deltalake(url := "s3://logs/table", click_log(1000), partition_by=["city"])
        DeltaTable(url).delete("time < 100")
        drafted = run_command("init", url, "--label", "clicked")
        assert "Drafted from all 900 rows" in drafted.stdout, drafted.stderr


@pytest.mark.slow
def test_a_team_trains_retrains_scores_and_serves_through_postgresql_and_s3(team, monkeypatch):
    team.start_backends("prefect", "mlflow")
    store = team.s3()
    with (team.pipelines / "ads.yaml").open("a") as config:
        config.write("promotion: {margin: 8%}\nclean: {after: 1s, versions: 0}\nmodel: {embedding_dim: 8}\n")
    create = f"http://127.0.0.1:{team.ports['mlflow']}/api/2.0/mlflow/registered-models/create"
    assert call(create, {"name": "a stranger's"})[0] == 401
    assert team.start("deploy").wait() == 0
    deployed = team.deployments()
    with temporary_settings({"api.auth_string": f"admin:{SECRETS['PREFECT_PASSWORD']}"}):
        assert len(find_all(team.api, "deployments", {})) == 9  # as `ctrflow up` asks a team's server
    team.pause_schedules()
    monkeypatch.setenv("PREFECT_WORKER_QUERY_SECONDS", "1")
    team.start("worker")
    team.start("server", after=["--workers=1"])
    server = f"http://127.0.0.1:{team.ports['server']}"

    def wait_until_served(version):
        wait_for(lambda: is_listening(team.ports["server"]))
        wait_for(lambda: call(f"{server}/health")[1].get("version") == str(version))

    for day in range(2):
        pq.write_table(log := click_log(seed=day, start=4000 * day), file := io.BytesIO())
        store.pipe(f"logs/ads/day-{day}.parquet", file.getvalue())
        report = team.run("retrain")
        assert report.startswith(f"# retrain: ads, version {day + 1}: promoted")
        wait_until_served(day + 1)
        for stages in (
            team.folder / "worker/stages",
            team.folder / "worker/downloads",
        ):  # as on another worker
            shutil.rmtree(stages, ignore_errors=True)
    assert "| rows/train | 3,840 |" in report
    assert len(store.glob("models/**/handover/ledger.json")) == 2

    team.run("score", data="s3://logs/ads/day-1.parquet", output="s3://logs/scores/a.parquet")
    scores = pq.read_table(io.BytesIO(store.cat("logs/scores/a.parquet")))["score"]
    answer = call(f"{server}/invocations", {"dataframe_records": log[:50].to_pylist()}, TOKEN)[1]
    np.testing.assert_allclose(answer["predictions"], scores[:50], atol=1e-6)

    # The monitor finds the refused requests in the one folder that it shares with the server.
    assert {call(f"{server}/invocations", {"inputs": {"price": [1]}}, TOKEN)[0] for _ in range(20)} == {400}
    wait_for(lambda: TrafficHistory("ads", team.folder / "traffic").summary(time.time() - 3600).errors == 20)
    assert "errors" in team.run("monitor").splitlines()[0]
    page = call(f"{server}/", None, TOKEN)[1].decode()
    assert all(f'href="http://127.0.0.1:{team.ports[name]}/' in page for name in ("prefect", "mlflow"))

    team.run("rollback")
    assert "Deleted version 2," in team.run("clean")
    assert len(store.glob("models/**/manifest.json")) == 1
    wait_until_served(1)

    # prefect.yaml describes the same deployments.
    (file := team.pipelines / "prefect.yaml").write_text(team.local((INFRA / "prefect.yaml").read_text()))
    command = ["prefect", "--no-prompt", "deploy", "--all", "--prefect-file", file]
    subprocess.run(command, env=team.environment("deploy") | {"MODEL": "ads"}, cwd=team.pipelines, check=True)
    for ours, theirs in zip(sorted(deployed.items()), sorted(team.deployments().items()), strict=True):
        assert ours == theirs
    assert {d["version"] for d in call_prefect(f"{team.api}/deployments/filter", {}, LOGIN)}.isdisjoint(
        [ctrflow.__version__]
    )

    written = [team.sql("pg_dump", database) for database in ("prefect", "mlflow")]
    written += [log.read_text() for log in team.folder.glob("*.log")]
    written += [store.cat(name).decode(errors="ignore") for name in store.find("models")]
    assert "s3://logs/ads/" in written[1]
    for name, secret in SECRETS.items():
        assert name == "AWS_ACCESS_KEY_ID" or not any(secret in text for text in written), name
