"""`ctrflow serve`: the process that holds the ports, watches the registry and keeps the workers running.

The supervisor answers no request, so MLflow, checksums and the rendering of the status page never compete
with scoring for an interpreter. `worker_pool.py` says why this is not uvicorn's or gunicorn's supervisor.
"""

import fcntl
import ipaddress
import logging
import os
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ctrflow.bundle.format.manifest import Manifest, bundle_digest, verify
from ctrflow.data.values.columns import fold
from ctrflow.errors import InputError, quote
from ctrflow.registry.reference import Reference, parse_model
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.rollout.registry_watcher import RegistryWatcher
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion, WorkerConfig
from ctrflow.serving.runtime.ports import address_of, bind_http, reserve_grpc
from ctrflow.serving.runtime.worker_pool import WorkerPool
from ctrflow.serving.settings import ServerSettings
from ctrflow.serving.status.renderer import rendering_on_request

log = logging.getLogger(__name__)

STEP_SECONDS = 0.1  # between two health checks of the workers
DIGEST_LENGTH = 12  # a folder's version is the start of its digest


class _Terminated(BaseException):
    """SIGTERM arrived while the server was starting."""


def serve(settings: ServerSettings) -> None:
    """Run the server until SIGTERM, after which this returns, or Ctrl-C, which raises KeyboardInterrupt."""
    model = parse_model(settings.model)
    if settings.tries_challenger and not isinstance(model, Reference):
        raise InputError("--shadow and --canary need a registered name, since the challenger is an alias.")
    if settings.request_log:
        _check_writable(settings.request_log)
    signal.signal(signal.SIGTERM, _terminate)
    name = model.name if isinstance(model, Reference) else Manifest.read(model).name
    with suppress(_Terminated), ExitStack() as stack:
        counters = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ctrflow-counters-")))
        stack.callback(os.close, held := os.open(counters, os.O_RDONLY))
        fcntl.flock(held, fcntl.LOCK_SH)  # systemd clears old temporary folders, unless they are locked
        http = stack.enter_context(bind_http(settings))
        grpc = stack.enter_context(reserve_grpc(settings, http))
        metrics = Metrics(counters, settings.worker_count)
        config = WorkerConfig(
            settings=settings,
            name=name,
            slot=0,
            counters=counters,
            listener=http.fileno(),
            is_loopback=ipaddress.ip_address(http.getsockname()[0]).is_loopback,
            grpc_address=address_of(grpc),
        )
        workers = WorkerPool(
            [config.model_copy(update={"slot": n}) for n in range(settings.worker_count)], metrics
        )
        stack.callback(workers.stop)
        stack.callback(http.close)  # this runs first, so that the port closes when the workers close it
        reference = model if isinstance(model, Reference) else None
        stack.enter_context(rendering_on_request(config, reference, workers, metrics))

        watcher = None
        if isinstance(model, Reference):
            if settings.wait:  # "Serving" may be long in coming, and gRPC may have had to take another port
                log.info("Holding HTTP at %s and gRPC at %s.", address_of(http), config.grpc_address)
            watcher = RegistryWatcher(model, settings.tries_challenger, workers, metrics)
            watcher.start(settings.wait)
        else:
            verify(model)
            version = bundle_digest(model)[:DIGEST_LENGTH]
            workers.swap(ModelSet(champion=ModelVersion(name=name, version=version, folder=model)))
            metrics.set("registry_up", 1)
        workers.check()
        _announce(workers.model_set, address_of(http), config)
        # From here a signal lets the step finish, so that a new champion is also noted as the last good one.
        signals: list[int] = []
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, frame: signals.append(number))
        while not signals:
            time.sleep(STEP_SECONDS)
            withdrawal_reason = workers.check()
            if watcher:
                if withdrawal_reason:
                    watcher.withdraw_challenger(withdrawal_reason)
                watcher.step()
        if signals[0] == signal.SIGINT:
            raise KeyboardInterrupt


def _announce(model_set: ModelSet | None, address: str, config: WorkerConfig) -> None:
    assert model_set
    champion, challenger, settings = model_set.champion, model_set.challenger, config.settings
    log.info(
        "Serving %s (version %s) at http://%s/invocations, with status at /, docs at /docs and gRPC at %s.",
        *(champion.name, champion.version, address, config.grpc_address),
    )
    if challenger:
        log.info("Trying version %s as the challenger.", challenger.version)
    elif settings.tries_challenger:
        log.info(
            "There is no challenger yet. Name one: ctrflow promote %s VERSION --challenger", champion.name
        )
    columns = {fold(column.name) for column in Manifest.read(champion.folder).data.columns}
    if settings.canary_key and fold(settings.canary_key) not in columns:
        log.warning(
            "Warning: the model has no column %s. Requests without it go to the canary at random.",
            quote(settings.canary_key),
        )


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"--request-log {folder} cannot be written: {error.strerror}.") from None


def _terminate(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated
