"""`ctrflow up`: starting the services in order, keeping them running, and stopping them."""

import logging
import os
import signal
import stat
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock

from ctrflow.config.loading import load_configs
from ctrflow.config.schema import Config
from ctrflow.dashboards import Dashboards, marked_as_up, refuse_second_up
from ctrflow.environment import disable_telemetry, home, keep_loopback_off_proxies, make_private_folder
from ctrflow.errors import CtrflowError, InputError
from ctrflow.flows.guard import client_settings
from ctrflow.serving.settings import ServerSettings
from ctrflow.stack import steps
from ctrflow.stack.processes import SupervisedProcess
from ctrflow.stack.runs import PoolRuns
from ctrflow.stack.services import LOOPBACK, ModelServer, Services, plan_services

log = logging.getLogger(__name__)

START_SECONDS = 300
TURN_SECONDS = 0.2  # between two looks at the services
TURNS_PER_REPORT = 25  # between two questions to Prefect about the runs that have ended


def up(paths: Sequence[Path], prefect_port: int, mlflow_port: int, server: ServerSettings) -> None:
    """Run all services for these configs until Ctrl-C, SIGTERM or SIGHUP.

    `server` holds the settings of the first config's model server. The others differ only in their ports.
    """
    configs = load_configs(paths)
    refuse_second_up()
    disable_telemetry()
    keep_loopback_off_proxies()
    dashboards = Dashboards(
        prefect=f"http://{LOOPBACK}:{prefect_port}", mlflow=f"http://{LOOPBACK}:{mlflow_port}"
    )
    services = plan_services(configs, dashboards, server)
    _check_schedules(configs)
    _close_output_to_others()
    is_stopping, runs = _catch_stop_signals(), PoolRuns(services.api)
    if services.prefect:
        dashboards = dashboards.model_copy(
            update={"api": services.api, "shares_database": services.shares_database}
        )
    with marked_as_up(dashboards, services.secret), _prefect_settings(services):
        try:
            _start(services, list(configs), runs, is_stopping)
            _keep_running(services, runs, is_stopping)
        finally:
            log.info("Stopping.")
            _stop([services.worker, *services.independent])
            _relay_warnings(services)
            _end_runs(services, runs, "CANCELLED", "`ctrflow up` was stopped.")
            _stop([services.prefect] if services.prefect else [])


def _check_schedules(configs: Mapping[Path, Config]) -> None:
    """Raise on a bad cron line. Deploying would too, but only once Prefect's server has started."""
    from ctrflow.flows.schedules import schedules_of

    for path, config in configs.items():
        schedules_of(config.schedule, path)


def _catch_stop_signals() -> Callable[[], bool]:
    """Handle the signals that stop `ctrflow up`, and return a function that says whether one has come."""
    caught: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: caught.append(number))
    return lambda: bool(caught)


def _prefect_settings(services: Services) -> AbstractContextManager[object]:
    """Set up this process's calls to Prefect. None is retried, since that would delay restarting services."""
    from prefect.settings import temporary_settings

    credentials = client_settings(services.secret) if services.prefect else {}
    return temporary_settings({"client.max_retries": 0, **credentials})


def _start(services: Services, configs: list[Path], runs: PoolRuns, is_stopping: Callable[[], bool]) -> None:
    log.info(
        "%-9s Prefect, MLflow, a worker and the model server; logs are in %s", "starting", home() / "logs"
    )
    # The first client and the first server each create their tables, which no other may do meanwhile.
    make_private_folder(home() / "prefect")
    with FileLock(home() / "prefect" / ".lock"):
        if services.prefect:
            services.prefect.start()
        registry = steps.prepare_registry((s.model for s in services.servers), services.environment)
        for process in services.independent:
            process.start()
        if services.prefect:
            _wait_for({services.prefect: services.prefect.is_ready}, is_stopping)
    if is_stopping():
        return
    steps.deploy(configs, services.environment)
    _end_dead_runs(services, runs, "It was under way when `ctrflow up` last ended.")
    services.worker.start()
    conditions: dict[SupervisedProcess, Callable[[], bool]] = {
        **{process: process.is_ready for process in (services.mlflow, services.worker) if process},
        **{
            s.process: partial(_has_server_started, s, s.model in registry.with_champion)
            for s in services.servers
        },
    }
    _wait_for(conditions, is_stopping)
    if not is_stopping():
        print(_addresses(services, registry.runs_page), flush=True)


def _has_server_started(server: ModelServer, has_champion: bool) -> bool:
    """Whether `ctrflow up` has no more reason to wait for a model server.

    A server is ready only once it has loaded a model. So that is not awaited if there
    is no champion, or if the server has warned, as of a champion that it cannot load. It keeps trying.
    """
    server.process.log.relay_warnings()
    return not has_champion or server.process.log.has_warned or server.process.is_ready()


def _wait_for(
    conditions: Mapping[SupervisedProcess, Callable[[], bool]], is_stopping: Callable[[], bool]
) -> None:
    """Wait until each process's condition has held. Raise if a process ends, or after `START_SECONDS`."""
    deadline, pending = time.monotonic() + START_SECONDS, list(conditions)
    while pending and not is_stopping():
        time.sleep(TURN_SECONDS)
        pending = [process for process in pending if not conditions[process]()]
        ended = [process for process in conditions if process.status is not None]
        if ended or (pending and time.monotonic() > deadline):
            failed = (ended or pending)[0]
            raise CtrflowError(
                f"{failed.name} did not start: {failed.log.last_line()} See {failed.log.path}."
            )


def _keep_running(services: Services, runs: PoolRuns, is_stopping: Callable[[], bool]) -> None:
    for turn in takewhile(lambda _: not is_stopping(), count()):
        _relay_warnings(services)
        for process in filter(None, [services.prefect, services.worker, *services.independent]):
            process.check()
            if process.is_restart_due:
                _restart(process, services, runs)
        if turn % TURNS_PER_REPORT == 0:
            runs.report_ended()
        time.sleep(TURN_SECONDS)


def _relay_warnings(services: Services) -> None:
    for process in (services.worker, *(server.process for server in services.servers), *services.feeds):
        process.log.relay_warnings()


def _restart(process: SupervisedProcess, services: Services, runs: PoolRuns) -> None:
    if process is services.worker:
        # The dead worker's runs must be ended first. Later they could not be told from the new worker's.
        if services.prefect and not services.prefect.is_ready():
            return
        _end_dead_runs(services, runs, "Its worker died.")
    with suppress(OSError):  # as on a full disk. The restart then stays due
        process.start()


def _stop(processes: Sequence[SupervisedProcess]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait()


def _end_dead_runs(services: Services, runs: PoolRuns, message: str) -> None:
    """Mark the runs that a dead worker left as crashed, in Prefect and on the status pages."""
    if _end_runs(services, runs, "CRASHED", message):
        with suppress(CtrflowError, OSError):  # the next run that ends notes them too
            steps.note_crashes((server.model for server in services.servers), services.environment)


def _end_runs(services: Services, runs: PoolRuns, state: str, message: str) -> bool:
    """End the pool's runs, and return whether it had any. On the user's own server it has other workers."""
    return services.prefect is not None and runs.end_all(state, message)


def _close_output_to_others() -> None:
    """If stdout is a file, close it to other accounts, since the printed addresses hold the secret."""
    if stat.S_ISREG(mode := os.fstat(sys.stdout.fileno()).st_mode) and mode & 0o077:
        try:
            os.fchmod(sys.stdout.fileno(), stat.S_IMODE(mode) & 0o700)
        except PermissionError:
            if mode & stat.S_IROTH:
                raise InputError(
                    "Every account can read the file that the output goes to, and it would hold the "
                    "dashboards' secret. Ask its owner to run `chmod o-r` on it, or use another file."
                ) from None


def _addresses(services: Services, runs_page: str) -> str:
    """The table that tells the user where each status page, each dashboard and each model server is."""
    has_one = len(services.servers) == 1
    lines = [("Status", f"{s.url}/" + ("" if has_one else f" for {s.model}")) for s in services.servers]
    lines += (services.links | {"MLflow": services.links["MLflow"] + runs_page}).items()
    for server in services.servers:
        waits = "" if server.process.is_ready() else " (once it has a champion)"
        lines.append((server.model, f"{server.url}/invocations and gRPC at {server.grpc_address}{waits}"))
    table = "".join(f"\n  {title:<9} {address}" for title, address in lines)
    return f"\nReady. Ctrl-C stops everything.{table}"
