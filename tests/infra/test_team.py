"""The services of infra/compose.yaml as local processes: its own commands and variables, with each
container's address put on loopback. PostgreSQL and SeaweedFS are real, and no two services share a folder.
"""

import base64
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from prefect.settings import temporary_settings

import ctrflow
from ctrflow.data.sources.urls import without_secrets
from ctrflow.flows.api import find_all
from ctrflow.serving.live.store import STORE, StoreDown, open_store
from ctrflow.serving.live.valkey import ValkeyStore
from tests.infra.files import INFRA, SECRETS, compose
from tests.processes import call, call_prefect, free_port, is_listening, program, wait_for
from tests.processes import ctrflow as run_command
from tests.serving.live.stores import is_answering
from tests.synthetic import click_log
from tests.tables import postgres_server

PORTS = {"postgres": 5432, "s3": 8333, "prefect": 4200, "mlflow": 5000, "server": 8000, "valkey": 6379}
LOGIN = {
    "Authorization": "Basic " + base64.b64encode(f"admin:{SECRETS['PREFECT_PASSWORD']}".encode()).decode()
}


class Team:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._services = folder, stack, compose()
        self.ports = {name: free_port() for name in PORTS}
        self.pipelines = shutil.copytree(INFRA / "pipelines", folder / "pipelines")
        self.api = f"http://127.0.0.1:{self.ports['prefect']}/api"

    def local(self, text):
        ports = {str(port): self.ports[name] for name, port in PORTS.items()}
        text = re.sub(rf"\b({'|'.join(PORTS)})(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(ports)})\b", lambda port: str(ports[port[0]]), text)
        text = text.replace("/etc/", f"{INFRA}/").replace("$$", "$")
        return text.replace("/pipelines", str(self.pipelines)).replace("=/data", "=.")

    def environment(self, service):
        (own := self.folder / service).mkdir(exist_ok=True)
        image = {
            "HOME": str(own),
            "CTRFLOW_HOME": str(own),
            "PREFECT_UI_ENABLED": "false",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        image["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return (
            os.environ | image | {k: self.local(v) for k, v in self._services[service]["environment"].items()}
        )

    def start(self, service, before=(), after=()):
        command = [*before, *map(self.local, self._services[service]["command"]), *after]
        return self._start(service, command, env=self.environment(service), cwd=self.folder / service)

    def start_store(self):
        inner = [
            f"-{part}.port{kind}={free_port()}"
            for part in ("master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        options = [*inner, f"-s3.port.grpc={free_port()}", "-volume.minFreeSpace=0", "-volume.max=50"]
        self.start("s3", [program("weed")], options)

    def wait_for_buckets(self):
        wait_for(lambda: is_listening(self.ports["s3"]) and self.start("buckets").wait() == 0)

    def start_postgres(self):
        self._stack.enter_context(postgres_server(SECRETS["POSTGRES_PASSWORD"], self.ports["postgres"]))
        address = ["-h", "127.0.0.1", "-p", str(self.ports["postgres"])]
        self._login = {
            "args": [*address, "-U", "ctrflow"],
            "env": {"PGPASSWORD": SECRETS["POSTGRES_PASSWORD"]},
        }
        self.sql("psql", "-f", INFRA / "databases.sql", "postgres")

    def sql(self, tool, *words):
        return subprocess.check_output(
            [program(tool), *self._login["args"], *words], env=self._login["env"], text=True
        )

    def run(self, flow, **parameters):
        deployment = call_prefect(f"{self.api}/deployments/name/ctrflow-{flow}/ads", None, LOGIN)["id"]
        run = call_prefect(
            f"{self.api}/deployments/{deployment}/create_flow_run", {"parameters": parameters}, LOGIN
        )["id"]

        def ended():
            state = call_prefect(f"{self.api}/flow_runs/{run}", None, LOGIN)["state"]
            return state if state["type"] in ("COMPLETED", "FAILED", "CRASHED") else None

        assert (state := wait_for(ended, 400, pause=0.5))["type"] == "COMPLETED", state["message"]
        return call_prefect(f"{self.api}/artifacts/{flow}-ads/latest", None, LOGIN)["data"]

    def deployments(self):
        found = call_prefect(f"{self.api}/deployments/filter", {}, LOGIN)
        keys = ("name", "parameters", "tags", "work_pool_name", "work_queue_name", "pull_steps", "flow_id")
        return {d["entrypoint"]: [*map(d.get, keys), [s["schedule"] for s in d["schedules"]]] for d in found}

    def _start(self, service, command, **options):
        with (self.folder / f"{service}.log").open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        self._stack.callback(_end, process, signal.SIGKILL)
        return process


def _end(process, number):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    process.wait()


@pytest.fixture
def team(tmp_path):
    with ExitStack() as stack:
        team = Team(tmp_path, stack)
        team.start_store()
        team.start_postgres()
        team.start("prefect")
        team.start("mlflow", after=["--workers=1"])
        team.wait_for_buckets()
        wait_for(lambda: is_listening(team.ports["prefect"]) and is_listening(team.ports["mlflow"]))
        yield team


def test_the_teams_valkey_asks_for_the_token_and_keeps_events_through_a_kill(tmp_path, monkeypatch):
    program("valkey-server")
    with ExitStack() as stack:
        team = Team(tmp_path, stack)
        monkeypatch.setenv(STORE, url := team.environment("server")[STORE])
        for starts in (1, 2):
            valkey = team.start("valkey")
            wait_for(lambda: is_answering(open_store("ads", None)))
            open_store("ads", None).append(b"event", 0)
            assert len(open_store("ads", None).read(0)) == starts
            with pytest.raises(StoreDown, match=f"with the password, in {STORE}"):
                ValkeyStore(without_secrets(url), "ads").marks()
            _end(valkey, signal.SIGKILL)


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
    import s3fs

    keys = {"key": SECRETS["AWS_ACCESS_KEY_ID"], "secret": SECRETS["AWS_SECRET_ACCESS_KEY"]}
    store = s3fs.S3FileSystem(
        endpoint_url=f"http://127.0.0.1:{team.ports['s3']}", use_listings_cache=False, **keys
    )
    with (team.pipelines / "ads.yaml").open("a") as config:
        config.write("promotion: {margin: 8%}\nclean: {after: 1s, versions: 0}\nmodel: {embedding_dim: 8}\n")
    create = f"http://127.0.0.1:{team.ports['mlflow']}/api/2.0/mlflow/registered-models/create"
    assert call(create, {"name": "a stranger's"})[0] == 401
    assert team.start("deploy").wait() == 0
    deployed = team.deployments()
    with temporary_settings({"api.auth_string": f"admin:{SECRETS['PREFECT_PASSWORD']}"}):
        assert len(find_all(team.api, "deployments", {})) == 9  # as `ctrflow up` asks a team's server
    for deployment in call_prefect(f"{team.api}/deployments/filter", {}, LOGIN):  # unpaused, one might fire
        call_prefect(f"{team.api}/deployments/{deployment['id']}/pause_deployment", {}, LOGIN)
    monkeypatch.setenv("PREFECT_WORKER_QUERY_SECONDS", "1")
    team.start("worker")
    team.start("server", after=["--workers=1"])
    server, token = (
        f"http://127.0.0.1:{team.ports['server']}",
        {"Authorization": f"Bearer {SECRETS['CTRFLOW_TOKEN']}"},
    )

    def wait_until_served(version):
        wait_for(lambda: is_listening(team.ports["server"]))
        wait_for(lambda: call(f"{server}/health")[1]["version"] == str(version))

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
    answer = call(f"{server}/invocations", {"dataframe_records": log[:50].to_pylist()}, token)[1]
    np.testing.assert_allclose(answer["predictions"], scores[:50], atol=1e-6)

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
