"""What every flow does around its work: it logs to Prefect, retries what may pass, and leaves a report."""

import errno
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from copy import copy
from functools import partial
from typing import Any, TypeVar

from prefect.client.schemas.objects import State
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

from ctrflow.config.values import Duration
from ctrflow.environment import home
from ctrflow.errors import InputError, TransientError
from ctrflow.flows.catalogue import WORK_ENDED
from ctrflow.flows.ending import end_crashed_run, end_with_error, end_with_result
from ctrflow.flows.naming import run_name
from ctrflow.flows.redacting import redact, redact_run_logs
from ctrflow.flows.states import emit_completed
from ctrflow.stages import using_stages
from ctrflow.tasks.names import PREFIX
from ctrflow.tasks.pipelines import Pipeline, opened
from ctrflow.tasks.progress_artifacts import wait_for_last_updates
from ctrflow.tasks.reporting import limit_mlflow_retries
from ctrflow.tasks.results import Result
from ctrflow.warning_feed import feed_warnings_to_up

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Result)
# NumPy, safetensors and SQLite report a full disk without an errno, each in its own words.
_FULL = re.compile(r"No space left|quota exceeded|disk is full|disk I/O error|\d+ requested and \d+ written")


def options(name: str) -> dict[str, Any]:
    """The arguments of Prefect's `@flow` for the flow `name`."""
    return {
        "name": PREFIX + name,
        "flow_run_name": run_name,
        "persist_result": False,
        "on_completion": [emit_completed],
        "on_crashed": [end_crashed_run],
    }


def run_flow(config: str, work: Callable[[Pipeline], R], uses_stages: bool = True) -> State[R]:
    """Do a flow's `work` on the pipeline whose config is at the path `config`, with retries and a report.

    Flows take the path because Prefect stores their parameters, and a URL in a config may hold a secret.
    While work that `uses_stages` runs, cleaning deletes no stage.

    Returns:
        The run's final state. When a flow returns it, Prefect gives the flow's caller the result of `work`,
        or raises its error.
    """

    def attempt(pipeline: Pipeline) -> R:
        with _explaining_full_disk(), using_stages() if uses_stages else nullcontext():
            return work(pipeline)

    with _logging_to_prefect():
        try:
            known = opened.get()
            pipeline = known if known and str(known.path) == config else Pipeline.open(config)
            result = _with_retries(partial(attempt, pipeline), pipeline.written.retries)
        except Exception as error:
            return end_with_error(error)
        return end_with_result(result, pipeline)


def run_flow_once(work: Callable[[], R]) -> State[R]:
    """Do a flow's `work` with a report but no retry. A rollback that was tried again could go back twice."""
    with _logging_to_prefect():
        try:
            result = work()
        except Exception as error:
            return end_with_error(error)
        return end_with_result(result, None)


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


@contextmanager
def _logging_to_prefect() -> Iterator[None]:
    """Send ctrflow's log to the flow run during the block, and then emit `WORK_ENDED`."""
    limit_mlflow_retries()
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    redact_run_logs(str(flow_run.id))
    feed_warnings_to_up()
    logger, handler = logging.getLogger("ctrflow"), _RunLogHandler(str(flow_run.id))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        wait_for_last_updates()
        logger.removeHandler(handler)
        logger.setLevel(level)
        emit_event(WORK_ENDED, {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"})


class _RunLogHandler(APILogHandler):
    """Sends redacted records to one flow run, from any thread.

    Other threads inherit neither the run nor Prefect's settings, so the handler holds both. Without the
    server's address, Prefect would start a server of its own, which asks for no secret.
    """

    def __init__(self, run: str) -> None:
        super().__init__()
        self._run, self._context = run, copy_context()

    def emit(self, record: logging.LogRecord) -> None:
        redact(record := copy(record))
        record.flow_run_id = self._run
        self._context.copy().run(super().emit, record)
