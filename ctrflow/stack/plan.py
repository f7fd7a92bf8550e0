"""Which parts `ctrflow up` runs: their commands, ports and environment."""

import logging
import os
import re
import socket
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.dashboards import Dashboards
from ctrflow.data.locations import is_url
from ctrflow.environment import home
from ctrflow.errors import InputError
from ctrflow.flows.catalogue import POOL
from ctrflow.serving.ports import bind_http
from ctrflow.serving.settings import ServerSettings
from ctrflow.stack.parts import Part

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_PYTHON = (sys.executable, "-P", "-m")


@dataclass(frozen=True)
class Plan:
    prefect: Part | None  # None if the environment names a server
    mlflow: Part | None
    worker: Part
    servers: dict[str, Part]  # by address
    environment: Mapping[str, str]

    @property
    def others(self) -> list[Part]:
        """The parts that do not need Prefect."""
        return [part for part in (self.mlflow, *self.servers.values()) if part]


def make_plan(configs: Mapping[Path, Config], dashboards: Dashboards, server: ServerSettings) -> Plan:
    """Raises if a port is in use."""
    environment, taken = _environment(dashboards), dict[int, str]()
    worker = f"prefect worker start --pool {POOL} --type process --install-policy never".split()
    return Plan(
        _prefect(dashboards.prefect, environment, taken),
        _mlflow(dashboards.mlflow, environment, taken),
        Part("the worker", [*_PYTHON, *worker], environment, "started!"),
        dict(_servers(configs, server, environment, taken)),
        environment,
    )


def _environment(dashboards: Dashboards) -> dict[str, str]:
    environment = {
        "PREFECT_HOME": str(home() / "prefect"),
        "PREFECT_API_URL": f"{dashboards.prefect}/api",
        "PREFECT_WORKER_QUERY_SECONDS": "2",
        "PREFECT_WORKER_PREFETCH_SECONDS": "2",
        "PYTHONUNBUFFERED": "1",
        **{name: value for name, value in os.environ.items() if value},
        "CTRFLOW_HOME": str(home()),
    }
    # Runs start in another folder.
    if relative := re.fullmatch("sqlite:///([^/].*)", environment.get("MLFLOW_TRACKING_URI", "")):
        environment["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path(relative[1]).absolute()}"
    environment.pop("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", None)  # the parts log to files
    return environment


def _prefect(address: str, environment: dict[str, str], taken: dict[int, str]) -> Part | None:
    if os.environ.get("PREFECT_API_URL"):
        return None
    port = _claim(int(address.rpartition(":")[2]), "Prefect", "--prefect-port", taken)
    settings = {
        "PREFECT_UI_STATIC_DIRECTORY": str(home() / "prefect" / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # By default any web page could call it, and so start commands on this machine.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{address},http://localhost:{port}",
    }
    app = ["uvicorn", "--factory", "ctrflow.stack.prefect_app:create_app", "--no-access-log"]
    command = [*_PYTHON, *app, "--host", LOOPBACK, "--port", port]
    return Part("Prefect", command, settings | environment, f"{address}/api/health")


def _mlflow(address: str, environment: dict[str, str], taken: dict[int, str]) -> Part | None:
    if (store := os.environ.get("MLFLOW_TRACKING_URI", "")).startswith(("http", "databricks")):
        return None
    port = _claim(int(address.rpartition(":")[2]), "MLflow", "--mlflow-port", taken)
    settings = {
        "MLFLOW_BACKEND_STORE_URI": store or f"sqlite:///{home() / 'mlflow.db'}",  # it may hold a password
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # those would take 2 GB
    }
    flags = [f"--artifacts-destination={home() / 'artifacts'}", "--uvicorn-opts=--no-access-log"]
    command = [*_PYTHON, "mlflow", "server", "--host", LOOPBACK, "--port", port, "--workers=1", *flags]
    return Part("MLflow", command, settings | environment, f"{address}/health")


def _servers(
    configs: Mapping[Path, Config],
    first: ServerSettings,
    environment: Mapping[str, str],
    taken: dict[int, str],
) -> Iterator[tuple[str, Part]]:
    """Each takes two ports: for HTTP, and for gRPC."""
    for number, (path, config) in enumerate(configs.items()):
        port = int(_claim(first.port + 2 * number, f"the server of {config.name}", "--port", taken))
        bind_http(first.model_copy(update={"port": port})).close()  # it checks the host and the token
        fields = first.model_dump(exclude={"model", "token"}, exclude_defaults=True) | {
            "port": port,
            "wait": True,
        }
        if (folder := config.monitor.request_log) and is_url(folder):
            log.warning(
                "Warning: the server of %s logs no requests, since monitor.request_log is no local folder.",
                config.name,
            )
        elif folder:
            fields |= {
                "request_log": path.parent / Path(folder).expanduser(),
                "log_percent": config.monitor.log_percent,
            }
        flags = [
            f"--{key.replace('_', '-')}" + f"={value}" * (value is not True) for key, value in fields.items()
        ]
        host = f"[{first.host}]" if ":" in first.host else first.host
        part = Part(
            f"the server of {config.name}",
            [*_PYTHON, "ctrflow", "serve", config.name, *flags],
            environment,
            "Serving ",
            "Waiting for ",
        )
        yield f"http://{host}:{port}", part


def _claim(port: int, part: str, flag: str, taken: dict[int, str]) -> str:
    if not 0 < port < 65536 or port in taken:
        cause = f"also for {taken[port]}" if port in taken else "not from 1 to 65535"
        raise InputError(f"Port {port}, for {part}, is {cause}. Pick another with {flag}.")
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(
            f"Port {port}, for {part}, cannot be used: {cause}. Pick another with {flag}."
        ) from None
    taken[port] = part
    return str(port)
