"""A challenger on live traffic: which requests it gets, and whether it must be withdrawn."""

import logging
import re
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import BoundedSemaphore
from typing import Any

from ctrflow.data.readers.json_lines import flatten
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import Column, find_columns, fold
from ctrflow.data.values.ids import read_id
from ctrflow.errors import CtrflowError, InputError, quote
from ctrflow.features.encoder.requests import as_list
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.observability.request_log import RequestLog
from ctrflow.serving.protocol.requests import is_within
from ctrflow.serving.runtime.loaded_models import ServedModel
from ctrflow.serving.settings import ServerSettings

log = logging.getLogger(__name__)

ERROR_WINDOW, MIN_ERRORS, MAX_ERROR_SHARE = 1000, 5, 0.01
PROBE_WINDOW, SLOW_PROBES, MIN_DELAY = 20, 15, 0.001
PROBE_PAUSE, PROBE_SHARE = 0.05, 0.05  # seconds between probes; and their share of a worker's time, at most
BACKLOG = 8

_beside = ThreadPoolExecutor(1)  # shadows and probes run here, so no client waits for them


class Rollout:
    def __init__(
        self,
        champion: ServedModel,
        challenger: ServedModel,
        settings: ServerSettings,
        metrics: Metrics,
        request_log: RequestLog,
    ) -> None:
        self._champion, self.challenger = champion, challenger
        self._settings, self._metrics, self._log = settings, metrics, request_log
        self._has_told_of_columns = False
        self._key = Column(name=settings.canary_key, role="categorical") if settings.canary_key else None
        self._errors: deque[bool] = deque(maxlen=ERROR_WINDOW)
        self._probes: deque[tuple[float, float]] = deque(maxlen=PROBE_WINDOW)
        self._next_probe, self._is_challenger_first, self._room = 0.0, False, BoundedSemaphore(BACKLOG)
        self.withdrawal: str | None = None

    def takes(self, key: str | None, rows: Any, request_id: str) -> bool:
        """Each version gets other keys, so the same users do not meet every canary."""
        if self.withdrawal or not self._settings.canary:
            return False
        key = key or (_first_id(self._key, rows) if self._key else None) or request_id
        return is_within(self._settings.canary, key, f"canary {self.challenger.version}")

    def follow(self, rows: Any, request_id: str, is_canary: bool, is_busy: bool) -> None:
        """After a request was answered. Probes go on when busy, since a slow challenger may be the cause."""
        if is_canary:
            self._errors.append(False)
        if self.withdrawal:
            return
        is_wanted = not is_canary and is_within(self._settings.shadow, request_id, "shadow")
        is_shadow = is_wanted and not is_busy
        is_probe = (is_canary or is_wanted) and time.monotonic() >= self._next_probe
        if (is_shadow or is_probe) and self._room.acquire(blocking=False):
            self._next_probe = float("inf") if is_probe else self._next_probe
            running = _beside.submit(self._compare, rows, request_id if is_wanted else None, is_probe)
            running.add_done_callback(lambda _: self._room.release())
        elif is_wanted:
            self._metrics.add("shadow_skipped")

    def record_failure(self, error: Exception, rows: Any) -> None:
        """The challenger failed a request that the champion could score.

        Lacking a new column is no fault of the challenger's, which waits for the callers to send it.
        """
        if isinstance(error, InputError) and (missing := _missing_column(self.challenger.columns, rows)):
            self._metrics.add("challenger_skipped")
            if not self._has_told_of_columns:
                self._has_told_of_columns = True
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
            cause = str(error) if isinstance(error, CtrflowError) else type(error).__name__
            # The reason is stored in the registry, where a client's value does not belong.
            cause = re.sub(r"(, column .*?): .*", r"\1: a value that it cannot read", cause, flags=re.S)
            share = f"{errors} of {len(recent)}"
            self.withdrawal = f"it failed {share} requests that the champion could score: {cause}"

    def _compare(self, rows: Any, shadowed_id: str | None, is_probe: bool) -> None:
        """A probe times both models on one request, in turns, so that traffic and noise hit both alike."""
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
                    self._log.add(shadowed_id, "shadow", model, encoded, scores)
            if is_probe:
                self._record_probe(seconds[self._champion], seconds[self.challenger], rows)
        finally:
            if is_probe:
                self._next_probe = began + max(PROBE_PAUSE, (time.monotonic() - began) / PROBE_SHARE)

    def _record_probe(self, champion: float, challenger: float, rows: Any) -> None:
        most = self._settings.max_slowdown

        def is_slow(theirs: float, ours: float) -> bool:
            return ours > max(most * theirs, theirs + MIN_DELAY)

        # With less traffic, its threads are more often asleep, and a busy machine is slow to wake them.
        if is_slow(champion, challenger):
            started = time.perf_counter()
            self.challenger.score([self.challenger.encode(rows)], is_counted=False)
            challenger = min(challenger, time.perf_counter() - started)
        self._probes.append((champion, challenger))
        slow = sorted((ours, theirs) for theirs, ours in self._probes if is_slow(theirs, ours))
        if len(slow) >= SLOW_PROBES:
            ours, theirs = slow[len(slow) // 2]
            self.withdrawal = (
                f"it took over {most:g} times as long as the champion on {len(slow)} of {len(self._probes)} "
                f"requests, typically {1000 * ours:.1f} ms against {1000 * theirs:.1f}"
            )


def _missing_column(needed: list[str], rows: Any) -> str | None:
    """One that these records or columns lack. Names are matched as the encoder matches them."""
    for record in rows if isinstance(rows, list) else [rows]:
        if not record.keys() >= set(needed):
            with suppress(InputError):  # a name that is given twice is not missing
                found = find_columns(needed, list(flatten(record)), "The input")
                if missing := next((name for name in needed if name not in found), None):
                    return missing
    return None


def _first_id(column: Column, rows: Any) -> str | None:
    """Spelt as the encoder spells it, so that 7, 7.0 and "7" are one key."""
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
