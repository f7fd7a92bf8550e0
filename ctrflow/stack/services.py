"""Which parts `ctrflow up` runs: their commands, ports and environment."""

import logging
import os
import re
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.dashboards import Dashboards, is_same_api, mlflow_ui_url
from ctrflow.data.sources.locations import is_url, without_secrets
from ctrflow.environment import home
from ctrflow.errors import InputError
from ctrflow.flows.catalogue import POOL
from ctrflow.flows.embedded import FOR_ANOTHER_SERVER, configured_api
from ctrflow.flows.guard import SECRET_VARIABLE, client_settings, sign_in_url
from ctrflow.serving.runtime.ports import bind_http
from ctrflow.serving.settings import ServerSettings
from ctrflow.stack.processes import SupervisedProcess

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_PYTHON = (sys.executable, "-P", "-m")


@dataclass(frozen=True)
class Services:
    prefect: SupervisedProcess | None  # None if Prefect's settings name a server
    mlflow: SupervisedProcess | None
    worker: SupervisedProcess
    servers: dict[str, SupervisedProcess]  # by address
    environment: Mapping[str, str] = field(repr=False)  # of the worker, and of the steps before it starts
    api: str  # Prefect's
    secret: str = field(repr=False)
    links: dict[str, str] = field(repr=False)  # by dashboard, the address that takes a user in

    @property
    def shares_database(self) -> bool:
        """Whether the user has moved Prefect's database out of the home, so that other homes may use it."""
        is_named = any(
            re.fullmatch(r"PREFECT_\w*DATABASE_(CONNECTION_URL|NAME)", key) for key in self.environment
        )
        return is_named or self.environment["PREFECT_HOME"] != str(home() / "prefect")

    @property
    def others(self) -> list[SupervisedProcess]:
        """The parts that do not need Prefect."""
        return [part for part in (self.mlflow, *self.servers.values()) if part]


def plan_services(configs: Mapping[Path, Config], dashboards: Dashboards, server: ServerSettings) -> Services:
    """Raises if a port is in use."""
    configured, taken = configured_api(), dict[int, str]()
    common, secret = _environment(), secrets.token_urlsafe(32)
    from prefect.settings import PREFECT_UI_URL

    links = {
        "Prefect": without_secrets(PREFECT_UI_URL.value() or dashboards.prefect).rstrip("/"),
        "MLflow": without_secrets(mlflow_ui_url(dashboards)),
    }
    prefect, mlflow, environment, api = None, None, common, f"{dashboards.prefect}/api"
    # A profile may name this very server, for the sake of Prefect's own commands.
    if configured and not (is_same_api(configured, api) and _is_free(_port_of(dashboards.prefect))):
        api = configured.rstrip("/")
    else:
        # A dashboard in Prefect's profile is another server's, which must not be sent the secret.
        ui = without_secrets(common.get("PREFECT_UI_URL", dashboards.prefect)).rstrip("/")
        environment = _for_own_prefect(common, api, ui) | client_settings(secret)
        prefect = _prefect(dashboards.prefect, environment | {SECRET_VARIABLE: secret}, taken)
        links["Prefect"] = sign_in_url(ui, secret)
    if not common.get("MLFLOW_TRACKING_URI", "").startswith("http"):
        mlflow = _mlflow(dashboards.mlflow, common | {SECRET_VARIABLE: secret}, taken)
        links["MLflow"] = sign_in_url(links["MLflow"], secret)
    command = f"prefect worker start --pool {POOL} --type process --install-policy never".split()
    worker = SupervisedProcess("the worker", [*_PYTHON, *command], environment, "started!")
    servers = dict(_servers(configs, server, common, taken))  # they may face the network, and get no secret
    return Services(prefect, mlflow, worker, servers, environment, api, secret, links)


def _environment() -> dict[str, str]:
    environment = {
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


def _for_own_prefect(environment: Mapping[str, str], api: str, ui: str) -> dict[str, str]:
    """Without the user's settings that are meant for another server."""
    kept = {name: value for name, value in environment.items() if name not in FOR_ANOTHER_SERVER}
    return {"PREFECT_HOME": str(home() / "prefect"), **kept, "PREFECT_API_URL": api, "PREFECT_UI_URL": ui}


def _prefect(address: str, environment: dict[str, str], taken: dict[int, str]) -> SupervisedProcess:
    settings = {
        "PREFECT_UI_STATIC_DIRECTORY": str(home() / "prefect" / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_API_URL": "/api",  # so the dashboard calls the address that it was loaded from
    }
    listener = _claim(_port_of(address), "Prefect", "--prefect-port", taken)
    command = [*_PYTHON, "ctrflow.stack.prefect_app"]
    return SupervisedProcess(
        "Prefect", command, settings | environment, f"{address}/api/health", listener=listener
    )


def _mlflow(address: str, environment: dict[str, str], taken: dict[int, str]) -> SupervisedProcess:
    listener = _claim(_port_of(address), "MLflow", "--mlflow-port", taken)
    command = [*_PYTHON, "ctrflow.stack.mlflow_app"]
    return SupervisedProcess("MLflow", command, environment, f"{address}/health", listener=listener)


def _servers(
    configs: Mapping[Path, Config],
    first: ServerSettings,
    environment: Mapping[str, str],
    taken: dict[int, str],
) -> Iterator[tuple[str, SupervisedProcess]]:
    """Each takes two ports: for HTTP, and for gRPC."""
    for number, (path, config) in enumerate(configs.items()):
        port = first.port + 2 * number
        _claim(port, f"the server of {config.name}", "--port", taken).close()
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
        part = SupervisedProcess(
            f"the server of {config.name}",
            [*_PYTHON, "ctrflow", "serve", config.name, *flags],
            environment,
            "Serving ",
            "Waiting for ",
        )
        yield f"http://{host}:{port}", part


def _port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) != 0


def _claim(port: int, part: str, flag: str, taken: dict[int, str]) -> socket.socket:
    """A socket that listens on loopback, whatever `--host` says of the model servers."""
    if not 0 < port < 65536 or port in taken:
        cause = f"also for {taken[port]}" if port in taken else "not from 1 to 65535"
        raise InputError(f"Port {port}, for {part}, is {cause}. Pick another with {flag}.")
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(
            f"Port {port}, for {part}, cannot be used: {cause}. Pick another with {flag}."
        ) from None
    taken[port] = part
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit this
    return listener
