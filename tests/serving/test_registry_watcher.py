"""A served name, while its registry changes and fails."""

import csv
import io
import json
import os
import queue
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest
import tritonclient.grpc
import tritonclient.http

import ctrflow
from ctrflow.registry.versions import CHALLENGER, open_model
from tests import processes
from tests.processes import call, serving, wait_for
from tests.registry.versions import add_bundle, add_version
from tests.serving.traffic import ROWS, arrays, infer, score, under_load
from tests.synthetic import build, click_log


def add(built):
    return add_bundle(built.bundle)


@pytest.fixture
def registry(built, every_operator):
    """Version 1 is the champion. Version 2 scores otherwise, and needs one more column: the time."""
    add(built), add(every_operator)
    with open_model("ads") as model:
        model.promote(1)
        yield model


@pytest.fixture(scope="module")
def scores(built, every_operator):
    return {str(n): ctrflow.load(b.bundle).predict(ROWS) for n, b in enumerate([built, every_operator], 1)}


def state(server):
    health = call(f"{server.url}/health")[1]
    return health["version"], health["challenger"]


@pytest.mark.slow
def test_no_response_fails_or_mixes_versions_across_swaps(registry, scores, home):
    with serving("ads", workers=2) as server, under_load(server) as seen:
        for _ in range(2):
            registry.promote(2)
            wait_for(lambda: score(server)[0] == "2")
            registry.rollback()
            wait_for(lambda: score(server)[0] == "1")
        wait_for(lambda: server.metric("ctrflow_swaps_total") == 4)
        wait_for(lambda: len(list(home.glob("serving/*/*/manifest.json"))) == 1)
        wait_for(
            lambda: (
                not any(
                    "(deleted)" in a.path and "table" in a.path for a in server.workers()[0].memory_maps()
                )
            )
        )
    assert {answer[:2] for answer in seen} == {(200, "1"), (200, "2")}
    assert np.abs(scores["1"] - scores["2"]).min() > 1e-4
    for _, version, body in seen:
        assert np.abs(body["predictions"] - scores[version]).max() < 1e-6


@pytest.mark.slow
def test_the_last_good_version_outlasts_damage_a_lost_registry_and_restarts(
    registry, built, scores, home, tmp_path
):
    add_version(built, tmp_path, 3)
    registry.promote(3)
    whole = (graph := registry.bundle(3) / "model.onnx").read_bytes()
    graph.write_bytes(b"damaged")
    done = processes.ctrflow("serve", "ads", "--port", 0, "--workers", 1)
    assert (done.returncode, "model.onnx fails its checksum" in done.stderr) == (2, True)

    registry.rollback()
    with serving("ads") as server:
        registry._client.set_registered_model_alias("ads", "champion", "3")
        wait_for(lambda: server.metric("ctrflow_stale"))
        shutil.rmtree(registry.bundle(1))
        assert score(server) == ("1", pytest.approx(scores["1"]))
    assert "version 3 cannot be served" in server.log
    with serving("ads") as server:
        assert score(server) == ("1", pytest.approx(scores["1"]))
        graph.write_bytes(whole)
        wait_for(lambda: score(server)[0] == "3")
    assert "version 1, which served last, since version 3 cannot be served." in server.log

    (home / "mlflow.db").rename(home / "away.db")
    with serving("ads") as server:
        assert (score(server)[0], server.metric("ctrflow_registry_up")) == ("3", 0)
        (home / "away.db").rename(home / "mlflow.db")
        registry.promote(2)
        wait_for(lambda: score(server)[0] == "2")
    assert "version 3, which served last, since the registry cannot be read." in server.log


@pytest.mark.slow
def test_a_lost_copy_is_taken_again_for_a_new_worker(registry, scores, home):
    with serving("ads") as server:
        shutil.rmtree(home / "serving")
        server.workers()[0].kill()
        wait_for(lambda: "a new worker could not start" in server.log)
        assert score(server) == ("1", pytest.approx(scores["1"]))


def test_a_canary_is_sticky_by_key_and_withdrawn_when_it_fails(registry, scores):
    with serving("ads", "--canary", 30, "--canary-key", "User", "--max-slowdown", 1000, workers=2) as server:
        registry.make_challenger(2)
        wait_for(lambda: "Now trying version 2" in server.log)
        met = [score(server, [ROWS[0] | {"user": user}])[0] for user in range(150)]
        assert 25 < met.count("2") < 65
        assert met == [score(server, [ROWS[1] | {"user": str(user)}])[0] for user in range(150)]
        key = {"X-Routing-Key": str(met.index("2"))}
        assert score(server, **key) == ("2", pytest.approx(scores["2"]))
        inputs = [{"name": n, "datatype": "BYTES", "shape": [1], "data": [v]} for n, v in ROWS[0].items()]
        for version in "12":  # a version that is named is never routed
            answer = call(f"{server.url}/v2/models/ads/versions/{version}/infer", {"inputs": inputs}, key)[1]
            assert answer["outputs"][0]["data"] == pytest.approx(scores[version][:1], abs=1e-6)

        for _ in range(20):  # bad for both, so no fault of the challenger's
            assert call(f"{server.url}/invocations", {"instances": [ROWS[0] | {"price": "x"}]}, key)[0] == 400
        assert server.metric("ctrflow_challenger_errors_total") == 0
        timeless = [row | {"time": "private"} for row in ROWS]
        for _ in range(20):
            assert score(server, timeless, **key) == ("1", pytest.approx(scores["1"]))
        wait_for(lambda: registry.alias(CHALLENGER) is None)
        assert state(server) == ("1", None)
        assert score(server, **key)[0] == "1"
    assert registry.version(2).withdrawn
    assert registry.version(2).reason.endswith("column time: a value that it cannot read")


@pytest.mark.slow
def test_a_shadow_is_logged_but_never_answers_and_a_slow_one_is_withdrawn(registry, scores, tmp_path):
    add(build(tmp_path / "slow", click_log(300), model={"hidden": [1024, 1024]}, train={"epochs": 1}))
    registry.make_challenger(2)
    with serving("ads", "--shadow", 100, "--request-log", tmp_path / "log") as server:
        for number in range(1, 4):
            assert score(server, **{"X-Request-Id": f"r{number}"}) == ("1", pytest.approx(scores["1"]))
            wait_for(lambda: server.metric("ctrflow_score_count", version="2") == 20 * number)  # noqa: B023
        registry.make_challenger(3)
        wait_for(lambda: state(server) == ("1", "3"))
        with under_load(server, clients=1, rows=ROWS * 25, pause=0.1) as seen:
            wait_for(lambda: registry.alias(CHALLENGER) is None)
        assert {answer[:2] for answer in seen} == {(200, "1")}
    assert "over 3 times as long as the champion" in registry.version(3).reason
    logged = pq.read_table(
        tmp_path / "log",
        columns=["ctrflow_role", "ctrflow_score"],
        filters=[("ctrflow_request_id", "=", "r2")],
    )
    for role, version in (("champion", "1"), ("shadow", "2")):
        rows = [row["ctrflow_score"] for row in logged.to_pylist() if row["ctrflow_role"] == role]
        assert rows == pytest.approx(scores[version])


@pytest.mark.slow
def test_a_stop_just_after_a_swap_still_notes_the_new_version(registry, home, tmp_path):
    pause = "time.sleep('last-good' in os.readlink(f'/proc/self/fd/{file}'))"
    (tmp_path / "sitecustomize.py").write_text(f"import os, time\nos.fsync = lambda file: {pause}\n")
    with serving("ads", env=os.environ | {"PYTHONPATH": str(tmp_path)}) as server:
        registry.promote(2)
        wait_for(lambda: score(server)[0] == "2")
    assert json.loads(next(home.glob("serving/*/last-good.json")).read_text())["version"] == "2"


@pytest.mark.slow
def test_a_version_that_passes_the_gate_leaves_a_canary_as_it_is(registry, built, tmp_path):
    assert registry.settle(2, 1, CHALLENGER, "it passed") and registry.on_trial() is None
    with serving("ads", "--canary", 50, "--max-slowdown", 1000) as server:
        wait_for(lambda: registry.on_trial() == 2)
        assert registry.settle(add_version(built, tmp_path, 3), 1, CHALLENGER, "it passed")
        assert (registry.alias(CHALLENGER), state(server)) == (2, ("1", "2"))


def fail_the_canary(server):
    for _ in range(10):
        assert score(server, [ROWS[0] | {"time": "unreadable"}])[0] == "1"
    wait_for(lambda: state(server) == ("1", None))


@pytest.mark.slow
def test_a_withdrawal_that_the_registry_refuses_holds_here_and_hides_no_move(registry, built, home, tmp_path):
    add_version(built, tmp_path, 3)
    registry.make_challenger(2)
    refusal = "BEFORE INSERT ON registered_model_tags WHEN NEW.key LIKE '%withdrawn%2'"
    with closing(sqlite3.connect(home / "mlflow.db", isolation_level=None, timeout=60)) as database:
        database.execute(f"CREATE TRIGGER refusal {refusal} BEGIN SELECT RAISE(ABORT, 'not allowed'); END")
        with serving("ads", "--canary", 100, "--max-slowdown", 1000) as server:
            fail_the_canary(server)
            wait_for(lambda: "version 2 stays withdrawn on this server only" in server.log, 30)
            registry.promote(3)
            wait_for(lambda: state(server) == ("3", None), 30)
            registry.rollback()
            wait_for(lambda: state(server) == ("1", None), 30)
            assert (registry.alias(CHALLENGER), server.metric("ctrflow_registry_up")) == (2, 1)
            database.execute("DROP TRIGGER refusal")
            wait_for(lambda: registry.alias(CHALLENGER) is None)
    assert registry.version(2).withdrawn and "Now trying" not in server.log


@pytest.mark.slow
def test_a_withdrawal_that_waits_for_the_lock_hides_no_move(registry, built, tmp_path):
    add_version(built, tmp_path, 3)
    registry.make_challenger(2)
    with serving("ads", "--canary", 100, "--max-slowdown", 1000) as server:
        with registry.lock():
            fail_the_canary(server)
            for version in "313":  # the first may be seen by a poll that began before the withdrawal
                registry._client.set_registered_model_alias("ads", "champion", version)
                wait_for(lambda: state(server) == (version, None), 15)  # noqa: B023
        wait_for(lambda: registry.alias(CHALLENGER) is None)


def over_every_protocol(server, has_time):
    """The version that answered each, and its scores."""
    tensors = arrays() | ({"time": np.array([row["time"] for row in ROWS])} if has_time else {})
    rows = [{name: row[name] for name in tensors} for row in ROWS]
    table = io.StringIO()
    csv.writer(table).writerows([tensors, *(row.values() for row in rows)])
    for body, kind in [
        ({"dataframe_records": rows}, "application/json"),
        ({"instances": [{name.upper(): value for name, value in row.items()} for row in rows]}, ""),
        ({"dataframe_split": {"columns": [*tensors], "data": [[*row.values()] for row in rows]}}, ""),
        ({"inputs": {name: [row[name] for row in rows] for name in tensors}}, ""),
        (table.getvalue().encode(), "text/csv"),
    ]:
        status, answer, headers = call(f"{server.url}/invocations", body, {"Content-Type": kind})
        assert status == 200, answer
        yield headers["X-Model-Version"], answer["predictions"]
    with tritonclient.http.InferenceServerClient(server.url.removeprefix("http://")) as client:
        for binary in (True, False):
            result = infer(tritonclient.http, client, tensors, binary=binary)
            yield result.get_response()["model_version"], result.as_numpy("score")
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        result, streamed = infer(tritonclient.grpc, client, tensors), queue.SimpleQueue()
        yield result.get_response().model_version, result.as_numpy("score")
        client.start_stream(lambda result, error: streamed.put(error or result))
        client.infer = client.async_stream_infer
        infer(tritonclient.grpc, client, tensors)
        result = streamed.get(timeout=60)
        yield result.get_response().model_version, result.as_numpy("score")


@pytest.mark.parametrize("flag", ["--canary", "--shadow"])
@pytest.mark.slow
def test_a_challenger_with_a_new_column_waits_for_the_callers(registry, scores, flag):
    def versions(has_time):
        answers = list(over_every_protocol(server, has_time))
        for version, got in answers:
            assert got == pytest.approx(scores[version], abs=1e-6)
        return {version for version, _ in answers}

    with serving("ads", flag, 100, "--max-slowdown", 1000) as server:
        assert versions(has_time=True) == {"1"}  # the column is sent before anything reads it
        registry.make_challenger(2)
        wait_for(lambda: state(server) == ("1", "2"))
        assert versions(has_time=False) == versions(has_time=False) == {"1"}
        assert versions(has_time=True) == {"2" if flag == "--canary" else "1"}
        assert (state(server), registry.alias(CHALLENGER)) == (("1", "2"), 2)
        wait_for(lambda: server.metric("ctrflow_score_count", version="2"))
        assert server.metric("ctrflow_challenger_errors_total") == 0
        assert server.metric("ctrflow_challenger_skipped_total") >= 5
        registry.promote(2)
        wait_for(lambda: state(server) == ("2", None))
        assert versions(has_time=True) == {"2"}
    assert server.log.count("needs the column") == 1
