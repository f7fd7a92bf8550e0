"""What every flow does around its work: it logs to Prefect, retries what may pass, and leaves a report."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

from prefect.events import emit_event
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from ctrflow.config.data import Duration
from ctrflow.config.loading import load_config
from ctrflow.data.sources.locations import without_secrets
from ctrflow.environment import home
from ctrflow.errors import CtrflowError, InputError, TransientError
from ctrflow.evaluation.reports.markdown import as_text
from ctrflow.flows.catalogue import PREFIX, WORK_ENDED
from ctrflow.flows.redacting import redact, redact_run_logs
from ctrflow.registry.amending import run_of
from ctrflow.registry.tracking import Point, RunLog, RunPlace, log_run, operations_experiment
from ctrflow.stages import using_stages
from ctrflow.tasks.pipelines import Pipeline, opened
from ctrflow.tasks.provenance import provenance
from ctrflow.tasks.reporting import leave_artifact, leave_report
from ctrflow.tasks.results import Result

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Result)
# NumPy, safetensors and SQLite each have their own words for it, and no number.
_FULL = re.compile(r"No space left|quota exceeded|disk is full|disk I/O error|\d+ requested and \d+ written")


def options(name: str) -> dict[str, Any]:
    return {"name": PREFIX + name, "flow_run_name": _model_name, "persist_result": False}


def run_flow(config: str, work: Callable[[Pipeline], R], uses_stages: bool = True) -> R:
    """Prefect's record of the run has only the config's path, since a URL in it may hold a secret."""
    with _watched():
        known = opened.get()
        pipeline = known if known and str(known.path) == config else Pipeline.open(config)

        def attempt() -> R:
            with using_stages() if uses_stages else nullcontext():
                return work(pipeline)

        return _reported(_with_retries(attempt, pipeline.written.retries), pipeline)


def run_flow_once(work: Callable[[], R]) -> R:
    """For a person's decision. A rollback that was tried again could go back twice."""
    with _watched():
        return _reported(work(), None)


def _with_retries(attempt: Callable[[], R], pauses: Sequence[Duration]) -> R:
    """All of the work, since its finished stages are reused and a changed file must be listed anew.
    Prefect's own retries of a flow could not tell bad input from an outage.
    """
    for number, pause in enumerate(pauses, 1):
        try:
            with _naming_a_full_disk():
                return attempt()
        except TransientError as error:
            log.warning("Warning: %s Retry %d of %d is in %g s.", error, number, len(pauses), pause.seconds)
        time.sleep(pause.seconds)
    with _naming_a_full_disk():
        return attempt()


@contextmanager
def _naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _FULL.search(str(error)):
            raise TransientError(
                f"A disk is full, most likely that of {home()}. Make room, as with `ctrflow clean`."
            ) from error
        raise


def _reported(result: R, pipeline: Pipeline | None) -> R:
    place: RunPlace | None = None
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
            place = log_run(operations_experiment(result.name), _flow(), run)
    except (CtrflowError, OSError) as error:  # the work is done
        log.warning("Warning: the report did not reach MLflow: %s", error)
    leave_report(_flow(), result, place)
    return result


@contextmanager
def _watched() -> Iterator[None]:
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # or it would be silent for four minutes
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    redact_run_logs()
    logger, handler = logging.getLogger("ctrflow"), _ToPrefect(str(flow_run.id))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    except Exception as error:
        text = as_text(cause := without_secrets(str(error)))
        leave_artifact(
            _flow(),
            name := _model_name(),
            f"# {_flow()}: {as_text(name)}: failed\n\n{text}\n",
            f"failed. {cause}",
        )
        if cause != str(error):  # Prefect stores the error's text as the message of the run's state
            raise (InputError if isinstance(error, InputError) else CtrflowError)(cause) from None
        raise
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        emit_event(WORK_ENDED, {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"})


class _ToPrefect(APILogHandler):
    """Our threads have no run context, so the handler knows its run."""

    def __init__(self, run: str) -> None:
        super().__init__()
        self._run = run

    def emit(self, record: logging.LogRecord) -> None:
        redact(record := copy(record))
        record.flow_run_id = self._run
        super().emit(record)


def _flow() -> str:
    return str(flow_run.flow_name).removeprefix(PREFIX)


def _model_name() -> str:
    if "name" in (parameters := flow_run.parameters):
        return str(parameters["name"])
    try:
        return load_config(Path(parameters["config"])).name
    except InputError:
        return Path(parameters["config"]).stem
