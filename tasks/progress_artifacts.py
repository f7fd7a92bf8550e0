"""Showing a task's progress in Prefect, as a progress artifact for each piece of work that lasts a while.

Each artifact is sent by a thread of its own, so a server that is slow or down holds up no task.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import cast
from uuid import UUID

from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.runtime import task_run

from ctrflow.data.sources.urls import without_secrets
from ctrflow.markdown import as_text
from ctrflow.progress import Work, listening

log = logging.getLogger(__name__)

DELAY_SECONDS = 3.0  # shorter work gets no artifact
UPDATE_SECONDS = 5.0
LAST_UPDATE_SECONDS = 3.0  # how long the end of a flow waits for the last updates

_senders: dict[threading.Thread, Work] = {}  # the threads that are running


@contextmanager
def sending_progress() -> Iterator[None]:
    """Sends the progress of the work that starts during the block to the current task run, if any."""
    context, task = copy_context(), task_run.id  # the context holds the run and the server's address

    def follow(work: Work) -> None:
        if task and task_run.id in (task, None):  # a thread that the task has started knows of no task
            sender = threading.Thread(target=context.copy().run, args=(_send_until_ended, work), daemon=True)
            _senders[sender] = work
            sender.start()

    with listening(follow):
        yield


def wait_for_last_updates() -> None:
    """Gives the artifacts of ended work a moment to arrive, since the server may stop with the flow."""
    deadline = time.monotonic() + LAST_UPDATE_SECONDS
    for sender, work in _senders.copy().items():
        if work.ended.is_set():
            sender.join(max(deadline - time.monotonic(), 0))


def _send_until_ended(work: Work) -> None:
    try:
        if work.ended.wait(DELAY_SECONDS):
            return
        artifact = _send(work, None)
        while not work.ended.wait(UPDATE_SECONDS):
            artifact = _send(work, artifact)
        _send(work, artifact)
    finally:
        del _senders[threading.current_thread()]


def _send(work: Work, artifact: UUID | None) -> UUID | None:
    """Updates `artifact`, or creates it. Returns its id, or None if it could not be created yet."""
    percent, description = round(100 * work.share, 1), as_text(f"{work.title}: {work.describe()}")
    try:
        if artifact is None:
            return cast(UUID, create_progress_artifact(percent, description=description))
        update_progress_artifact(artifact, percent, description)
    except Exception as error:  # the next update makes up for this one
        log.debug("Progress did not reach Prefect: %s", without_secrets(str(error)))
    return artifact
