"""Keeping the secrets in URLs out of Prefect's records of a run: its parameters and its logs."""

import logging
import traceback
from collections.abc import Callable
from typing import Annotated, Any

from prefect import Flow
from pydantic import Field

from ctrflow.data.sources.urls import without_secrets
from ctrflow.errors import CtrflowError

# Matches a URL that has a password or a query.
URL_WITH_SECRET = r"://[^/:]*:[^/]*@|://[^/:]*:(?!\d*/|:).*@|https?://.*\?|://.*\?[\w.%-]+="

# A parameter that is a path or a URL. Prefect's server checks the schema before it stores a run, so the
# dashboard's form and the API refuse a URL with a secret. A call from the command line skips the schema.
Location = Annotated[
    str | None,
    Field(
        json_schema_extra={
            "not": {
                "description": "Prefect would store this URL's secret. Put the URL in the config instead.",
                "type": "string",
                "pattern": URL_WITH_SECRET,
            }
        }
    ),
]

_redacted_runs: set[str] = set()  # the ids of ctrflow's flow runs in this process


class RedactingFlow(Flow[..., Any]):
    """A flow that gets its arguments as they are, while Prefect records them without their secrets."""

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Give Prefect the parameters to store, with the secrets taken out of URLs."""
        serialized = super().serialize_parameters(parameters)
        return {key: without_secrets(v) if isinstance(v, str) else v for key, v in serialized.items()}


def redacting_flow(**options: Any) -> Callable[[Callable[..., Any]], RedactingFlow]:
    """A decorator like Prefect's `flow`, for a flow whose parameters may be URLs."""
    return lambda function: RedactingFlow(fn=function, **options)


def redact_run_logs(run: str) -> None:
    """Redact what Prefect itself logs from now on of the flow run with the id `run`, and of its tasks.

    Prefect logs a failure's traceback, in which a library's error may quote a URL or a config's line.
    """
    _redacted_runs.add(run)
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_redact_if_ours)  # a filter is added only once


def redact(record: logging.LogRecord) -> None:
    """Take the secrets out of the URLs in the record's message and traceback, in place.

    An error that ctrflow explains loses its traceback, which would only bury the explanation.
    """
    text = record.getMessage()
    if record.exc_info and record.exc_info[1] and not isinstance(record.exc_info[1], CtrflowError):
        text += "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
    record.msg, record.args, record.exc_info, record.exc_text = without_secrets(text), None, None, None


def _redact_if_ours(record: logging.LogRecord) -> bool:
    if str(getattr(record, "flow_run_id", "")) in _redacted_runs:
        redact(record)
    return True
