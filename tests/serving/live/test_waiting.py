"""Requests that come while a worker is behind the store."""

import asyncio
import threading

import numpy as np
import pytest

from ctrflow.serving.live.counting import BatchCounter
from ctrflow.serving.protocol.requests import DecodedRequest, PendingRequest
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion, WorkerConfig
from ctrflow.serving.runtime.service import Service
from ctrflow.serving.settings import ServerSettings
from tests.news import DAYS, as_requests, replayed_scores
from tests.serving.live.test_follower import LAST, post


@pytest.mark.parametrize("canary", [0, 100])
def test_a_replayed_request_waits_for_the_events_and_holds_up_no_request_for_now(
    news, canary, tmp_path, monkeypatch
):
    settings = ServerSettings(model="news", canary=canary)
    unused = {"listener": -1, "is_loopback": True, "grpc_address": ""}
    service = Service(WorkerConfig(settings=settings, name="news", counters=tmp_path, slot=0, **unused))
    champion, challenger = (ModelVersion(name="news", version=v, folder=news.bundle) for v in "12")
    service.swap(service.load(ModelSet(champion=champion, challenger=challenger if canary else None)))
    may_count, count = threading.Event(), BatchCounter.count
    monkeypatch.setattr(BatchCounter, "count", lambda *arguments: may_count.wait(60) and count(*arguments))
    post(service.loaded.champion.follower.store, service.loaded.champion.bundle, DAYS[1])

    def submit(log):
        return asyncio.create_task(
            service.score(PendingRequest(lambda: DecodedRequest(as_requests(log)), 100))
        )

    async def replay_beside_the_present():
        replayed = submit(LAST)
        for _ in range(3):
            await submit(LAST.drop_columns("shown_at"))
        assert not replayed.done()
        may_count.set()
        return await replayed

    scored = asyncio.run(replay_beside_the_present())
    expected = replayed_scores(news.bundle, DAYS[1], tmp_path)[-len(LAST) :]
    np.testing.assert_allclose(scored.scores["score"], expected, atol=1e-6)
    assert (scored.model_version, service.withdrawal_reason) == ("2" if canary else "1", None)
