import pytest

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.promotion import PromotionConfig
from ctrflow.data.splitting.stage import read_part
from ctrflow.errors import InputError
from ctrflow.evaluation.gate import serving_checks
from ctrflow.evaluation.gate.serving_checks import Latency, check_latency, check_parity, compare_latency


@pytest.fixture
def sample(built):
    return next(read_part(built.split, "test"))[:20]


def test_parity_fails_when_export_or_requests_differ(built, sample, monkeypatch):
    bundle, config = Bundle(built.bundle), PromotionConfig()
    assert check_parity(bundle, sample, config).status == "passed"

    bundle.manifest = bundle.manifest.model_copy(update={"parity": (2e-4, 1e-3)})
    assert check_parity(bundle, sample, config).status == "passed"
    assert check_parity(bundle, sample, PromotionConfig(parity_tolerance=1e-4)).status == "failed"

    score_rows = bundle.score_rows
    monkeypatch.setattr(bundle, "score_rows", lambda rows: score_rows(rows) + 0.01 * (len(rows) == 1))
    found = check_parity(bundle, sample, config)
    assert (found.status, found.figures["request_difference"]) == ("failed", pytest.approx(0.01, abs=1e-5))


def test_a_bundle_that_refuses_its_own_test_rows_fails(built, sample, monkeypatch):
    def refuse(self, rows):
        raise InputError("no such column.")

    monkeypatch.setattr(Bundle, "score_rows", refuse)
    found = check_parity(Bundle(built.bundle), sample, PromotionConfig())
    assert (found.status, found.reason) == (
        "failed",
        "test rows cannot be scored as requests: no such column",
    )


@pytest.mark.parametrize(
    ("times", "settings", "status"),
    [
        ([(4, 40), (0.1, 1)], {}, "passed"),  # under the floors
        ([(6, 40), (0.1, 1)], {}, "failed"),
        ([(4, 60), (0.1, 1)], {}, "failed"),
        ([(25, 250), (10, 100)], {}, "passed"),
        ([(25, 250), (10, 100)], {"latency_ratio": 2}, "failed"),
        ([(900, 9000)], {}, "passed"),
        ([(2, 9)], {"max_latency_ms": 1}, "failed"),
    ],
)
def test_latency_limits(times, settings, status):
    assert compare_latency([Latency(*pair) for pair in times], PromotionConfig(**settings)).status == status


@pytest.mark.parametrize(("slow_rounds", "status"), [(20, "passed"), (1000, "failed")])
def test_a_busy_moment_is_not_a_slow_model(built, sample, monkeypatch, slow_rounds, status):
    ours, theirs, rounds = Bundle(built.bundle), Bundle(built.bundle), iter(range(1000))

    def clock(bundle, records):
        return Latency(50, 500) if bundle is ours and next(rounds) < slow_rounds else Latency(1, 10)

    monkeypatch.setattr(serving_checks, "_time", clock)
    assert check_latency([ours, theirs], sample, PromotionConfig()).status == status
