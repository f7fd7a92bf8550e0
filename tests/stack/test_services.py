"""What `ctrflow up` decides and refuses before it starts a service."""

import os
import socket

import psutil
import pytest
from prefect.settings import temporary_settings

from ctrflow import InputError
from ctrflow.config.loading import load_configs
from ctrflow.dashboards import Dashboards
from ctrflow.serving.settings import ServerSettings
from ctrflow.stack import steps
from ctrflow.stack.services import plan_services
from tests import processes
from tests.flows.project import Project
from tests.stack.running_up import flags, free_ports


def plan(folder, ports, **settings):
    dashboards = Dashboards(prefect=f"http://127.0.0.1:{ports[0]}", mlflow=f"http://127.0.0.1:{ports[1]}")
    configs = load_configs([Project(folder / "project").config])
    return plan_services(configs, dashboards, ServerSettings(model="", port=ports[2], **settings))


@pytest.mark.parametrize(("taken", "named"), list(enumerate(["Prefect", "MLflow", "the server of ads"])))
def test_a_port_in_use_is_named_before_anything_starts(tmp_path, home, taken, named):
    project, ports = Project(tmp_path / "project"), free_ports()
    with socket.create_server(("127.0.0.1", ports[taken])):
        done = processes.ctrflow("up", project.config, *flags(ports))
    assert (done.returncode, (home / "logs").exists()) == (2, False)
    assert f"Port {ports[taken]}, for {named}, cannot be used: Address already in use" in done.stderr
    assert flags(ports)[2 * taken] in done.stderr


def test_if_the_grpc_port_is_in_use_the_server_is_told_the_one_that_is_printed(tmp_path):
    with socket.create_server(("127.0.0.1", (ports := free_ports())[2] + 1)):
        (server,) = plan(tmp_path, ports).servers
    port = int(server.grpc_address.removeprefix("127.0.0.1:"))
    assert port != ports[2] + 1 and f"--grpc-port={port}" in server.process.command


def test_host_opens_only_the_model_server_which_does_not_get_the_secret(tmp_path):
    prefect, mlflow, port = ports = free_ports()
    with temporary_settings({"api.url": f"http://localhost:{prefect}/api"}):  # which names the server to come
        services = plan(tmp_path, ports, host="0.0.0.0", no_auth=True)
    listening = {found.laddr for found in psutil.Process().net_connections() if found.status == "LISTEN"}
    assert {("127.0.0.1", prefect), ("127.0.0.1", mlflow)} <= listening
    assert services.secret in str(services.worker.environment)
    (server,) = services.servers
    assert server.url == f"http://0.0.0.0:{port}" and services.secret not in str(vars(server.process))


@pytest.mark.parametrize("variable", [None, "PREFECT_HOME", "PREFECT_SERVER_DATABASE_CONNECTION_URL"])
def test_a_teams_profile_gets_no_secret_and_a_database_elsewhere_is_noticed(tmp_path, monkeypatch, variable):
    monkeypatch.delenv("PREFECT_HOME", raising=False)
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    with temporary_settings({"ui_url": "http://127.0.0.1:1"}):
        services = plan(tmp_path, ports := free_ports())
    assert services.links["Prefect"] == f"http://127.0.0.1:{ports[0]}/?secret={services.secret}"
    assert services.shares_database == bool(variable)


def test_a_bad_cron_line_is_refused_before_anything_starts(tmp_path, home):
    project = Project(tmp_path / "project", schedule={"cron": "0 3 * * *", "clean": "* * * *"})
    done = processes.ctrflow("up", project.config, *flags(free_ports()))
    assert (done.returncode, (home / "logs").exists()) == (2, False)
    assert done.stderr.startswith(f'ctrflow: {project.config}: the schedule of clean, "* * * *", is no cron')


def test_a_step_in_another_process_raises_its_own_error_here():
    with pytest.raises(InputError, match=r"^MLFLOW_TRACKING_URI names Databricks"):
        steps.prepare_registry(["ads"], os.environ | {"MLFLOW_TRACKING_URI": "databricks"})
