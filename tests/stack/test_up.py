"""`ctrflow up`, with every part real."""

import json
import os
import re
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pyarrow as pa
import pytest
from prefect.settings import temporary_settings
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from ctrflow.config.loading import load_configs
from ctrflow.dashboards import Dashboards, read_secret
from ctrflow.flows.embedded import server_at_hand
from ctrflow.serving.settings import ServerSettings
from ctrflow.stack import processes as parts
from ctrflow.stack.services import plan_services
from tests import forks, processes
from tests.flows.project import Project, keep_busy
from tests.processes import CTRFLOW, free_port, is_listening, running, wait_for
from tests.stack import browser
from tests.synthetic import click_log

BLOCK = """
from prefect.blocks.notifications import CustomWebhookNotificationBlock as Hook
Hook(name="team", url={!r}, json_data={{"text": "{{{{body}}}}"}}).save("team")
"""


@contextmanager
def webhook():
    """Yields its address, and the texts that have reached it."""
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


def flags(ports):
    return [
        word
        for pair in zip(("--prefect-port", "--mlflow-port", "--port"), ports, strict=True)
        for word in pair
    ]


def call(url, body=None, headers={}):  # noqa: B006
    """As the user who started `ctrflow up`."""
    return processes.call(url, body, {"Authorization": f"Bearer {read_secret()}", **headers})


def printed_link(log, title):
    return re.search(rf"(?m)^  {title} +(\S+)$", log.read_text())[1]


def answers(url):
    with suppress(OSError):
        return processes.call(url)[0] == 200


def entrypoint(process):
    with suppress(psutil.Error):
        return process.environ().get("PREFECT__FLOW_ENTRYPOINT")


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """After a run with a Prefect server of its own. It takes a minute, so tests share it."""
    folder, ports = tmp_path_factory.mktemp("up"), [free_port() for _ in range(3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        changes = {"schedule": {"cron": "0 3 * * *"}, "notify": {"blocks": "custom-webhook/team"}}
        (project := Project(folder / "project", **changes)).add_day(0)
        project.run("monitor")
        environment = dict(os.environ)
    mistyped = ["--canary", 10, "--canary-key", "usr"]
    command, log = [*CTRFLOW, "up", project.config, *flags(ports), *mistyped], folder / "up.log"
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with (
        log.open("w") as out,
        running(command, env=environment, stdout=out, stderr=out, preexec_fn=restore) as process,
    ):
        wait_for(lambda: "Ready." in log.read_text() or process.poll() is not None, 300)
        assert all(f"http://127.0.0.1:{port}" in log.read_text() for port in ports), log.read_text()
        yield project, process, log, *(f"http://127.0.0.1:{port}" for port in ports)


@pytest.fixture
def stack(started, monkeypatch):
    assert started[1].poll() is None, "the test that ends the stack must come last"
    monkeypatch.setenv("CTRFLOW_HOME", str(started[0].folder.with_name("home")))
    return started


@pytest.fixture
def page():
    with browser.open_page() as page:
        yield page


def test_a_run_from_the_dashboard_is_found_in_mlflow_and_served(page, stack):
    _, _, log, prefect, _, server = stack
    assert "(once it has a champion)" in log.read_text()
    browser.sign_in(page, printed_link(log, "Prefect"))
    browser.follow_the_report_to_mlflow(
        page, browser.start_from_the_form(page, prefect, "ctrflow-retrain"), 1
    )
    wait_for(lambda: answers(f"{server}/v2/models/ads/versions/1/ready"))


def test_mlflows_address_signs_in_too_and_other_pages_can_only_link(page, stack):
    _, _, log, prefect, mlflow, _ = stack
    browser.sign_in(page, printed_link(log, "MLflow"))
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


def test_strangers_are_refused(stack):
    _, process, _, prefect, mlflow, _ = stack
    for url in (f"{prefect}/api/flows/", f"{mlflow}/api/2.0/mlflow/experiments/create"):
        assert processes.call(url, {"name": "a stranger's"})[0] == 401
        for foreign in ({"Origin": "http://elsewhere.example"}, {"Host": "elsewhere.example"}):
            assert call(url, {"name": "a stranger's"}, foreign)[0] == 403
        assert call(url, {"name": "the user's"})[0] in (200, 201)
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws{prefect[4:]}/api/events/in", proxy=None)
    held = {its.laddr for its in psutil.Process(process.pid).net_connections() if its.status == "LISTEN"}
    assert {f"http://{host}:{port}" for host, port in held} == {prefect, mlflow}


def test_commands_beside_it_find_its_api_wherever_links_point(stack):
    with temporary_settings({"ui_url": f"http://127.0.0.1:{free_port()}"}):
        assert server_at_hand() == f"{stack[3]}/api"


def test_schedules_drift_notifications_restarts_and_the_end(stack):
    project, process, log, prefect, mlflow, server = stack
    api, records = f"{prefect}/api", log.with_name("home") / "prefect/prefect.db"
    secret = read_secret()

    def runs(flow, *states):
        chosen = {
            "flows": {"name": {"any_": [f"ctrflow-{flow}"]}},
            "flow_runs": {"state": {"type": {"any_": states}}},
        }
        return call(f"{api}/flow_runs/filter", chosen)[1]

    assert [run["name"] for run in runs("monitor", "COMPLETED")] == ["ads"]
    assert project.run("retrain")["version"] == 1  # which it trains, unless the dashboard's run has
    grpc = re.search(r"/invocations and gRPC at 127.0.0.1:(\d+) \(once it has a champion", log.read_text())[1]
    assert not server.endswith(f":{grpc}") and wait_for(lambda: is_listening(int(grpc)))
    earlier = len(runs("retrain", "COMPLETED"))
    assert len(call(f"{api}/deployments/filter", {})[1]) == 9
    tick = wait_for(lambda: runs("retrain", "SCHEDULED"), pause=0.5)[0]
    assert "T03:00:00" in tick["expected_start_time"]
    # By these, deploying knows a tick that was missed.
    assert (tick["auto_scheduled"], tick["created_by"]["display_value"]) == (True, "config")
    assert "already runs" in processes.ctrflow("up", project.config).stderr

    with webhook() as (address, texts):
        assert "Prefect has no block custom-webhook/team" in log.read_text()
        subprocess.run(
            [sys.executable, "-c", BLOCK.format(address)],
            env=os.environ
            | {
                "PREFECT_API_URL": api,
                "PREFECT_API_AUTH_STRING": secret,
                "PREFECT_HOME": str(project.folder),
            },
            check=True,
        )
        retrain = call(f"{api}/deployments/name/ctrflow-retrain/ads")[1]["id"]
        paused = [{"schedule": {"cron": "0 4 * * *"}, "active": False}]  # it must not pause the config's
        assert call(f"{api}/deployments/{retrain}/schedules", paused)[0] == 201
        assert forks.ctrflow("deploy", project.config).returncode == 0
        schedules = call(f"{api}/deployments/{retrain}/schedules")[1]
        assert {its["slug"]: its["active"] for its in schedules} == {"config": True, None: False}
        queues = call(f"{api}/work_pools/ctrflow/queues/filter", {})[1]
        limits = [(queue["name"], queue["concurrency_limit"]) for queue in queues]  # by priority
        assert limits[:3] == [("aliases", None), ("upkeep", 2), ("training", 1)]

        # Drift starts one retrain, which fails for want of labels.
        day = click_log(seed=1, start=4000)
        (unfinished := project.folder / "logs" / "day-9.csv").write_text(",".join(day.column_names) + "\n1,2")
        path = project.add_day(1, day.set_column(1, "user", pa.array(range(4000))).drop_columns("clicked"))
        for _ in range(2):
            assert project.run("monitor")["drifted"]
        (failure,) = wait_for(lambda: texts)
        assert failure.startswith("ads: ctrflow-retrain failed")
        assert f'{path} has no column "clicked"' in failure
        assert f"{prefect}/runs/flow-run/{runs('retrain', 'FAILED')[0]['id']}" in failure

        unfinished.unlink()
        project.add_day(1)
        assert project.run("retrain")["promoted"]
        assert wait_for(lambda: texts[1:])[0].startswith("ads: version 2 is the champion\nlog loss")
        rollback = call(f"{api}/deployments/name/ctrflow-rollback/ads")[1]["id"]
        keep_busy(records, 1)  # the dashboard sends its request once, whoever is writing
        assert call(f"{api}/deployments/{rollback}/create_flow_run", {"name": "once"})[1]["name"] == "once"
        assert wait_for(lambda: texts[2:])[0].startswith("ads: rolled back to version 1")
        with pytest.MonkeyPatch.context() as patch:  # as a profile might name it
            patch.setenv("PREFECT_API_URL", api.replace("127.0.0.1", "localhost"))
            assert forks.ctrflow("promote", "ads", 2).returncode == 0
        assert wait_for(lambda: texts[3:])[0].startswith("ads: version 2 is the champion")
    assert call(f"{api}/events/filter", {"filter": {"event": {"name": ["ctrflow.drift"]}}})[1]["total"] == 2
    assert len(runs("retrain", "FAILED", "COMPLETED", "RUNNING")) == earlier + 2

    wait_for(lambda: "rollback of ads: done. Version 1 is the champion" in log.read_text())
    assert log.read_text().count('Warning from the server of ads: the model has no column "usr".') == 1
    assert "cannot be followed" not in log.read_text()  # waiting for a first champion is no fault
    assert f"Warning from the worker: {unfinished} seems to be still being written" in log.read_text()
    assert f'retrain of ads: failed. {path} has no column "clicked"' in log.read_text()

    dead = call(f"{api}/deployments/{rollback}/create_flow_run", {"state": {"type": "RUNNING"}})[1]["id"]
    task = {"flow_run_id": dead, "task_key": "dead", "dynamic_key": "0", "state": {"type": "RUNNING"}}
    task = call(f"{api}/task_runs/", task)[1]["id"]
    kept = [part for part in psutil.Process(process.pid).children() if part.name() != "sh"]
    for part in kept:
        part.kill()
    wait_for(lambda: log.read_text().count("ended with signal 9, and restarts") == len(kept) == 4)
    wait_for(lambda: all(map(answers, (f"{api}/health", f"{mlflow}/health", f"{server}/v2/health/ready"))))
    wait_for(lambda: call(f"{api}/flow_runs/{dead}")[1]["state"]["message"] == "Its worker died.")
    assert call(f"{api}/task_runs/{task}")[1]["state_type"] == "CRASHED"

    tune = call(f"{api}/deployments/name/ctrflow-tune/ads")[1]["id"]
    call(f"{api}/deployments/{tune}/create_flow_run", {})
    wait_for(lambda: runs("tune", "RUNNING"), pause=0.5)
    everything = psutil.Process(process.pid).children(recursive=True)
    # Prefect does not promise this variable, by which a run knows that its process is ours.
    assert "ctrflow.flows.pipeline.tune" in map(entrypoint, everything)
    with_the_secret = [
        file for file in log.parent.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()
    ]
    assert {file.name: stat.S_IMODE(file.stat().st_mode) for file in with_the_secret} == {
        "up.log": 0o600,
        "secret": 0o600,
    }
    assert secret not in str([texts, [its.as_dict(["cmdline"]) for its in everything]])
    process.send_signal(signal.SIGINT)
    assert process.wait(90) == 0
    wait_for(lambda: all(map(is_gone, everything)), 20)
    with sqlite3.connect(records) as prefects:  # so no dead run holds a queue's place
        assert not prefects.execute("SELECT 1 FROM flow_run WHERE state_type = 'RUNNING'").fetchall()
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize(("taken", "named"), list(enumerate(["Prefect", "MLflow", "the server of ads"])))
def test_a_port_in_use_is_named_before_anything_starts(tmp_path, home, taken, named):
    project, ports = Project(tmp_path / "project"), [free_port() for _ in range(3)]
    with socket.create_server(("127.0.0.1", ports[taken])):
        done = processes.ctrflow("up", project.config, *flags(ports))
    assert (done.returncode, (home / "logs").exists()) == (2, False)
    assert f"Port {ports[taken]}, for {named}, cannot be used: Address already in use" in done.stderr
    assert flags(ports)[2 * taken] in done.stderr


def test_host_opens_only_the_model_server_which_does_not_get_the_secret(tmp_path):
    config, (prefect, mlflow, port) = Project(tmp_path / "project").config, [free_port() for _ in range(3)]
    dashboards = Dashboards(prefect=f"http://127.0.0.1:{prefect}", mlflow=f"http://127.0.0.1:{mlflow}")
    settings = ServerSettings(model="", host="0.0.0.0", no_auth=True, port=port)
    with temporary_settings({"api.url": f"http://localhost:{prefect}/api"}):  # which names the server to come
        plan = plan_services(load_configs([config]), dashboards, settings)
    listening = {its.laddr for its in psutil.Process().net_connections() if its.status == "LISTEN"}
    assert {("127.0.0.1", prefect), ("127.0.0.1", mlflow)} <= listening
    assert plan.secret in str(vars(plan.worker))
    assert plan.secret not in str(vars(plan.servers[f"http://0.0.0.0:{port}"]))


@pytest.mark.parametrize("variable", [None, "PREFECT_HOME", "PREFECT_SERVER_DATABASE_CONNECTION_URL"])
def test_a_teams_profile_gets_no_secret_and_a_database_elsewhere_is_noticed(tmp_path, monkeypatch, variable):
    monkeypatch.delenv("PREFECT_HOME", raising=False)
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    config, (prefect, mlflow, port) = Project(tmp_path / "project").config, [free_port() for _ in range(3)]
    dashboards = Dashboards(prefect=f"http://127.0.0.1:{prefect}", mlflow=f"http://127.0.0.1:{mlflow}")
    with temporary_settings({"ui_url": "http://127.0.0.1:1"}):
        plan = plan_services(load_configs([config]), dashboards, ServerSettings(model="", port=port))
    assert plan.links["Prefect"] == f"{dashboards.prefect}/?secret={plan.secret}"
    assert plan.shares_database == bool(variable)


def test_a_bad_cron_line_is_refused_before_anything_starts(tmp_path, home):
    project = Project(tmp_path / "project", schedule={"cron": "0 3 * * *", "clean": "* * * *"})
    done = processes.ctrflow("up", project.config, *flags([free_port() for _ in range(3)]))
    assert (done.returncode, (home / "logs").exists()) == (2, False)
    assert done.stderr.startswith(f'ctrflow: {project.config}: the schedule of clean, "* * * *", is no cron')


def test_only_our_new_warnings_are_told_and_none_is_lost_as_the_log_is_cut(home, monkeypatch):
    told = []
    monkeypatch.setattr(parts.log, "warning", lambda _, when, name, text: told.append(text))
    monkeypatch.setattr(parts, "MAX_LOG_BYTES", 400)
    (home / "logs").mkdir(parents=True)
    (home / "logs/worker.log").write_text("Warning: of an earlier start\n")
    part = parts.Part("the worker", [], {})
    for text in (
        "02:48:33.360 | WARNING | prefect.runner - not ours\nlib.py:24: UserWarning: nor this\n",
        "02:48:33.360 | INFO    | ctrflow.stages - split\n02:48:33.360 | WARNING | ctrflow.data - a note\n",
        "A request failed.\nTraceback\n" * 20 + "Warning: in two",
        " halves\nA request failed.\n",
    ):
        with part.log.open("a") as log:
            log.write(text)
        part.tell_of_warnings()
        part.tend()
    assert (told, part.log.stat().st_size < 400) == (["a note", "A request failed.", "in two halves"], True)


def test_parts_end_when_their_keeper_is_killed(home):
    port = free_port()
    home.mkdir()
    server = [
        "sh",
        "-c",
        f"'{sys.executable}' -m http.server {port} --bind 127.0.0.1 --directory '{home}' & wait",
    ]
    keeper = f"import os\nfrom ctrflow.stack.processes import Part\npart = Part('a', {server!r}, os.environ)"
    with running(
        [sys.executable, "-c", f"{keeper}\npart.start()\ninput()"], stdin=subprocess.PIPE
    ) as process:
        wait_for(lambda: is_listening(port))
        process.kill()
    wait_for(lambda: not is_listening(port))
