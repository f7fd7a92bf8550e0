"""The traffic history: its arithmetic, its files, and what a real server writes into them."""

import os
import socket
import time
from collections import Counter

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from ctrflow.errors import CtrflowError
from ctrflow.serving.observability.traffic import OK, Answer, Counts, latency_bin
from ctrflow.serving.observability.traffic_history import DAY, HOUR, KEPT, MINUTE, TrafficHistory
from ctrflow.serving.status.exchange import SPANS
from tests.processes import call, serving, wait_for
from tests.serving.traffic import ROWS, arrays, infer, score


def counts(answered=0, refused=0):
    made = Counts(+Counter({Answer(OK): answered, Answer(400, "why"): refused}))
    made.latencies[latency_bin(0.002)] += answered
    made.add_scores("1", 2 * answered + 1, answered / 2)
    return made


@pytest.mark.parametrize("seed", range(3))
def test_each_length_of_interval_adds_up_to_what_all_machines_wrote(tmp_path, monkeypatch, seed):
    rng, history, now = np.random.default_rng(seed), TrafficHistory("ads", tmp_path), time.time()
    written = [(when, counts(*map(int, rng.integers(1, 50, 2)))) for when in now - rng.uniform(0, DAY, 30)]
    for number, (when, some) in enumerate(written):
        monkeypatch.setattr(socket, "gethostname", lambda name=f"pod/{number % 3}": name)
        history.add(some, when)
    assert len(list(history.folder.iterdir())) == 3
    for step in KEPT:
        found = history.intervals(step, now - DAY)
        starts = {when // step * step for when, _ in written}
        assert found == {s: Counts.total(c for when, c in written if s <= when < s + step) for s in starts}


def test_old_counts_and_old_machines_go_but_each_span_stays_whole(tmp_path):
    history, now = TrafficHistory("ads", tmp_path), time.time()
    for days in range(40, -1, -1):
        history.add(counts(1), now - days * DAY)
    for step, kept in KEPT.items():
        assert len(history.intervals(step, 0)) == kept // DAY
    assert all(KEPT[span.step] > span.seconds for span in SPANS.values())
    history.forget_old_machines()
    (path,) = history.folder.iterdir()
    os.utime(path, (now - 32 * DAY,) * 2)
    history.forget_old_machines()
    assert not history.exists


def test_quantiles_are_within_nine_percent():
    seconds = np.random.default_rng(0).lognormal(-6, 1.5, 20_000)
    found = Counts(latencies=Counter(map(latency_bin, seconds)))
    for quantile in (0.01, 0.5, 0.9, 0.99):
        assert found.latency_ms(quantile) == pytest.approx(1000 * np.quantile(seconds, quantile), rel=0.091)
    assert Counts().latency_ms(0.5) is None


@pytest.mark.parametrize(
    ("answered", "refused", "is_finding"), [(112, 500, 1), (0, 4, 0), (990, 10, 0), (400, 5, 1)]
)
def test_errors_are_a_finding_if_they_are_over_the_limit_and_more_than_a_few(
    tmp_path, answered, refused, is_finding
):
    history = TrafficHistory("ads", tmp_path)
    history.add(counts(0, 1000), time.time() - HOUR - 2 * MINUTE)
    history.add(counts(answered, refused), time.time())
    traffic = history.summary(time.time() - HOUR)
    assert traffic.has_too_many_errors(0.01) == is_finding
    assert f"{refused} of {answered + refused:,} requests failed" in str(traffic)


def test_a_damaged_file_is_named_and_an_empty_one_is_passed_over(tmp_path):
    (history := TrafficHistory("ads", tmp_path)).folder.mkdir()
    (history.folder / "other.sqlite").touch()
    assert history.summary(0).requests == 0
    (history.folder / "other.sqlite").write_text("no database")
    with pytest.raises(CtrflowError, match=r"other\.sqlite cannot be read: .* Delete it\."):
        history.summary(0)


def test_a_server_records_each_request_of_both_protocols_up_to_its_last(built, expected, tmp_path):
    bad = [ROWS[0] | {"price": "secret"}], [{"user": 1}], "no rows"
    with serving(built.bundle, "--traffic", tmp_path / "shared", workers=2) as server:
        (version,) = {score(server)[0] for _ in range(7)}
        assert {call(f"{server.url}/invocations", {"instances": rows})[0] for rows in bad} == {400}
        call(f"{server.url}/v2/models/ads/infer", {"inputs": [{"name": "secret", "datatype": "FP64"}]})
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            infer(tritonclient.grpc, client, arrays())
            with pytest.raises(InferenceServerException):
                infer(tritonclient.grpc, client, arrays(), model="secret")
    history = TrafficHistory("ads", tmp_path / "shared")
    total = Counts.total(history.intervals(MINUTE, 0).values())
    assert total.answers == {
        Answer(OK): 8,
        Answer(400): 2,
        Answer(400, 'a bad value in "price"'): 1,
        Answer(400, 'the column "price" is missing'): 1,
        Answer(404): 1,
    }
    assert (total.latencies.total(), total.scored_rows) == (8, {version: 8 * len(ROWS)})
    assert total.score_sums[version] == pytest.approx(8 * expected.sum(), rel=1e-5)
    assert not any(b"secret" in path.read_bytes() for path in history.folder.iterdir())


@pytest.mark.slow
def test_a_history_that_cannot_be_written_warns_and_stops_no_scoring(built, tmp_path):
    (tmp_path / "file").touch()
    with serving(built.bundle, "--traffic", tmp_path / "file") as server:
        score(server)
        wait_for(lambda: b"The traffic history does not work" in call(server.url)[1], 30, pause=0.5)
        score(server)
    assert server.log.count("cannot be written") == 1


@pytest.mark.parametrize(
    ("failed", "said"),
    [
        ([1], "1 of 10 requests failed (10.0%), with {0}"),
        ([1, 1], "2 of 10 requests failed (20.0%): 1 with {0}, and 1 with {1}"),
        ([3, 1, 1], "5 of 10 requests failed (50.0%): 3 with {0}, and 2 with other causes"),
    ],
)
def test_each_named_cause_of_errors_has_its_count(tmp_path, failed, said):
    causes = {Answer(400, f"cause {number}"): count for number, count in enumerate(failed)}
    history = TrafficHistory("ads", tmp_path)
    history.add(Counts(Counter({Answer(OK): 10 - sum(failed), **causes})), time.time())
    assert history.summary(time.time() - HOUR).error_summary == said.format(*causes)
