"""The supervisor's thread that renders the status page whenever a worker asks for it."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from ctrflow.errors import CtrflowError
from ctrflow.registry.reference import Reference
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.observability.traffic import Counts, Traffic
from ctrflow.serving.observability.traffic_history import HOUR, TrafficHistory
from ctrflow.serving.rollout.background import in_background
from ctrflow.serving.runtime.commands import WorkerConfig
from ctrflow.serving.runtime.worker_pool import WorkerPool
from ctrflow.serving.status.exchange import DEFAULT_SPAN, POLL_SECONDS, SPANS, PageExchange
from ctrflow.serving.status.facts import Facts, Registered, read_registry
from ctrflow.serving.status.links import Links
from ctrflow.serving.status.page import render_page

log = logging.getLogger(__name__)

REGISTRY_SECONDS = 5  # a page waits this long for the registry, and then shows what was read before


@contextmanager
def rendering_on_request(
    config: WorkerConfig, reference: Reference | None, workers: WorkerPool, metrics: Metrics
) -> Iterator[None]:
    """Answer the workers' requests for the page during the block. A folder has no `reference`."""
    renderer, is_done = _Renderer(config, reference, workers, metrics), threading.Event()
    threading.Thread(target=renderer.run, args=[is_done], daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


class _Renderer:
    def __init__(
        self, config: WorkerConfig, reference: Reference | None, workers: WorkerPool, metrics: Metrics
    ) -> None:
        self._config, self._reference, self._workers, self._metrics = config, reference, workers, metrics
        self._exchange = PageExchange(config.counters)
        self._history = TrafficHistory(config.name, config.settings.traffic)
        self._registered: Registered | None = None
        self._reading: Future[None] | None = None

    def run(self, is_done: threading.Event) -> None:
        with suppress(CtrflowError):  # a folder that cannot be written is reported by the first write
            self._history.forget_old_machines()
        while not is_done.wait(POLL_SECONDS):
            for span in self._exchange.wanted():
                try:
                    self._exchange.deliver(span, self._render(span))
                except Exception:  # no fault of one page may end the thread
                    if not is_done.is_set():
                        log.exception("The status page could not be rendered.")
                        is_done.wait(REGISTRY_SECONDS)
                finally:
                    self._exchange.close_request(span)

    def _render(self, span_name: str) -> str:
        registry_error = self._read_registry() if self._reference else None
        last_hour: Traffic | None = None
        intervals, history_error, now = dict[int, Counts](), None, time.time()
        try:
            span_name = self._default_span(now) if span_name == DEFAULT_SPAN else span_name
            intervals = self._history.intervals(SPANS[span_name].step, SPANS[span_name].start(now))
            last_hour = self._history.summary(SPANS["1h"].start(now))
        except CtrflowError as error:
            span_name, history_error = span_name if span_name in SPANS else "1h", str(error)
        if self._metrics.total("traffic_history_failing"):
            history_error = "The server cannot write it, so this page misses requests. Its log has the cause."
        serving = self._workers.model_set
        facts = Facts(
            now=datetime.fromtimestamp(now, UTC),
            name=self._config.name,
            settings=self._config.settings,
            serving=serving,
            reference=self._reference,
            is_following=bool(self._metrics.total("registry_up")),
            is_stale=bool(self._metrics.total("stale" if serving else "load_failures")),
            registered=self._registered,
            registry_error=registry_error,
            last_hour=last_hour,
            history_error=history_error,
        )
        deployments = self._registered.deployments if self._registered else None
        return render_page(facts, Links.find(facts.name, deployments), span_name, intervals)

    def _default_span(self, now: float) -> str:
        day = SPANS["24h"]
        first = min(self._history.intervals(day.step, day.start(now)), default=now)
        return "24h" if first < now - HOUR else "1h"

    def _read_registry(self) -> str | None:
        """Read the registry anew, and return why that failed if it did. One read runs at a time."""
        if self._reading is None or self._reading.done():
            self._reading = in_background(self._read)
        if not wait([self._reading], REGISTRY_SECONDS).done:
            return f"It has not answered for {REGISTRY_SECONDS} s."
        if error := self._reading.exception():
            # Only ctrflow's own errors are known to hold no password.
            return str(error) if isinstance(error, CtrflowError) else f"It raised {type(error).__name__}."
        return None

    def _read(self) -> None:
        """A read that comes too late for its own page still serves the next one."""
        serving = self._workers.model_set
        self._registered = read_registry(self._config.name, serving.champion if serving else None)
