"""A challenger on live traffic: which requests it gets, and whether it must be withdrawn."""

import logging
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import itemgetter
from threading import BoundedSemaphore
from typing import Any

from ctrflow.data.readers.json_lines import flatten
from ctrflow.data.types.id import read_id
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import Column, find_columns, fold
from ctrflow.errors import CtrflowError, InputError, quote
from ctrflow.evaluation.ab_test.draws import Draw
from ctrflow.features.encoder.selecting import as_list
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.observability.request_log import RequestLog
from ctrflow.serving.protocol.sampling import hash_key, is_sampled
from ctrflow.serving.runtime.loaded_models import ServedModel
from ctrflow.serving.settings import ServerSettings

log = logging.getLogger(__name__)

# A challenger is withdrawn for 5 or more errors that are also over 1% of its last 1,000 requests,
MIN_ERRORS, MAX_ERROR_SHARE, ERROR_WINDOW = 5, 0.01, 1000
# or for being slow in 15 of the last 20 latency probes.
SLOW_PROBES, PROBE_WINDOW = 15, 20
MIN_DELAY_SECONDS = 0.001  # a challenger that is not this much slower than the champion never counts as slow
PROBE_PAUSE_SECONDS = 0.05  # at least, between two probes
PROBE_SHARE = 0.05  # of a worker's time, at most
MAX_BACKLOG = 8  # shadow requests and probes that may wait for the background thread

_background = ThreadPoolExecutor(1)  # shadows and probes run here, so no client waits for them


class Rollout:
    """One worker's canary and shadow traffic for one challenger.

    The rollout sets `withdrawal_reason` once the challenger has failed too often or is too slow. The
    supervisor reads that in its next health check, and withdraws the challenger from all workers.
    """

    def __init__(
        self,
        champion: ServedModel,
        challenger: ServedModel,
        settings: ServerSettings,
        metrics: Metrics,
        request_log: RequestLog,
    ) -> None:
        self._champion, self.challenger = champion, challenger
        self._settings, self._metrics, self._request_log = settings, metrics, request_log
        self._has_warned_of_columns = False
        self._key_column = (
            Column(name=settings.canary_key, role="categorical") if settings.canary_key else None
        )
        self._errors: deque[bool] = deque(maxlen=ERROR_WINDOW)  # whether each recent request failed
        # The champion's seconds and the challenger's, in each recent probe.
        self._probes: deque[tuple[float, float]] = deque(maxlen=PROBE_WINDOW)
        self._next_probe, self._is_challenger_first = 0.0, False
        self._backlog = BoundedSemaphore(MAX_BACKLOG)
        self.withdrawal_reason: str | None = None
        self._lost_outputs = [name for name in champion.outputs if name not in challenger.outputs]
        if self._lost_outputs and settings.canary:
            message = "Warning: the challenger, version %s, lacks the output %s, so it answers no request."
            log.warning(message, challenger.version, quote(self._lost_outputs[0]))

    def draw(self, key: str | None, rows: Any, request_id: str) -> Draw | None:
        """Decide which arm of the canary gets this request, or return None if there is no canary.

        The routing key is `key`, or else the first row's `--canary-key` column, or else the request's id.
        Each version draws other keys, so that the same users do not get every canary.
        """
        if self.withdrawal_reason or self._lost_outputs or not self._settings.canary:
            return None
        key = key or (_first_id(self._key_column, rows) if self._key_column else None)
        percent, purpose = self._settings.canary, f"canary {self.challenger.version}"
        return Draw(
            "challenger" if is_sampled(percent, key or request_id, purpose) else "champion",
            hash_key(key, purpose) >> 1 if key else None,  # it must fit a signed integer
            int(self._champion.version),
            int(self.challenger.version),
            percent,
        )

    def after_scoring(self, rows: Any, request_id: str, is_canary: bool, is_busy: bool) -> None:
        """Count an answered request, and start its shadow scoring or a latency probe if either is due.

        A busy worker skips shadow scoring. It still probes, since a slow challenger may be why it is busy.
        """
        if is_canary:
            self._errors.append(False)
        if self.withdrawal_reason:
            return
        is_in_sample = not is_canary and is_sampled(self._settings.shadow, request_id, "shadow")
        is_shadow = is_in_sample and not is_busy
        is_probe = (is_canary or is_in_sample) and time.monotonic() >= self._next_probe
        if (is_shadow or is_probe) and self._backlog.acquire(blocking=False):
            self._next_probe = float("inf") if is_probe else self._next_probe
            running = _background.submit(self._compare, rows, request_id if is_in_sample else None, is_probe)
            running.add_done_callback(lambda _: self._backlog.release())
        elif is_in_sample:
            self._metrics.add("shadow_skipped")

    def record_failure(self, error: Exception, rows: Any) -> None:
        """Count a request that the champion could score and the challenger could not.

        A request that lacks a new column is no fault of the challenger's, and is counted only as skipped.
        """
        if isinstance(error, InputError) and (
            missing := _missing_column(self.challenger.required_columns, rows)
        ):
            self._metrics.add("challenger_skipped")
            if not self._has_warned_of_columns:
                self._has_warned_of_columns = True
                log.warning(
                    "Warning: the challenger, version %s, needs the column %s. "
                    "It skips the requests that lack it.",
                    *(self.challenger.version, quote(missing)),
                )
            return
        self._errors.append(True)
        self._metrics.add("challenger_errors")
        recent = list(self._errors)
        if (errors := sum(recent)) >= MIN_ERRORS and errors > MAX_ERROR_SHARE * len(recent):
            share, cause = f"{errors} of {len(recent)}", _public_cause(error)
            self.withdrawal_reason = f"it failed {share} requests that the champion could score: {cause}"

    def _compare(self, rows: Any, shadowed_id: str | None, is_probe: bool) -> None:
        """Score `rows` with the challenger, and log the scores if the request is a shadow.

        A probe also times the champion on the same rows. The two take turns to go first, so that traffic
        and noise hit both alike.
        """
        self._is_challenger_first ^= is_probe
        models = [self._champion, self.challenger] if is_probe else [self.challenger]
        seconds, began = {}, time.monotonic()
        try:
            for model in reversed(models) if self._is_challenger_first else models:
                is_shadow, started = model is self.challenger and shadowed_id is not None, time.perf_counter()
                try:
                    scores = model.score([encoded := model.encode(rows)], is_counted=is_shadow)
                except Exception as error:
                    return self.record_failure(error, rows) if is_shadow else None
                seconds[model] = time.perf_counter() - started
                if is_shadow and shadowed_id:
                    self._errors.append(False)
                    self._request_log.add(shadowed_id, "shadow", model, encoded, scores)
            if is_probe:
                self._record_probe(seconds[self._champion], seconds[self.challenger], rows)
        finally:
            if is_probe:
                self._next_probe = began + max(PROBE_PAUSE_SECONDS, (time.monotonic() - began) / PROBE_SHARE)

    def _record_probe(self, champion: float, challenger: float, rows: Any) -> None:
        """Record each model's seconds for `rows`, and decide whether the challenger is too slow."""
        most = self._settings.max_slowdown

        def is_slow(champion: float, challenger: float) -> bool:
            return challenger > max(most * champion, champion + MIN_DELAY_SECONDS)

        # A slow challenger gets a second try. With its smaller share of the traffic, its threads are more
        # often asleep, and a busy machine is slow to wake them.
        if is_slow(champion, challenger):
            started = time.perf_counter()
            self.challenger.score([self.challenger.encode(rows)], is_counted=False)
            challenger = min(challenger, time.perf_counter() - started)
        self._probes.append((champion, challenger))
        slow = sorted((probe for probe in self._probes if is_slow(*probe)), key=itemgetter(1))
        if len(slow) >= SLOW_PROBES:
            champion, challenger = slow[len(slow) // 2]
            self.withdrawal_reason = (
                f"it took over {most:g} times as long as the champion on {len(slow)} of {len(self._probes)} "
                f"requests, typically {1000 * challenger:.1f} ms against {1000 * champion:.1f}"
            )


def _public_cause(error: Exception) -> str:
    """Describe a failure for the registry, where a client's values do not belong."""
    if isinstance(error, InputError):
        return f"column {error.column}: a value that it cannot read" if error.column else "unreadable input"
    return str(error) if isinstance(error, CtrflowError) else type(error).__name__


def _missing_column(needed: list[str], rows: Any) -> str | None:
    """Return a needed column that `rows` lack. Names are matched as the encoder matches them."""
    for record in rows if isinstance(rows, list) else [rows]:
        if not record.keys() >= set(needed):
            with suppress(InputError):  # a name that is given twice is not missing
                found = find_columns(needed, list(flatten(record)), "The input")
                if missing := next((name for name in needed if name not in found), None):
                    return missing
    return None


def _first_id(column: Column, rows: Any) -> str | None:
    """Return the first row's id in `column`, as the encoder spells it: 7, 7.0 and "7" are one key."""
    named = rows[0] if isinstance(rows, list) and rows else rows
    if not isinstance(named, dict):
        return None
    alike = (value for name, value in named.items() if fold(name) == fold(column.name))
    value = named[column.name] if column.name in named else next(alike, None)
    if named is rows:
        cells = as_list(value)
        cells = cells.to_pylist() if hasattr(cells, "to_pylist") else cells
        value = cells[0] if isinstance(cells, list) and cells else None
    try:
        return read_id(column, value)
    except BadValue:
        return None
