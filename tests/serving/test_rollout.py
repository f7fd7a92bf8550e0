"""The latency probes, on a clock that only the models move."""

from types import SimpleNamespace

import pytest

from ctrflow.serving.rollout import rollout
from ctrflow.serving.settings import ServerSettings


class Model:
    def __init__(self, clock, asleep, awake):
        self.clock, self.seconds = clock, (asleep, awake)

    def encode(self, rows):
        return rows

    def score(self, requests, is_counted):
        self.clock.now += self.seconds[self.clock.last is self]
        self.clock.last = self


@pytest.mark.parametrize(("awake", "is_withdrawn"), [(0.002, False), (0.007, True)])
def test_a_challenger_that_is_only_slow_to_wake_stays(monkeypatch, awake, is_withdrawn):
    clock = SimpleNamespace(now=0.0, last=None, perf_counter=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr(rollout, "time", clock)
    champion, challenger = Model(clock, 0.002, 0.002), Model(clock, 0.007, awake)
    tried = rollout.Rollout(champion, challenger, ServerSettings(model="ads", canary=5), None, None)
    for _ in range(rollout.PROBE_WINDOW):
        clock.last = None
        tried._is_challenger_first = True  # the champion goes first, so only the second try finds it awake
        tried._compare([], None, is_probe=True)
    assert bool(tried.withdrawal_reason) == is_withdrawn
