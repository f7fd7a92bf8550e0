"""The metrics of live features. Every worker follows the same store, so any one of them can report these."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from ctrflow.serving.runtime.loaded_models import ServedModel

_GAUGES = {
    "live_age_seconds": "Time since the newest event that the live features have counted",
    "live_lag_seconds": "The lag that the model was trained with, which the age should stay under",
    "live_keys": "Keys that the counters and histories hold",
    "store_up": "1 if the store of events could be read at the last try",
}


def live_families(models: Sequence[ServedModel]) -> Iterator[Metric]:
    """Yields the gauges of those of these versions that have live features."""
    families = [
        GaugeMetricFamily(f"ctrflow_{name}", text, labels=["version"]) for name, text in _GAUGES.items()
    ]
    for model in models:
        if model.follower and (live := model.bundle.live):
            age, lag = live.state.age(int(1000 * time.time())), model.follower.lag
            for family, value in zip(
                families, (age, lag, live.state.keys, model.follower.is_up), strict=True
            ):
                family.add_metric([model.version], value)
    yield from families
