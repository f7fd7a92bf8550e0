"""The server's Prometheus metrics, summed over its processes."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ctrflow.serving.observability.counters import Counters, SharedHistogram

CANCELLED = 499  # the status of a gRPC call that its client cancelled, or that passed its deadline
PROTOCOLS, STATUSES = ("http", "grpc"), (200, 400, 401, 403, 404, 408, 413, 415, CANCELLED, 500, 503)
SECONDS = SharedHistogram([step * 10.0**power for power in range(-4, 1) for step in (1, 2, 5)])
SIZES = SharedHistogram([2**power for power in range(18)])
_HISTOGRAMS = {
    "queue_seconds": (SECONDS, "Time from a request's arrival to the start of its batch"),
    "batch_requests": (SIZES, "Requests in one run of a model"),
    "batch_rows": (SIZES, "Rows in one run of a model"),
}
_GAUGES = {
    "queue_requests": "Requests that wait for their batch",
    "workers": "Workers that are serving",
    "registry_up": "1 if the last poll of the registry worked, or none is needed",
    "traffic_history_failing": "Workers whose last write to the traffic history failed",
    "stale": "1 if the alias names a version that could not be loaded",
}
_COUNTS = {
    "swaps": "Changes of the champion",
    "load_failures": "Versions that failed their checksums or did not load",
    "worker_restarts": "Workers that died or hung",
    "challenger_errors": "Requests that the champion could score and the challenger could not",
    "challenger_skipped": "Requests that the challenger was spared, since they lacked its new columns",
    "challenger_withdrawals": "Challengers that this server withdrew",
    "shadow_skipped": "Requests that were not shadowed, since the worker was busy",
    "events": "Events that were posted and stored, with any copies",
    "refused_event_requests": "Posts of events that were not stored",
    "logged_rows": "Rows written to the request log",
    "unlogged_rows": "Sampled rows that could not be written to the request log",
}


class Metrics:
    """One process's share of the metrics that belong to no version. Names lack the prefix `ctrflow_`.

    Each worker has a `slot` of its own in `folder`, and the supervisor has the slot after theirs.
    """

    def __init__(self, folder: Path, slot: int) -> None:
        sizes = {
            **{f"{protocol} statuses": len(STATUSES) for protocol in PROTOCOLS},
            **{f"{protocol} seconds": SECONDS.size for protocol in PROTOCOLS},
            **{name: histogram.size for name, (histogram, _) in _HISTOGRAMS.items()},
            **dict.fromkeys([*_GAUGES, *_COUNTS], 1),
        }
        self._counters = Counters(folder, "server", slot, sizes)
        self._own = {name: numbers.data.cast("B").cast("d") for name, numbers in self._counters.own.items()}

    def count_request(self, protocol: str, status: int, seconds: float) -> None:
        """Count a request for scores, which came over "http" or "grpc", under its HTTP status."""
        self._own[f"{protocol} statuses"][STATUSES.index(status)] += 1
        if status == 200:  # quick refusals would make an overloaded server look fast
            SECONDS.add(self._own[f"{protocol} seconds"], seconds)

    def observe(self, name: str, value: float) -> None:
        """Add a value to a histogram."""
        _HISTOGRAMS[name][0].add(self._own[name], value)

    def add(self, name: str, count: int = 1) -> None:
        """Add to a counter or a gauge."""
        self._own[name][0] += count

    def set(self, name: str, value: float) -> None:
        """Set this process's share of a gauge."""
        self._own[name][0] = value

    def total(self, name: str) -> float:
        """Return the sum of a counter or a gauge over all processes."""
        return float(self._counters.totals()[name][0])

    def exposition(self, others: Iterable[Metric]) -> bytes:
        """Return the sums over all processes, and then `others`, in Prometheus's text format."""
        return generate_latest(_Collected([*self._families(), *others]))

    def _families(self) -> Iterator[Metric]:
        totals = self._counters.totals()
        requests = CounterMetricFamily(
            "ctrflow_requests", "Requests for scores", labels=["protocol", "status"]
        )
        seconds = HistogramMetricFamily(
            "ctrflow_request_seconds", "Time from a request's headers to its scores", labels=["protocol"]
        )
        for protocol in PROTOCOLS:
            for status, count in zip(STATUSES, totals[f"{protocol} statuses"], strict=True):
                requests.add_metric([protocol, str(status)], count)
            seconds.add_metric([protocol], *SECONDS.read(totals[f"{protocol} seconds"]))
        yield from (requests, seconds)
        for name, (histogram, text) in _HISTOGRAMS.items():
            yield HistogramMetricFamily(f"ctrflow_{name}", text, *histogram.read(totals[name]))
        yield from (
            GaugeMetricFamily(f"ctrflow_{name}", text, totals[name][0]) for name, text in _GAUGES.items()
        )
        yield from (
            CounterMetricFamily(f"ctrflow_{name}", text, totals[name][0]) for name, text in _COUNTS.items()
        )


class _Collected:
    """A fixed list of metrics, in the form that `generate_latest` takes."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
