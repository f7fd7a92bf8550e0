"""A worker's queue, in this process, so that what arrives together is under the test's control."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from ctrflow import CtrflowError, InputError
from ctrflow.serving.observability.model_metrics import model_families
from ctrflow.serving.protocol.limits import Refusal
from ctrflow.serving.protocol.requests import DecodedRequest, PendingRequest
from ctrflow.serving.protocol.sampling import is_sampled
from ctrflow.serving.runtime import batching
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion, WorkerConfig
from ctrflow.serving.runtime.service import LARGE_BYTES, Service
from ctrflow.serving.settings import ServerSettings
from tests.serving.traffic import ROWS


@pytest.fixture
def service(built, tmp_path):
    config = WorkerConfig(
        settings=ServerSettings(model="ads"),
        name="ads",
        slot=0,
        counters=tmp_path,
        is_loopback=True,
        listener=0,
        grpc_address="",
    )
    made = Service(config)
    made.swap(made.load(ModelSet(champion=ModelVersion(name="ads", version="1", folder=built.bundle))))
    return made


def pending(rows, size=10):
    return PendingRequest(lambda: DecodedRequest(rows), size)


def together(service, requests):
    async def send():
        return await asyncio.gather(
            *(service.submit(pending(rows)) for rows in requests), return_exceptions=True
        )

    return asyncio.run(send())


def runs(service):
    """How many times the model ran, and on how many rows."""
    numbers = service.metrics._counters.totals()["batch_rows"]
    return numbers[:-1].sum(), numbers[-1]


def test_a_lone_request_is_answered_in_the_loops_next_turn(service):
    async def send():
        answer = service.submit(pending(ROWS[:1]))
        await asyncio.sleep(0)
        return answer.done()

    assert asyncio.run(send())


def test_what_arrives_together_is_one_batch_and_a_bad_request_fails_alone(service, expected):
    bad, *good = together(service, [[ROWS[0] | {"price": "x"}], *([row] for row in ROWS)])
    assert isinstance(bad, InputError)
    np.testing.assert_allclose([answer.scores["score"][0] for answer in good], expected, atol=1e-6)
    assert runs(service) == (1, 20)


def test_a_row_that_overflows_the_model_fails_alone(service, expected):
    bundle = service.loaded.champion.bundle
    poisoned, score = bundle.encode_rows([ROWS[3]]).dense[0, 0], bundle.backend.score
    bundle.backend.score = lambda batch, _: np.where(batch.dense[:, :1] == poisoned, np.nan, score(batch))
    answers = together(service, [[row] for row in ROWS])
    assert isinstance(answers.pop(3), CtrflowError)
    np.testing.assert_allclose(
        [answer.scores["score"][0] for answer in answers], np.delete(expected, 3), atol=1e-6
    )


@pytest.mark.parametrize(("size", "fits"), [(1, batching.MAX_REQUESTS), (300_000, 4)])
def test_a_full_queue_refuses_at_once_and_recovers(service, size, fits):
    """A new queue estimates a megabyte a second."""

    async def send():
        answers = [service.submit(pending([], size)) for _ in range(fits)]
        with pytest.raises(Refusal) as caught:
            service.submit(pending([], size))
        assert service.metrics._counters.totals()["queue_requests"] == fits
        await asyncio.gather(*answers)
        await service.submit(pending(ROWS, size))
        return caught.value.status

    assert asyncio.run(send()) == 503
    assert service.metrics._counters.totals()["queue_requests"] == 0


def test_requests_that_are_slower_than_their_bytes_say_are_refused_in_time(service, monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(batching, "time", clock)

    def work(requests):
        clock.now += sum(request.decode() for request in requests)
        return ["scored"] * len(requests)

    async def send():
        queue = batching.BatchQueue(work, 1.0, service.metrics)
        await queue.submit(PendingRequest(lambda: 0.001, 50_000_000))
        slow = [queue.submit(PendingRequest(lambda: 0.9, 400_000)) for _ in range(10)]
        return await asyncio.gather(*slow, return_exceptions=True)

    assert [getattr(answer, "status", answer) for answer in asyncio.run(send())] == ["scored"] * 3 + [503] * 7


def test_a_version_number_that_is_used_again_gets_its_own_counters(service, every_operator):
    service.swap(
        service.load(ModelSet(champion=ModelVersion(name="ads", version="1", folder=every_operator.bundle)))
    )
    together(service, [ROWS])
    values = next(model_families([service.loaded.champion.metrics])).samples
    assert {sample.labels["column"]: sample.value for sample in values} == dict.fromkeys(
        ["price", "user", "city", "tags", "time"], 20
    )


def test_small_requests_pass_a_large_one_and_a_cancelled_one_is_not_scored(service):
    release = threading.Event()

    async def send():
        large = service.submit(
            PendingRequest(lambda: release.wait(60) and DecodedRequest(ROWS), LARGE_BYTES + 1)
        )
        service.submit(pending(ROWS)).cancel()
        await service.submit(pending(ROWS[:1]))
        assert not large.done()
        release.set()
        await large

    asyncio.run(send())
    assert runs(service) == (2, 21)


def test_a_share_of_keys_is_that_share_and_only_grows():
    few, more, others = (
        {key for key in range(20_000) if is_sampled(percent, str(key), purpose)}
        for percent, purpose in ((5, "canary 2"), (20, "canary 2"), (20, "canary 3"))
    )
    assert few < more
    assert (len(few), len(more), len(more & others)) == pytest.approx((1000, 4000, 800), rel=0.1)
