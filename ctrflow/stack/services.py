"""Which services `ctrflow up` runs, with the command, ports, environment and health check of each."""

import ipaddress
import logging
import os
import re
import secrets
import socket
import sys
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.dashboards import Dashboards, is_same_api, mlflow_ui_url
from ctrflow.data.sources.urls import is_url, without_secrets
from ctrflow.environment import home
from ctrflow.errors import InputError
from ctrflow.flows.catalogue import POOL
from ctrflow.flows.embedded import FOR_ANOTHER_SERVER, configured_api
from ctrflow.flows.guard import SECRET_VARIABLE, client_settings, sign_in_url
from ctrflow.serving.live.store import STORE
from ctrflow.serving.runtime.ports import address_of, bind_http, reserve_grpc
from ctrflow.serving.settings import ServerSettings
from ctrflow.stack.health import route_answers, worker_is_online
from ctrflow.stack.processes import SupervisedProcess

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_PYTHON = (sys.executable, "-P", "-m")


@dataclass(frozen=True)
class ModelServer:
    """The `ctrflow serve` of one config, and the addresses at which it will listen."""

    model: str
    url: str
    grpc_address: str
    process: SupervisedProcess


@dataclass(frozen=True)
class Services:
    """Everything that one `ctrflow up` runs. `plan_services` makes this record, and starts nothing."""

    prefect: SupervisedProcess | None  # None if Prefect's settings name a server
    mlflow: SupervisedProcess | None  # None if MLFLOW_TRACKING_URI names a server
    worker: SupervisedProcess
    servers: list[ModelServer]
    feeds: list[SupervisedProcess]  # for each config with live features, the process that ingests new files
    environment: Mapping[str, str] = field(repr=False)  # for the worker, and the steps before it starts
    api: str  # the address of Prefect's API
    secret: str = field(repr=False)  # what the dashboards ask for
    links: dict[str, str] = field(repr=False)  # each dashboard's title, and the address that signs a user in

    @property
    def shares_database(self) -> bool:
        """Whether the user has moved Prefect's database out of the home, so that other homes may use it."""
        is_named = any(
            re.fullmatch(r"PREFECT_\w*DATABASE_(CONNECTION_URL|NAME)", key) for key in self.environment
        )
        return is_named or self.environment["PREFECT_HOME"] != str(home() / "prefect")

    @property
    def independent(self) -> list[SupervisedProcess]:
        """The services that run without Prefect: MLflow, the model servers and their feeds."""
        return [*filter(None, [self.mlflow]), *(server.process for server in self.servers), *self.feeds]


def plan_services(configs: Mapping[Path, Config], dashboards: Dashboards, server: ServerSettings) -> Services:
    """Decide which services are needed, and take the dashboards' ports. A port in use raises `InputError`.

    `server` holds the settings of the first config's model server.
    """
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
    # The model servers may face the network, so they get the dashboard's address but not its secret.
    for_servers = common | {"PREFECT_UI_URL": links["Prefect"].partition("/?")[0]}
    servers = list(_servers(configs, server, for_servers, taken))
    feeds = [_feed(path, config, common) for path, config in configs.items() if config.features.live]
    return Services(
        prefect, mlflow, _worker(api, environment), servers, feeds, environment, api, secret, links
    )


def _environment() -> dict[str, str]:
    """The variables that all services share: the user's, with absolute paths and a quicker worker."""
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
    environment.pop("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", None)  # the services log to files
    return environment


def _for_own_prefect(environment: Mapping[str, str], api: str, ui: str) -> dict[str, str]:
    """Point an environment at the Prefect server of `ctrflow up`, without settings meant for another."""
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
    is_healthy = partial(route_answers, f"{address}/api/health")
    return SupervisedProcess("Prefect", command, settings | environment, is_healthy, listener)


def _mlflow(address: str, environment: dict[str, str], taken: dict[int, str]) -> SupervisedProcess:
    listener = _claim(_port_of(address), "MLflow", "--mlflow-port", taken)
    command = [*_PYTHON, "ctrflow.stack.mlflow_app"]
    is_healthy = partial(route_answers, f"{address}/health")
    return SupervisedProcess("MLflow", command, environment, is_healthy, listener)


def _worker(api: str, environment: dict[str, str]) -> SupervisedProcess:
    name = f"ctrflow-up-{uuid.uuid4()}"  # new at each start, since the API lists dead workers for a while
    command = f"prefect worker start --name {name} --pool {POOL} --type process --install-policy never"
    is_healthy = partial(worker_is_online, api, name)
    return SupervisedProcess("the worker", [*_PYTHON, *command.split()], environment, is_healthy)


def _feed(path: Path, config: Config, environment: Mapping[str, str]) -> SupervisedProcess:
    command = [*_PYTHON, "ctrflow", "ingest", str(path), "--watch"]
    return SupervisedProcess(f"the feed of {config.name}", command, environment, lambda: True)


def _servers(
    configs: Mapping[Path, Config],
    first: ServerSettings,
    environment: Mapping[str, str],
    taken: dict[int, str],
) -> Iterator[ModelServer]:
    """Yield a model server for each config. Each takes two ports, for HTTP and for gRPC."""
    for number, (path, config) in enumerate(configs.items()):
        name, port = f"the server of {config.name}", first.port + 2 * number
        _claim(port, name, "--port", taken).close()
        traffic = config.monitor.traffic_folder(path.parent)
        changes = {"port": port, "wait": True, "traffic": traffic, **_request_log(path, config)}
        settings = first.model_copy(update=changes)
        # The server's own calls check its host and its token, and pick another gRPC port if need be.
        with bind_http(settings) as http, reserve_grpc(settings, http) as grpc:
            settings = settings.model_copy(update={"grpc_port": grpc.getsockname()[1]})
            grpc_address, health = address_of(grpc), f"http://{_reachable_address(http)}/v2/health/ready"
        command = [*_PYTHON, "ctrflow", "serve", config.name, *_flags(settings)]
        store = {STORE: config.serving.store} if config.serving.store else {}  # a bundle lacks its password
        process = SupervisedProcess(name, command, {**store, **environment}, partial(route_answers, health))
        host = f"[{first.host}]" if ":" in first.host else first.host
        yield ModelServer(config.name, f"http://{host}:{port}", grpc_address, process)


def _request_log(path: Path, config: Config) -> dict[str, object]:
    """The changes to a server's settings that turn on the request log of the config at `path`."""
    if not (folder := config.monitor.request_log):
        return {}
    if is_url(folder):
        text = "Warning: the server of %s logs no requests, since monitor.request_log is no local folder."
        log.warning(text, config.name)
        return {}
    return {"request_log": path.parent / Path(folder).expanduser(), "log_percent": config.monitor.log_percent}


def _flags(settings: ServerSettings) -> list[str]:
    """The flags of `ctrflow serve` that give these settings. The token travels in the environment."""
    fields = settings.model_dump(exclude={"model", "token"}, exclude_defaults=True)
    return [f"--{key.replace('_', '-')}" + f"={value}" * (value is not True) for key, value in fields.items()]


def _reachable_address(bound: socket.socket) -> str:
    """The address at which this machine reaches a socket, which may be bound to all interfaces."""
    host, port = bound.getsockname()[:2]
    if not ipaddress.ip_address(host).is_unspecified:
        return address_of(bound)
    return f"[::1]:{port}" if bound.family == socket.AF_INET6 else f"{LOOPBACK}:{port}"


def _port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) != 0


def _claim(port: int, service: str, flag: str, taken: dict[int, str]) -> socket.socket:
    """Listen on a port of loopback, whatever `--host` says, or raise an error that names `flag`.

    `taken` maps the ports that were claimed so far to their services, and gains this one.
    """
    if not 0 < port < 65536 or port in taken:
        cause = f"also for {taken[port]}" if port in taken else "not from 1 to 65535"
        raise InputError(f"Port {port}, for {service}, is {cause}. Pick another with {flag}.")
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(
            f"Port {port}, for {service}, cannot be used: {cause}. Pick another with {flag}."
        ) from None
    taken[port] = service
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit this
    return listener
