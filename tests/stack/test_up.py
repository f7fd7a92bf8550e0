"""`ctrflow up`, with every service real. Each test starts its own, in a home of its own."""

import json
import os
import signal
import sqlite3
import stat
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
from prefect.settings import temporary_settings
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from ctrflow.dashboards import read_secret
from ctrflow.flows.embedded import known_api
from ctrflow.registry.reference import locate
from ctrflow.registry.versions import open_model
from tests import forks, news, processes
from tests.flows.project import Project, keep_busy
from tests.processes import free_port, is_listening, wait_for
from tests.registry.versions import add_version, create_registry
from tests.stack import browser
from tests.stack.running_up import answers, call, running_up
from tests.synthetic import click_log

pytestmark = pytest.mark.slow

BLOCK = """
from prefect.blocks.notifications import CustomWebhookNotificationBlock as Hook
Hook(name="team", url={!r}, json_data={{"text": "{{{{body}}}}"}}).save("team")
"""


@contextmanager
def webhook():
    """Yield the address of a web server, and the texts that have been posted to it."""
    texts = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

        def do_POST(self):
            texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", texts
        server.shutdown()


def entrypoint(process):
    with suppress(psutil.Error):
        return process.environ().get("PREFECT__FLOW_ENTRYPOINT")


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def project(tmp_path):
    changes = {"schedule": {"cron": "0 3 * * *"}, "notify": {"blocks": "custom-webhook/team"}}
    (project := Project(tmp_path / "project", **changes)).add_day(0)
    return project


@pytest.fixture
def up(project):
    """`ctrflow up` in a home that has no champion and no Prefect database."""
    with running_up(project) as up:
        yield up


@pytest.fixture
def page():
    with browser.open_page() as page:
        yield page


def test_on_an_empty_database_it_deploys_and_then_serves_the_first_champion(project, home, built, tmp_path):
    assert not (home / "prefect").exists()
    with running_up(project) as up:
        grpc = int(up.server.rpartition(":")[2]) + 1
        assert f"/invocations and gRPC at 127.0.0.1:{grpc} (once it has a champion)" in up.output
        assert "Prefect has no block custom-webhook/team" in up.output
        assert len(call(f"{up.api}/deployments/filter", {})[1]) == 9
        (worker,) = call(f"{up.api}/work_pools/ctrflow/workers/filter", {})[1]
        assert worker["status"] == "ONLINE"
        queues = call(f"{up.api}/work_pools/ctrflow/queues/filter", {})[1]
        limits = [(queue["name"], queue["concurrency_limit"]) for queue in queues]  # by priority
        assert limits[:3] == [("aliases", None), ("upkeep", 2), ("training", 1)]
        tick = wait_for(lambda: up.runs("retrain", "SCHEDULED"), pause=0.5)[0]
        assert "T03:00:00" in tick["expected_start_time"]
        # By these two fields, deploying knows a tick that was missed.
        assert (tick["auto_scheduled"], tick["created_by"]["display_value"]) == (True, "config")

        assert "already runs" in processes.ctrflow("up", project.config).stderr
        with temporary_settings({"ui_url": f"http://127.0.0.1:{free_port()}"}):  # wherever links point
            assert known_api() == up.api

        add_version(built, tmp_path, 1)
        with open_model("ads") as model:
            model.promote(1)
        wait_for(lambda: answers(f"{up.server}/v2/models/ads/versions/1/ready") and is_listening(grpc))
        assert "cannot be followed" not in up.output  # waiting for a first champion is no fault


def test_a_champion_that_cannot_be_loaded_does_not_keep_it_from_starting(project, built, tmp_path):
    add_version(built, tmp_path, 1)
    with open_model("ads") as model:
        model.promote(1)
        (model.bundle(1) / "table-0.npy").write_bytes(b"damaged")
    with running_up(project) as up:
        assert "From the server of ads: Warning: version 1 cannot be served" in up.output
        assert not answers(f"{up.server}/v2/health/ready")


def test_a_run_from_the_dashboard_is_found_in_mlflow_and_served(page, up):
    browser.sign_in(page, up.link("Prefect"))
    run = browser.start_from_the_form(page, up.prefect, "ctrflow-retrain")
    browser.follow_the_report_to_mlflow(page, run, 1)
    wait_for(lambda: answers(f"{up.server}/v2/models/ads/versions/1/ready"))


def test_mlflows_address_signs_in_too_and_other_pages_can_only_link(page, up):
    prefect, mlflow = up.prefect, up.mlflow
    browser.sign_in(page, up.link("MLflow"))
    assert "#/experiments/1/runs?" in page.url
    posts = {f"{prefect}/api/flows/": 403, f"{mlflow}/ajax-api/2.0/mlflow/experiments/create": 403}
    with webhook() as (elsewhere, _):  # another port, to which the browser counts the cookie as its own
        page.goto(elsewhere)
        post = """url => fetch(url, {method: "POST", mode: "no-cors", credentials: "include",
                                     body: new Blob(['{"name": "planted"}'])}).catch(() => {})"""
        for url, status in posts.items():
            with page.expect_response(url) as answer:
                page.evaluate(post, url)
            assert answer.value.status == status
        opens = """url => new Promise(tell => Object.assign(
            new WebSocket(url), {onopen: () => tell(true), onerror: () => tell(false)}))"""
        assert not page.evaluate(opens, events := f"ws{prefect[4:]}/api/events/out")
        page.set_content(f'<a href="{prefect}/deployments">from a notification</a>')
        page.get_by_role("link").click()
    page.get_by_role("row").filter(has_text="ctrflow-retrain").wait_for()
    assert page.evaluate(opens, events)


def test_strangers_are_refused(up):
    prefect, mlflow = up.prefect, up.mlflow
    for url in (f"{prefect}/api/flows/", f"{mlflow}/api/2.0/mlflow/experiments/create"):
        assert processes.call(url, {"name": "a stranger's"})[0] == 401
        for foreign in ({"Origin": "http://elsewhere.example"}, {"Host": "elsewhere.example"}):
            assert call(url, {"name": "a stranger's"}, foreign)[0] == 403
        assert call(url, {"name": "the user's"})[0] in (200, 201)
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws{prefect[4:]}/api/events/in", proxy=None)
    held = {c.laddr for c in psutil.Process(up.process.pid).net_connections() if c.status == "LISTEN"}
    assert {f"http://{host}:{port}" for host, port in held} == {prefect, mlflow}


def test_drift_starts_a_retrain_and_failures_promotions_and_rollbacks_are_notified(project, home):
    with running_up(project, "--canary", 10, "--canary-key", "usr") as up, webhook() as (address, texts):
        assert project.run("retrain")["version"] == 1
        secret = read_secret()
        login = {"PREFECT_API_URL": up.api, "PREFECT_API_AUTH_STRING": secret}
        environment = os.environ | login | {"PREFECT_HOME": str(project.folder)}
        subprocess.run([sys.executable, "-c", BLOCK.format(address)], env=environment, check=True)
        paused = [{"schedule": {"cron": "0 4 * * *"}, "active": False}]  # it must not pause the config's
        assert call(f"{up.deployment('retrain')}/schedules", paused)[0] == 201
        assert forks.ctrflow("deploy", project.config).returncode == 0
        schedules = call(f"{up.deployment('retrain')}/schedules")[1]
        assert {found["slug"]: found["active"] for found in schedules} == {"config": True, None: False}

        # Drift starts one retrain, which fails for want of labels.
        day = click_log(seed=1, start=4000)
        (unfinished := project.folder / "logs" / "day-9.csv").write_text(",".join(day.column_names) + "\n1,2")
        path = project.add_day(1, day.set_column(1, "user", pa.array(range(4000))).drop_columns("clicked"))
        for _ in range(2):
            assert project.run("monitor")["drifted"]
        (failure,) = wait_for(lambda: texts)
        assert failure.startswith("ads: ctrflow-retrain failed")
        assert f'\nlogs/{path.name} has no column "clicked"' in failure
        (failed,) = up.runs("retrain", "FAILED")
        assert failure.endswith(f"{up.prefect}/v2/runs/flow-run/{failed['id']}")
        assert failed["name"] == "ads"  # no person has named an automation's run

        unfinished.unlink()
        project.add_day(1)
        assert project.run("retrain")["promoted"]
        assert wait_for(lambda: texts[1:])[0].startswith("ads: version 2 is the champion\nlog loss")
        rollback = up.deployment("rollback")
        keep_busy(home / "prefect/prefect.db", 1)  # the dashboard sends its request once, whoever is writing
        assert call(f"{rollback}/create_flow_run", {"name": "once"})[1]["name"] == "once"
        assert wait_for(lambda: texts[2:])[0].startswith("ads: rolled back to version 1")
        with pytest.MonkeyPatch.context() as patch:  # as a profile might name the server
            patch.setenv("PREFECT_API_URL", up.api.replace("127.0.0.1", "localhost"))
            assert forks.ctrflow("promote", "ads", 2).returncode == 0
        assert wait_for(lambda: texts[3:])[0].startswith("ads: version 2 is the champion")
        assert texts[3].endswith(f"{up.prefect}/v2/artifacts/key/champion-ads")  # a command has no run
        drifts = call(f"{up.api}/events/filter", {"filter": {"event": {"name": ["ctrflow.drift"]}}})[1]
        assert (drifts["total"], len(up.runs("retrain", "FAILED", "COMPLETED", "RUNNING"))) == (2, 3)
        assert secret not in str(texts)

        wait_for(lambda: "rollback of ads: rolled back. Version 1 is the champion" in up.output)
        assert up.output.count('From the server of ads: Warning: the model has no column "usr".') == 1
        assert f"From the worker: Warning: {unfinished} seems to be still being written" in up.output
        assert f'retrain of ads: failed. logs/{path.name} has no column "clicked"' in up.output


def test_killed_services_are_restarted_and_the_dead_workers_runs_are_ended(project, built, tmp_path):
    add_version(built, tmp_path, 1)
    with open_model("ads") as model:
        model.promote(1)
    with running_up(project) as up:
        running = {"state": {"type": "RUNNING"}}
        dead = call(f"{up.deployment('retrain')}/create_flow_run", running)[1]["id"]
        task = {"flow_run_id": dead, "task_key": "dead", "dynamic_key": "0", **running}
        task = call(f"{up.api}/task_runs/", task)[1]["id"]
        services = [child for child in psutil.Process(up.process.pid).children() if child.name() != "sh"]
        for service in services:
            service.kill()
        wait_for(lambda: up.output.count("ended with signal 9, and restarts") == len(services) == 4)
        routes = (f"{up.api}/health", f"{up.mlflow}/health", f"{up.server}/v2/health/ready")
        wait_for(lambda: all(map(answers, routes)))
        wait_for(lambda: call(f"{up.api}/flow_runs/{dead}")[1]["state"]["message"] == "Its worker died.")
        assert call(f"{up.api}/task_runs/{task}")[1]["state_type"] == "CRASHED"
        page = wait_for(lambda: b"The last retrain failed" in (page := processes.call(up.server)[1]) and page)
        assert b"Its worker died." in page and dead.encode() in page


def test_ctrl_c_ends_every_process_and_every_run_and_the_secret_was_kept_private(up, home, tmp_path):
    secret = read_secret()
    call(f"{up.deployment('tune')}/create_flow_run", {})
    wait_for(lambda: up.runs("tune", "RUNNING"), pause=0.5)
    everything = psutil.Process(up.process.pid).children(recursive=True)
    # Prefect does not promise this variable, by which flows/__init__.py knows that a process is ctrflow's.
    assert "ctrflow.flows.pipeline.tune" in map(entrypoint, everything)
    holders = [
        file for file in tmp_path.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()
    ]
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in holders}
    assert modes == {"up.log": 0o600, "secret": 0o600}
    assert secret not in str([process.as_dict(["cmdline"]) for process in everything])

    up.process.send_signal(signal.SIGINT)
    assert up.process.wait(90) == 0
    wait_for(lambda: all(map(is_gone, everything)), 20)
    with closing(sqlite3.connect(home / "prefect/prefect.db")) as records:  # no dead run blocks a queue
        assert not records.execute("SELECT 1 FROM flow_run WHERE state_type = 'RUNNING'").fetchall()


def test_new_log_files_reach_the_live_features_without_any_set_up(tmp_path):
    project = SimpleNamespace(folder=tmp_path / "project", config=tmp_path / "project" / "news.yaml")
    news.configure(project.folder)
    news.write_day(project.folder, news.DAYS[0])
    create_registry()
    assert forks.ctrflow("run", project.config).returncode == 0
    expected = news.replayed_scores(locate("news").folder, news.DAYS[1], tmp_path)[-8:]
    with running_up(project) as up:

        def is_fresh():
            body = {"dataframe_records": news.as_requests(news.DAYS[1][-8:])}
            return np.allclose(call(f"{up.server}/invocations", body)[1]["predictions"], expected, atol=1e-6)

        assert not is_fresh()
        (project.folder / "logs" / "0-broken.csv").write_text("nothing,useful\n1,2\n")
        news.write_day(project.folder, news.DAYS[1])
        wait_for(is_fresh, 60, pause=0.5)
        wait_for(lambda: "0-broken.csv could not be fed to the store" in up.output, 20)
