"""The monitor's look at the servers' traffic history, which has the requests that the request log lacks."""

import logging
import time
from typing import NamedTuple

from ctrflow.errors import CtrflowError
from ctrflow.registry.versions import open_model
from ctrflow.serving.observability.traffic import Traffic
from ctrflow.serving.observability.traffic_history import DAY, HOUR, TrafficHistory
from ctrflow.serving.status.monitor_notes import MonitorNote
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.reporting import announce

log = logging.getLogger(__name__)


class ErrorCheck(NamedTuple):
    """The servers' recent traffic, and whether too much of it failed."""

    traffic: Traffic | None  # None if no server has recorded any
    are_too_many: bool
    reason: str | None


def check_errors(pipeline: Pipeline, champion: int, expects_traffic: bool) -> ErrorCheck:
    """Sums up the traffic since the monitor's last run, and announces errors beyond `monitor.error_rate`.

    That time is stretched to an hour, or cut to a day. `expects_traffic` says that a server is known to have
    answered requests, so that a missing history is worth a word.
    """
    config = pipeline.written.monitor
    folder = config.traffic_folder(pipeline.base)
    if not (history := TrafficHistory(pipeline.name, folder)).exists:
        reason = (
            "errors are not checked, since no server has recorded its traffic where the monitor looks. Give "
            "`ctrflow serve --traffic` and monitor.traffic the same folder"
        )
        return ErrorCheck(None, False, reason if expects_traffic or folder else None)
    with open_model(pipeline.name) as model:
        since_last_run = time.time() - last.time.timestamp() if (last := MonitorNote.read(model)) else DAY
    try:
        traffic = history.summary(time.time() - min(max(since_last_run, HOUR), DAY))
    except CtrflowError as error:  # a damaged file must not keep the monitor from looking for drift
        log.warning("Warning: %s", error)
        return ErrorCheck(None, False, f"errors are not checked. {str(error).removesuffix('.')}")
    if are_too_many := traffic.has_too_many_errors(config.error_rate):
        announce("errors", pipeline.name, champion, str(traffic))
    return ErrorCheck(traffic, are_too_many, str(traffic))
