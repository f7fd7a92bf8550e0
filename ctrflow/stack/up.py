"""Starting the parts in order, keeping them running, and stopping them."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock

from ctrflow.config.loading import load_configs
from ctrflow.config.schema import Config
from ctrflow.dashboards import Dashboards, being_up, refuse_a_second
from ctrflow.data.locations import is_url, without_secrets
from ctrflow.environment import disable_telemetry, home, keep_loopback_off_proxies
from ctrflow.errors import CtrflowError, InputError
from ctrflow.flows.catalogue import POOL
from ctrflow.serving.ports import bind_http
from ctrflow.serving.settings import ServerSettings
from ctrflow.stack.parts import Part
from ctrflow.stack.runs import Runs

log = logging.getLogger(__name__)

LOOPBACK, START_SECONDS = "127.0.0.1", 300
_PYTHON = (sys.executable, "-P", "-m")


@dataclass(frozen=True)
class Plan:
    prefect: Part | None  # None if the environment names a server
    mlflow: Part | None
    worker: Part
    servers: dict[str, Part]  # by address
    environment: Mapping[str, str]


def up(paths: Sequence[Path], prefect_port: int, mlflow_port: int, server: ServerSettings) -> None:
    """Until Ctrl-C or SIGTERM. `server` holds the settings of the first model server."""
    configs = load_configs(paths)
    refuse_a_second()
    disable_telemetry()
    keep_loopback_off_proxies()
    dashboards = Dashboards(
        prefect=f"http://{LOOPBACK}:{prefect_port}", mlflow=f"http://{LOOPBACK}:{mlflow_port}"
    )
    plan = _plan(configs, dashboards, server)
    others = [part for part in (plan.mlflow, *plan.servers.values()) if part]
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: signals.append(number))
    runs = Runs(plan.environment["PREFECT_API_URL"].rstrip("/"))
    with being_up(dashboards):
        try:
            log.info(
                "%-9s Prefect, MLflow, a worker and the model server; logs are in %s",
                "starting",
                home() / "logs",
            )
            # The first client and the first server each create their tables, which no other may do meanwhile.
            (home() / "prefect").mkdir(exist_ok=True)
            with FileLock(home() / "prefect" / ".lock"):
                if plan.prefect:
                    plan.prefect.start()
                _call(["-c", "from ctrflow.registry.client import create_tables; create_tables()"], plan)
                for part in others:
                    part.start()
                _wait_for([plan.prefect], signals)
            if not signals:
                _call(["-m", "ctrflow", "deploy", *map(str, configs)], plan)
                _end_runs(plan, runs, "CRASHED", "It was under way when `ctrflow up` last ended.")
                plan.worker.start()
            _wait_for([*others, plan.worker], signals)
            if not signals:
                print(_addresses(plan, configs), flush=True)
            for turn in takewhile(lambda _: not signals, count()):
                if plan.worker.status is not None:
                    _end_runs(plan, runs, "CRASHED", "Its worker died.")
                for part in filter(None, [plan.prefect, plan.worker, *others]):
                    part.tend()
                if turn % 25 == 0:
                    runs.tell_of_ended()
                time.sleep(0.2)
        finally:
            log.info("Stopping.")
            _stop([plan.worker, *others])
            _end_runs(plan, runs, "CANCELLED", "`ctrflow up` was stopped.")
            _stop([plan.prefect] if plan.prefect else [])


def _stop(parts: Sequence[Part]) -> None:
    for part in parts:
        part.ask_to_stop()
    for part in parts:
        part.wait_for_end()


def _end_runs(plan: Plan, runs: Runs, state: str, message: str) -> None:
    if plan.prefect:  # on the user's own server, the pool may have other workers
        runs.end_all(state, message)


def _plan(configs: Mapping[Path, Config], dashboards: Dashboards, server: ServerSettings) -> Plan:
    """Raises if a port is in use."""
    prefect, mlflow, taken = None, None, dict[int, str]()
    environment = {
        "PREFECT_HOME": str(home() / "prefect"),
        "PREFECT_API_URL": f"{dashboards.prefect}/api",
        "PREFECT_WORKER_QUERY_SECONDS": "2",
        "PREFECT_WORKER_PREFETCH_SECONDS": "2",
        "PYTHONUNBUFFERED": "1",
        **{name: value for name, value in os.environ.items() if value},
        "CTRFLOW_HOME": str(home()),
    }
    if relative := re.fullmatch("sqlite:///([^/].*)", environment.get("MLFLOW_TRACKING_URI", "")):
        environment["MLFLOW_TRACKING_URI"] = (
            f"sqlite:///{Path(relative[1]).absolute()}"  # runs start elsewhere
        )
    del environment["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"]  # the parts log to files
    if not os.environ.get("PREFECT_API_URL"):
        port = _claim(int(dashboards.prefect.rpartition(":")[2]), "Prefect", "--prefect-port", taken)
        settings = {
            "PREFECT_UI_STATIC_DIRECTORY": str(home() / "prefect" / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            # By default any web page could call it, and so start commands on this machine.
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{dashboards.prefect},http://localhost:{port}",
        }
        app = ["uvicorn", "--factory", "ctrflow.stack.prefect_app:create_app", "--no-access-log"]
        command = [*_PYTHON, *app, "--host", LOOPBACK, "--port", port]
        prefect = Part("Prefect", command, settings | environment, f"{dashboards.prefect}/api/health")
    if not (store := os.environ.get("MLFLOW_TRACKING_URI", "")).startswith(("http", "databricks")):
        port = _claim(int(dashboards.mlflow.rpartition(":")[2]), "MLflow", "--mlflow-port", taken)
        settings = {
            "MLFLOW_BACKEND_STORE_URI": store
            or f"sqlite:///{home() / 'mlflow.db'}",  # it may hold a password
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # those would take 2 GB
        }
        flags = [
            "--workers",
            "1",
            "--artifacts-destination",
            str(home() / "artifacts"),
            "--uvicorn-opts=--no-access-log",
        ]
        command = [*_PYTHON, "mlflow", "server", "--host", LOOPBACK, "--port", port, *flags]
        mlflow = Part("MLflow", command, settings | environment, f"{dashboards.mlflow}/health")
    worker = [
        *_PYTHON,
        "prefect",
        "worker",
        "start",
        "--pool",
        POOL,
        "--type",
        "process",
        "--install-policy",
        "never",
    ]
    servers = dict(_servers(configs, server, environment, taken))
    return Plan(prefect, mlflow, Part("the worker", worker, environment, "started!"), servers, environment)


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


def _call(arguments: Sequence[str], plan: Plan) -> None:
    """In a process of its own, so that this one does not hold Prefect, MLflow and torch for good."""
    command = [sys.executable, "-P", *arguments]
    done = subprocess.run(
        command, env=plan.environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    *lines, last = done.stderr.strip().split("\n")
    if done.returncode:
        raise (InputError if done.returncode == 2 else CtrflowError)(last.removeprefix("ctrflow: "))
    for line in filter(None, [*lines, last]):
        log.info("%s", line)


def _wait_for(parts: Sequence[Part | None], signals: list[int]) -> None:
    deadline = time.monotonic() + START_SECONDS
    for part in filter(None, parts):
        while not signals and (part.status is not None or not part.is_ready()):
            if part.status is not None or time.monotonic() > deadline:
                raise CtrflowError(f"{part.name} did not start: {part.last_words()} See {part.log}.")
            time.sleep(0.2)


def _addresses(plan: Plan, configs: Mapping[Path, Config]) -> str:
    dashboards = Dashboards.find()
    lines = [("Prefect", dashboards.prefect), ("MLflow", dashboards.mlflow)]
    for config, (address, part) in zip(configs.values(), plan.servers.items(), strict=True):
        lines.append(
            (
                config.name,
                f"{address}/invocations" + " (once it has a champion)" * (not part.has_said("Serving ")),
            )
        )
    table = "".join(f"\n  {title:<9} {without_secrets(address)}" for title, address in lines)
    return f"\nReady. Ctrl-C stops everything.{table}"
