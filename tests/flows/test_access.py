"""Which Prefect server a run reports to, who else gets into it, and which secrets it learns."""

import functools
import json
import shutil
import stat
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prefect.settings import get_current_settings, temporary_settings

from ctrflow import InputError
from ctrflow.dashboards import Dashboards, api_of_up, marked_as_up
from ctrflow.flows import upkeep
from ctrflow.flows.api import ask
from ctrflow.flows.deploying import deploy
from ctrflow.flows.embedded import flush_prefect_queues, prefect_api
from ctrflow.flows.redacting import RedactingFlow
from ctrflow.flows.running import run_flow_once
from ctrflow.tasks.links import flow_run_url
from ctrflow.tasks.pipelines import Pipeline
from tests import processes
from tests.flows.project import Project
from tests.processes import call, call_prefect

SIGNATURE = "s1gnature-of-the-test"


@contextmanager
def web(folder):
    """Yields the address of a web server of the folder's files, and the headers of its requests."""
    seen = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            seen.append(self.headers)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def holders(secret, *folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file for file in files if secret.encode() in file.read_bytes()]


@pytest.mark.slow
def test_the_server_of_one_run_lets_only_that_run_in(home):
    with prefect_api() as wait_until_ready:
        wait_until_ready()
        api, secret = (
            get_current_settings().api.url,
            get_current_settings().api.auth_string.get_secret_value(),
        )
        login = {"Authorization": f"Bearer {secret}"}
        assert ask(api, "/flows/", {"name": "ours"})["name"] == "ours"
        assert call(f"{api}/flows/", {"name": "theirs"})[0] == 401
        for foreign in ({"Origin": "http://elsewhere.example"}, {"Host": "elsewhere.example"}):
            assert call(f"{api}/flows/", {"name": "theirs"}, login | foreign)[0] == 403
        assert flow_run_url().startswith("http://127.0.0.1:4200/v2/runs/")  # where `ctrflow up` will show it
    assert holders(secret, home) == []
    assert stat.S_IMODE((home / "prefect").stat().st_mode) == 0o700


def test_a_copied_home_has_neither_the_server_nor_the_links_of_the_original(home, tmp_path, monkeypatch):
    with marked_as_up(Dashboards(prefect="http://127.0.0.1:1", api="http://127.0.0.1:1/api"), "secret"):
        assert api_of_up() == "http://127.0.0.1:1/api"
        monkeypatch.setenv("CTRFLOW_HOME", str(shutil.copytree(home, tmp_path / "copy")))
        assert (api_of_up(), Dashboards.find()) == (None, Dashboards())
    assert not (home / "secret").exists()


@pytest.mark.slow
def test_prefects_profile_names_the_server(server, home, tmp_path, monkeypatch):
    (profiles := tmp_path / ".prefect").mkdir()
    (profiles / "profiles.toml").write_text(
        f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{server}"\n'
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("PREFECT_HOME", "PREFECT_PROFILES_PATH"):
        monkeypatch.delenv(name, raising=False)
    done = processes.ctrflow("clean", Project(tmp_path / "project", name="profiled").config)
    assert done.returncode == 0, done.stderr
    (run,) = call_prefect(f"{server}/flow_runs/filter", {"flow_runs": {"name": {"any_": ["profiled"]}}})
    assert (run["state_name"], (home / "prefect").exists()) == ("Completed", False)


def test_the_api_key_is_sent_and_links_lead_to_clouds_dashboard(tmp_path):
    (tmp_path / "health").write_text("true")
    with web(tmp_path) as (address, seen), temporary_settings({"api.key": "pnu_key"}):
        assert ask(address, "/health") is True
    assert seen[0]["Authorization"] == "Bearer pnu_key"
    with temporary_settings({"api.url": "https://api.prefect.cloud/api/accounts/a/workspaces/w"}):
        assert flow_run_url().startswith("https://app.prefect.cloud/account/a/workspace/w/runs/flow-run/")


@pytest.mark.slow
def test_signed_urls_work_and_are_stored_nowhere(prefect_url, server_home, home, tmp_path):
    (project := Project(tmp_path / "project", name="signed")).add_day(0)
    with web(project.folder / "logs") as (address, _):
        url = f"{address}/day-0.csv?signature={SIGNATURE}"
        project.configure(name="signed", data={"path": url})
        commands = [project.start("run")]
        assert commands[0].result()["promoted"]
        commands.append(project.start("score", url, "-o", tmp_path / "scores.parquet"))
        assert commands[1].result()["rows"] == 4000
        commands.append(project.start("score", url.replace("day-0", "absent"), "-o", tmp_path / "a.parquet"))
        assert commands[2].wait() == 2
    recorded = call_prefect(f"{prefect_url}/flow_runs/filter", {"flow_runs": {"name": {"any_": ["signed"]}}})
    assert f"{address}/day-0.csv" in [run["parameters"].get("data") for run in recorded]
    assert holders(SIGNATURE, home, server_home) == []
    assert not any(SIGNATURE in command.log + command.out.read_text() for command in commands)


@pytest.mark.slow
def test_a_run_with_a_secret_in_its_parameters_cannot_be_created(prefect_url, server_home, tmp_path):
    deploy([Pipeline.open(Project(tmp_path / "project", name="form").config)], "form")
    score = call_prefect(f"{prefect_url}/deployments/name/{upkeep.score.name}/form")["id"]
    create = f"{prefect_url}/deployments/{score}/create_flow_run"
    for url in (f"https://files/a.csv?{SIGNATURE}", f"s3://key:a/{SIGNATURE}@logs/a.parquet"):
        for parameter in ("data", "output"):
            with pytest.raises(AssertionError, match="Put the URL in the config"):
                call_prefect(create, {"parameters": {parameter: url}})
    for url in (None, "logs/day-?.csv", "s3://logs/day-?.csv", "https://files:8443/me@home/a.csv"):
        assert call_prefect(create, {"parameters": {"data": url}})["parameters"]["data"] == url
    assert holders(SIGNATURE, server_home) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", [InputError, RuntimeError])
def test_a_failure_that_quotes_a_url_reaches_prefect_without_its_secret(prefect_url, kind):
    def work():
        url = f"postgresql://db/mlflow?password={SIGNATURE}"
        raise kind(f"{url} is down.") from ValueError(url)

    flow = RedactingFlow(lambda name: run_flow_once(work), name="ctrflow-failing")
    state = flow("quoting", return_state=True)
    flush_prefect_queues()
    its = {"logs": {"flow_run_id": {"any_": [str(state.state_details.flow_run_id)]}}}
    logs = json.dumps(call_prefect(f"{prefect_url}/logs/filter", its))
    assert "postgresql://db/mlflow is down." in state.message and "postgresql://db/mlflow is down." in logs
    assert ("Traceback" in logs) == (kind is RuntimeError)
    assert SIGNATURE not in state.message + logs
