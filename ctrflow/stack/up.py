"""Starting the parts in order, keeping them running, and stopping them."""

import logging
import os
import re
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock

from ctrflow.config.loading import load_configs
from ctrflow.config.schema import Config
from ctrflow.dashboards import Dashboards, being_up, refuse_a_second
from ctrflow.environment import disable_telemetry, home, keep_loopback_off_proxies, make_private_folder
from ctrflow.errors import CtrflowError, InputError
from ctrflow.flows.guard import client_settings
from ctrflow.serving.settings import ServerSettings
from ctrflow.stack.processes import SupervisedProcess
from ctrflow.stack.runs import Runs
from ctrflow.stack.services import LOOPBACK, Services, plan_services

log = logging.getLogger(__name__)

START_SECONDS = 300


def up(paths: Sequence[Path], prefect_port: int, mlflow_port: int, server: ServerSettings) -> None:
    """Until Ctrl-C or SIGTERM. `server` holds the settings of the first model server."""
    configs = load_configs(paths)
    refuse_a_second()
    disable_telemetry()
    keep_loopback_off_proxies()
    dashboards = Dashboards(
        prefect=f"http://{LOOPBACK}:{prefect_port}", mlflow=f"http://{LOOPBACK}:{mlflow_port}"
    )
    plan = plan_services(configs, dashboards, server)
    _check_schedules(configs)
    _close_output_to_others()
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: signals.append(number))
    own_server = {"api": plan.api, "shares_database": plan.shares_database} if plan.prefect else {}
    runs, noted = Runs(plan.api), dashboards.model_copy(update=own_server)
    with being_up(noted, plan.secret), _as_prefects_client(plan):
        try:
            _start(plan, configs, runs, signals)
            _keep_running(plan, runs, signals)
        finally:
            log.info("Stopping.")
            _stop([plan.worker, *plan.others])
            _tell_of_warnings(plan)
            _end_runs(plan, runs, "CANCELLED", "`ctrflow up` was stopped.")
            _stop([plan.prefect] if plan.prefect else [])


def _check_schedules(configs: Mapping[Path, Config]) -> None:
    """Deploying would too, but only once Prefect's server has started."""
    from ctrflow.flows.schedules import schedules_of

    for path, config in configs.items():
        schedules_of(config.schedule, path)


def _as_prefects_client(plan: Services) -> AbstractContextManager[object]:
    """Sets up this process's own calls. They are not retried, since a dead part must be restarted at once."""
    from prefect.settings import temporary_settings

    credentials = client_settings(plan.secret) if plan.prefect else {}
    return temporary_settings({"client.max_retries": 0, **credentials})


def _start(plan: Services, configs: Mapping[Path, Config], runs: Runs, signals: list[int]) -> None:
    log.info(
        "%-9s Prefect, MLflow, a worker and the model server; logs are in %s", "starting", home() / "logs"
    )
    # The first client and the first server each create their tables, which no other may do meanwhile.
    make_private_folder(home() / "prefect")
    with FileLock(home() / "prefect" / ".lock"):
        if plan.prefect:
            plan.prefect.start()
        _call(["-c", "from ctrflow.registry.client import create_tables; create_tables()"], plan.environment)
        for part in plan.others:
            part.start()
        _wait_for([plan.prefect], signals)
    if not signals:
        _call(["-m", "ctrflow", "deploy", *map(str, configs)], plan.environment)
        _end_runs(plan, runs, "CRASHED", "It was under way when `ctrflow up` last ended.")
        plan.worker.start()
    _wait_for([*plan.others, plan.worker], signals)
    if not signals:
        print(_addresses(plan, configs), flush=True)


def _keep_running(plan: Services, runs: Runs, signals: list[int]) -> None:
    for turn in takewhile(lambda _: not signals, count()):
        _tell_of_warnings(plan)
        for part in filter(None, [plan.prefect, plan.worker, *plan.others]):
            part.tend()
            if part.is_due:
                _restart(part, plan, runs)
        if turn % 25 == 0:
            runs.tell_of_ended()
        time.sleep(0.2)


def _tell_of_warnings(plan: Services) -> None:
    for part in (plan.worker, *plan.servers.values()):
        part.tell_of_warnings()


def _restart(part: SupervisedProcess, plan: Services, runs: Runs) -> None:
    if part is plan.worker:
        if plan.prefect and not plan.prefect.is_ready():
            return  # once there is a new worker, its runs could not be told from the dead ones
        _end_runs(plan, runs, "CRASHED", "Its worker died.")
    with suppress(OSError):  # as on a full disk. It stays due
        part.start()


def _stop(parts: Sequence[SupervisedProcess]) -> None:
    for part in parts:
        part.ask_to_stop()
    for part in parts:
        part.wait_for_end()


def _end_runs(plan: Services, runs: Runs, state: str, message: str) -> None:
    if plan.prefect:  # on the user's own server, the pool may have other workers
        runs.end_all(state, message)


def _call(arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    """In a process of its own, so that this one does not hold MLflow and torch for good."""
    command = [sys.executable, "-P", *arguments]
    done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)
    *lines, last = done.stderr.strip().split("\n")
    if done.returncode:
        raise (InputError if done.returncode == 2 else CtrflowError)(last.removeprefix("ctrflow: "))
    for line in filter(None, [*lines, last]):
        log.info("%s", line)


def _wait_for(parts: Sequence[SupervisedProcess | None], signals: list[int]) -> None:
    deadline = time.monotonic() + START_SECONDS
    for part in filter(None, parts):
        while not signals and (part.status is not None or not part.is_ready()):
            if part.status is not None or time.monotonic() > deadline:
                raise CtrflowError(f"{part.name} did not start: {part.last_words()} See {part.log}.")
            time.sleep(0.2)


def _close_output_to_others() -> None:
    """The addresses hold the secret, and `ctrflow up > FILE` makes a file that every account can read."""
    if stat.S_ISREG(mode := os.fstat(sys.stdout.fileno()).st_mode) and mode & 0o077:
        try:
            os.fchmod(sys.stdout.fileno(), stat.S_IMODE(mode) & 0o700)
        except PermissionError:
            if mode & stat.S_IROTH:
                raise InputError(
                    "Every account can read the file that the output goes to, and it would hold the "
                    "dashboards' secret. Ask its owner to run `chmod o-r` on it, or use another file."
                ) from None


def _addresses(plan: Services, configs: Mapping[Path, Config]) -> str:
    lines = list(plan.links.items())
    for config, (address, part) in zip(configs.values(), plan.servers.items(), strict=True):
        grpc = found[0] if (found := re.search(r" and gRPC at \S+\d", part.said())) else ""
        waits = " (once it has a champion)" * (not part.has_said("Serving "))
        lines.append((config.name, f"{address}/invocations{grpc}{waits}"))
    table = "".join(f"\n  {title:<9} {address}" for title, address in lines)
    return f"\nReady. Ctrl-C stops everything.{table}"
