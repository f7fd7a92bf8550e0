"""A worker's counting of its requests for the traffic history."""

import asyncio
import logging
import time
from collections.abc import Sequence

from ctrflow.errors import CtrflowError, InputError, MissingColumn, quote
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.observability.traffic import OK, Answer, Counts, latency_bin
from ctrflow.serving.observability.traffic_history import TrafficHistory
from ctrflow.serving.runtime.loaded_models import ServedModel

log = logging.getLogger(__name__)

WRITE_SECONDS = 5  # between two writes. A worker that is killed loses the counts since the last one
_ANSWERED = Answer(OK)


class TrafficRecorder:
    """Counts in memory, and writes in another thread. Call its methods only in the event loop's thread."""

    def __init__(self, history: TrafficHistory, metrics: Metrics) -> None:
        self._history, self._metrics, self._counts, self._has_failed = history, metrics, Counts(), False
        self._models: Sequence[ServedModel] = ()

    def watch(self, models: Sequence[ServedModel]) -> None:
        """Count the scores of these models from now on, in place of the earlier ones."""
        self._collect_scores()
        self._models = models

    def count(self, status: int, seconds: float, error: BaseException | None) -> None:
        """Count a request for scores, which took `seconds` and failed with `error` if it failed."""
        if status == OK:
            self._counts.answers[_ANSWERED] += 1
            self._counts.latencies[latency_bin(seconds)] += 1
        else:
            self._counts.answers[Answer(status, self._detail(error))] += 1

    async def keep_writing(self) -> None:
        """Write the counts every few seconds, until this is cancelled."""
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            await self.write()

    async def write(self) -> None:
        """Add the counts so far to the history. If that fails they are lost, and the first failure warns."""
        self._collect_scores()
        counts, self._counts = self._counts, Counts()
        if not (counts.answers or counts.scored_rows):
            return
        try:
            await asyncio.to_thread(self._history.add, counts, time.time())
            self._has_failed = False
        except CtrflowError as error:
            if not self._has_failed:
                log.warning("Warning: %s", error)
            self._has_failed = True
        self._metrics.set("traffic_history_failing", self._has_failed)

    def _collect_scores(self) -> None:
        for model in self._models:
            rows, score_sum = model.metrics.take_new_scores()
            if rows:
                self._counts.add_scores(model.version, rows, score_sum)

    def _detail(self, error: BaseException | None) -> str:
        """Name the column at fault only if a model reads it, so that clients cannot fill the history."""
        if isinstance(error, MissingColumn):
            column, text = error.name, "the column {} is missing"
        else:
            column, text = (error.column or "" if isinstance(error, InputError) else ""), "a bad value in {}"
        is_read = any(column in model.required_columns for model in self._models)
        return text.format(quote(column)) if is_read else ""
