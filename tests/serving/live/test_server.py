"""POST /events and requests, through a real server."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from openapi_spec_validator import validate

from ctrflow import InputError
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.splitting.stage import read_part
from ctrflow.serving.live.entries import EventBatch
from ctrflow.serving.live.posted import EventReader
from ctrflow.serving.live.store import open_store
from tests.news import DAYS, SHOWN, as_requests, build_news, replayed_scores
from tests.processes import call, free_port, serving
from tests.serving.live.test_ingest import clicks_of, write_csv

ROW = DAYS[1].to_pylist()[0]


def post(server, rows, headers={}):  # noqa: B006
    return call(f"{server.url}/events", {"dataframe_records": rows}, headers)[:2]


def score(server, log):
    status, answer, _ = call(f"{server.url}/invocations", {"dataframe_records": as_requests(log)})
    assert status == 200, answer
    return answer["predictions"]


@pytest.mark.slow
def test_a_stream_gives_the_offline_scores_also_after_a_kill(news, store, tmp_path):
    """Each event comes up to two requests late, in any order, and a third of them come twice."""
    log, rng = DAYS[1][:1200], np.random.default_rng(0)
    rows, expected, found = log.to_pylist(), replayed_scores(news.bundle, log, tmp_path), []
    due = np.arange(len(rows)) // SHOWN + rng.integers(3, size=len(rows))
    with serving(news.bundle, workers=2) as server:
        for request in range(len(rows) // SHOWN + 2):
            found += score(server, log[request * SHOWN : (request + 1) * SHOWN])
            again = (due < request) & (rng.random(len(rows)) < 0.002)
            events = [rows[number] for number in rng.permutation(np.flatnonzero((due == request) | again))]
            assert post(server, events) == (200, {"accepted": len(events)})
        np.testing.assert_allclose(found, expected, atol=1e-5)
        for process in (*server.workers(), server.process):
            process.kill()
    with serving(news.bundle) as server:
        np.testing.assert_allclose(score(server, log), expected, atol=1e-5)
        # The test rows are in the bundle already, so streaming them again changes nothing.
        tested = pa.concat_tables(read_part(news.split, "test"))
        assert post(server, DAYS[0][-len(tested) :].to_pylist())[0] == 200
        offline = Bundle(news.bundle).score_table(tested)[:, 0]
        np.testing.assert_allclose(score(server, DAYS[0][-len(tested) :]), offline, atol=1e-5)


def test_events_need_the_token_come_in_every_form_and_show_in_the_metrics(news):
    token = {"Authorization": "Bearer 0123456789abcdef"}
    with serving(news.bundle, env=os.environ | {"CTRFLOW_TOKEN": "0123456789abcdef"}) as server:

        def metrics():
            lines = call(f"{server.url}/metrics", None, token)[1].decode().splitlines()
            return {
                line.split("{")[0].split()[0]: float(line.split()[-1]) for line in lines if line[0] != "#"
            }

        assert post(server, [ROW])[0] == 401
        assert metrics()["ctrflow_live_age_seconds"] > 86_400
        now, request = (
            time.time() - 100,
            {"inputs": {name: [ROW[name]] for name in ("user", "device", "article", "topics")}},
        )
        before = call(f"{server.url}/invocations", request, token)[1]
        pyarrow.csv.write_csv(
            pa.Table.from_pylist([ROW | {"shown_at": now}]), text := pa.BufferOutputStream()
        )
        shared = {name: [value] for name, value in ROW.items()} | {
            "shown_at": [now],
            "request": list(range(10**6, 10**6 + 99)),
        }
        for body, kind, count in (
            ({"inputs": shared}, "application/json", 99),
            (
                {"dataframe_split": {"columns": list(ROW), "data": [list(ROW.values())]}},
                "application/json",
                1,
            ),
            (text.getvalue().to_pybytes(), "text/csv", 1),
        ):
            assert call(f"{server.url}/events", body, token | {"Content-Type": kind})[:2] == (
                200,
                {"accepted": count},
            )
        assert call(f"{server.url}/invocations", request, token)[1] != before

        status, answer = post(server, [ROW, ROW | {"clicked": "maybe"}], token)
        assert (status, answer["message"][:34]) == (400, "The input, row 2, column clicked: ")
        found = metrics()
        assert (found["ctrflow_events_total"], found["ctrflow_refused_event_requests_total"]) == (101, 1)
        assert (100 <= found["ctrflow_live_age_seconds"] < 200, found["ctrflow_store_up"]) == (True, 1)

        validate(document := call(f"{server.url}/openapi.json", None, token)[1])
        example = document["paths"]["/events"]["post"]["requestBody"]["content"]["application/json"][
            "examples"
        ]["one"]["value"]
        assert call(f"{server.url}/events", example, token)[0] == 200


def test_without_an_id_a_resent_body_is_stored_once_unless_it_could_be_new(tmp_path):
    rows, store = DAYS[1][:12].to_pylist(), open_store("news", None)
    with serving(build_news(tmp_path, DAYS[0], data={"id": []}).bundle) as server:

        def stored(body, key=None):
            head = store.marks().head
            assert post(server, body, {"Idempotency-Key": key} if key else {}) == (
                200,
                {"accepted": len(body)},
            )
            return sum(len(EventBatch.decode(entry.data).table) for entry in store.read(head))

        assert [stored(rows), stored(rows), stored(rows, "a")] == [12, 0, 12]
        assert [stored(rows[:1], key) for key in ("a", "a", "b", None, None)] == [1, 0, 1, 1, 1]
        ahead = [one | {"shown_at": time.time() + 7200 + number} for number, one in enumerate(rows)]
        assert [stored(ahead), stored(ahead)] == [12, 0]
        # Two visitors may see the same page in the same second.
        page = [ROW | {"article": article} for article in range(20)]
        assert [stored(page), stored(page)] == [20, 20]


@pytest.mark.parametrize("has_click_files", [False, True])
def test_no_event_makes_a_worker_compile_while_requests_wait(news, has_click_files, tmp_path):
    if has_click_files:
        write_csv(tmp_path / "clicks" / "0.csv", clicks_of(DAYS[0]))
        events = {"clicked": {"path": "clicks", "time": "clicked_at", "window": "5min"}}
        news = build_news(tmp_path, DAYS[0].drop_columns("clicked"), data={"events": events})
    command = [sys.executable, "-m", "tests.serving.live.compiled_late", news.bundle]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True) == ""


def test_with_the_store_down_requests_are_answered_and_events_are_refused(news):
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    with serving(news.bundle, env=os.environ | {"CTRFLOW_STORE": url}) as server:
        expected = Bundle(news.bundle).score_rows(as_requests(DAYS[1][:8]))[:, 0]
        np.testing.assert_allclose(score(server, DAYS[1][:8]), expected, atol=1e-6)
        assert (post(server, [ROW])[0], server.metric("ctrflow_store_up")) == (503, 0)
    assert "cannot be used" in server.log
    assert "hunter2" not in server.log


def test_a_model_without_live_features_takes_no_events(server):
    status, answer = post(server, [ROW])
    assert (status, "no live features" in answer["message"]) == (404, True)


def without(name):
    return {key: value for key, value in ROW.items() if key != name}


@pytest.mark.parametrize("rows", [1, 100])  # the larger batch is checked by Arrow
@pytest.mark.parametrize(
    ("event", "named"),
    [
        (without("user"), 'no column "user"'),
        (without("shown_at"), 'no column "shown_at"'),
        (without("clicked"), 'no column "clicked"'),
        (ROW | {"shown_at": None}, "column shown_at"),
        (ROW | {"shown_at": "soon"}, "column shown_at"),
        (ROW | {"shown_at": 12345}, "column shown_at: the time is read as 12345 seconds"),
        (ROW | {"shown_at": 3_900_000_000}, "column shown_at: 2093-08-01 21:20:00 is in the future"),
        (ROW | {"clicked": 2}, "column clicked"),
        (ROW | {"user": ["a", "b"]}, "column user"),
        (ROW | {"user": "a\ud800"}, "column user"),
        (ROW | {"request": None, "article": None}, "column request: the event's id is empty"),
    ],
)
def test_a_bad_event_is_named_by_its_row_and_its_field(news, rows, event, named):
    with pytest.raises(InputError, match=f"row {rows + 1}\\b.*{named}") as refusal:
        EventReader([Bundle(news.bundle)]).read([ROW] * rows + [event])
    assert "max_bad_rows" not in refusal.value.message("client")
