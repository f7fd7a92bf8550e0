"""What every flow does around its work: it logs to Prefect, retries what may pass, and leaves a report."""

import errno
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

from prefect.events import emit_event
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_chain,
    wait_fixed,
)

from ctrflow.config.loading import load_config
from ctrflow.config.values import Duration
from ctrflow.data.sources.urls import without_secrets
from ctrflow.environment import home
from ctrflow.errors import CtrflowError, InputError, TransientError
from ctrflow.evaluation.reports.markdown import as_text
from ctrflow.flows.catalogue import PREFIX, WORK_ENDED
from ctrflow.flows.redacting import redact, redact_run_logs
from ctrflow.registry.amending import run_of
from ctrflow.registry.tracking import Point, RunIds, RunLog, log_run, operations_experiment
from ctrflow.stages import using_stages
from ctrflow.tasks.pipelines import Pipeline, opened
from ctrflow.tasks.progress_artifacts import wait_for_last_updates
from ctrflow.tasks.provenance import provenance
from ctrflow.tasks.reporting import leave_artifact, leave_report
from ctrflow.tasks.results import Result
from ctrflow.warning_feed import feed_warnings_to_up

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Result)
# NumPy, safetensors and SQLite report a full disk without an errno, each in its own words.
_FULL = re.compile(r"No space left|quota exceeded|disk is full|disk I/O error|\d+ requested and \d+ written")


def options(name: str) -> dict[str, Any]:
    """The arguments of Prefect's `@flow` for the flow `name`. Each run is named after its model."""
    return {"name": PREFIX + name, "flow_run_name": _model_name, "persist_result": False}


def run_flow(config: str, work: Callable[[Pipeline], R], uses_stages: bool = True) -> R:
    """Do a flow's `work` on the pipeline whose config is at the path `config`, with retries and a report.

    Flows take the path because Prefect stores their parameters, and a URL in a config may hold a secret.
    While work that `uses_stages` runs, cleaning deletes no stage.
    """
    with _logging_to_prefect():
        known = opened.get()
        pipeline = known if known and str(known.path) == config else Pipeline.open(config)

        def attempt() -> R:
            with _explaining_full_disk(), using_stages() if uses_stages else nullcontext():
                return work(pipeline)

        return _report(_with_retries(attempt, pipeline.written.retries), pipeline)


def run_flow_once(work: Callable[[], R]) -> R:
    """Do a flow's `work` with a report but no retry. A rollback that was tried again could go back twice."""
    with _logging_to_prefect():
        return _report(work(), None)


def _with_retries(attempt: Callable[[], R], pauses: Sequence[Duration]) -> R:
    """Call `attempt`, and call it again after each of the `pauses` while it raises `TransientError`.

    The whole flow is repeated, since finished stages are reused and a changed file must be listed anew.
    Prefect's retries do not fit: a flow's cannot tell bad input from an outage, and are fixed before the
    config is read, while a task's would repeat only that task.
    """

    def warn(state: RetryCallState) -> None:
        assert state.outcome
        error, number = state.outcome.exception(), state.attempt_number
        log.warning(
            "Warning: %s Retry %d of %d is in %g s.", error, number, len(pauses), state.upcoming_sleep
        )

    retrying = Retrying(
        retry=retry_if_exception_type(TransientError),
        wait=wait_chain(*(wait_fixed(pause.seconds) for pause in pauses), wait_fixed(0)),
        stop=stop_after_attempt(len(pauses) + 1),
        before_sleep=warn,
        reraise=True,
    )
    return retrying(attempt)


@contextmanager
def _explaining_full_disk() -> Iterator[None]:
    """Turn any library's error about a full disk into a `TransientError`."""
    try:
        yield
    except Exception as error:
        # The message of an InputError may quote a user's value, so only the library's error behind it counts.
        cause = error.__cause__ if isinstance(error, InputError) else error
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _FULL.search(str(cause)):
            raise TransientError(
                f"A disk is full, most likely that of {home()}. Make room, as with `ctrflow clean`."
            ) from error
        raise


def _report(result: R, pipeline: Pipeline | None) -> R:
    """Leave the result in MLflow, unless its version's run has it, and as a Prefect artifact. Return it."""
    place: RunIds | None = None
    try:
        if result.has_own_run and result.version:
            place = run_of(result.name, result.version)
        else:
            tags = {"ctrflow.outcome": result.verdict, "ctrflow.reason": result.reason}
            points = [Point(name, value) for name, value in result.figures().items()]
            run = RunLog(
                {"version": result.version},
                provenance(pipeline) | tags,
                points,
                {"result.json": result.model_dump_json(indent=1)},
                {},
            )
            place = log_run(operations_experiment(result.name), _flow_name(), run)
    except (CtrflowError, OSError) as error:  # the work is done, so the run must not fail
        log.warning("Warning: the report did not reach MLflow: %s", error)
    leave_report(_flow_name(), result, place)
    return result


@contextmanager
def _logging_to_prefect() -> Iterator[None]:
    """Send ctrflow's log to the flow run, leave an artifact if the block fails, and emit `WORK_ENDED`."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # MLflow's default takes four minutes
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    redact_run_logs()
    feed_warnings_to_up()
    logger, handler = logging.getLogger("ctrflow"), _RunLogHandler(str(flow_run.id))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    except Exception as error:
        flow, name, cause = _flow_name(), _model_name(), without_secrets(str(error))
        report = f"# {flow}: {as_text(name)}: failed\n\n{as_text(cause)}\n"
        leave_artifact(flow, name, report, f"failed. {cause}")
        if cause != str(error):  # Prefect stores the error's text as the message of the run's state
            raise (InputError if isinstance(error, InputError) else CtrflowError)(cause) from None
        raise
    finally:
        wait_for_last_updates()
        logger.removeHandler(handler)
        logger.setLevel(level)
        emit_event(WORK_ENDED, {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"})


class _RunLogHandler(APILogHandler):
    """Sends redacted records to one flow run. It holds the run's id, which other threads cannot look up."""

    def __init__(self, run: str) -> None:
        super().__init__()
        self._run = run

    def emit(self, record: logging.LogRecord) -> None:
        redact(record := copy(record))
        record.flow_run_id = self._run
        super().emit(record)


def _flow_name() -> str:
    return str(flow_run.flow_name).removeprefix(PREFIX)


def _model_name() -> str:
    """The model that this flow run is about, or the config's file name if the config cannot be read."""
    if "name" in (parameters := flow_run.parameters):
        return str(parameters["name"])
    try:
        return load_config(Path(parameters["config"])).name
    except InputError:
        return Path(parameters["config"]).stem
