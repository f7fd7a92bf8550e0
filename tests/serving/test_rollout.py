"""When a rollout withdraws its challenger. The latency probes run on a clock that only the models move."""

from types import SimpleNamespace

import pytest

from ctrflow import InputError
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.rollout import rollout
from ctrflow.serving.settings import ServerSettings

OUTPUTS = {"score": 0}


class Model:
    def __init__(self, clock, asleep, awake):
        self.clock, self.seconds, self.outputs = clock, (asleep, awake), OUTPUTS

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


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (
            InputError('"private" is no time.', row=1, column="time"),
            "column time: a value that it cannot read",
        ),
        (InputError('"private" is no time.'), "unreadable input"),
        (KeyError("private"), "KeyError"),
    ],
)
def test_the_reason_for_a_withdrawal_holds_no_value_of_a_client(tmp_path, error, cause):
    champion = challenger = SimpleNamespace(required_columns=["time"], outputs=OUTPUTS)
    settings = ServerSettings(model="ads", canary=5)
    tried = rollout.Rollout(champion, challenger, settings, Metrics(tmp_path, 0), None)
    for _ in range(rollout.MIN_ERRORS):
        assert tried.withdrawal_reason is None
        tried.record_failure(error, [{"time": "private"}])
    assert tried.withdrawal_reason == f"it failed 5 of 5 requests that the champion could score: {cause}"
