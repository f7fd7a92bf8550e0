"""The server as an operator meets it: ports, access, workers, metrics, the log and shutdown."""

import http.client
import json
import os
import socket
import stat
import subprocess
import sys

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import ctrflow
from ctrflow.bundle.scoring import Bundle
from ctrflow.serving.protocol.sampling import is_sampled
from ctrflow.serving.runtime.ports import bind_http
from ctrflow.serving.settings import ServerSettings
from tests import processes
from tests.processes import call, is_listening, missing, program, serving, wait_for
from tests.serving.traffic import LOG, ROWS, arrays, infer, score, under_load

TOKEN = "0123456789abcdef0123"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "TAKEN"], "cannot be used: Address already in use. Pick another with --port"),
        (["--port", 0, "--grpc-port", "GRPC"], "Pick another with --grpc-port"),
        (["--host", "0.0.0.0"], "Set CTRFLOW_TOKEN"),
        (["--canary", 120], "--canary: this should be less than or equal to 100"),
        (["--gpu-percent", 5], "--gpu-percent needs --device cuda"),
        (["--canary-key", "user"], "--canary-key needs --canary"),
        (["--shadow", "10%"], "need a registered name"),
    ],
)
def test_a_bad_flag_is_explained(built, server, flags, message):
    ports = {"TAKEN": server.url.rpartition(":")[2], "GRPC": server.grpc.rpartition(":")[2]}
    done = processes.ctrflow("serve", built.bundle, *(ports.get(flag, flag) for flag in flags))
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize("permission", [{"token": TOKEN}, {"no_auth": True}])
def test_a_token_or_an_opt_out_allows_other_addresses(permission):
    with bind_http(
        ServerSettings(model="ads", host="0.0.0.0", port=0, **permission)
    ) as bound:  # never listens
        assert bound.getsockname()[0] == "0.0.0.0"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a quota shows only with several cores")
@pytest.mark.parametrize(
    ("quota", "cores"), [("100000 100000", 1), ("50000 100000", 1), ("150000 100000", 2)]
)
def test_workers_and_threads_follow_a_containers_cpu_quota(quota, cores):
    in_container = [program("unshare"), "-rm", "sh", "-c"]
    mount = 'mount -t tmpfs quota /sys/fs/cgroup && echo "$0" >/sys/fs/cgroup/cpu.max && exec "$@"'
    if subprocess.run([*in_container, mount, quota, "true"]).returncode:
        missing("this system lets no user mount a folder")
    code = (
        "from ctrflow.serving.settings import ServerSettings as Settings\n"
        "print(Settings(model='ads').worker_count, Settings(model='ads', workers=1).threads)"
    )
    printed = subprocess.check_output([*in_container, mount, quota, sys.executable, "-c", code], text=True)
    assert printed.split() == [str(cores)] * 2


def test_a_token_guards_all_but_health(built):
    with serving(built.bundle, env=os.environ | {"CTRFLOW_TOKEN": TOKEN}) as server:
        right, wrong = ({"authorization": f"Bearer {token}"} for token in (TOKEN, TOKEN[:-1] + "é"))
        for path, body in [
            ("/invocations", {"instances": ROWS}),
            ("/v2/repository/index", {}),
            *((path, None) for path in ("/metrics", "/docs", "/openapi.json", "/v2", "/v2/models/ads")),
        ]:
            assert [call(server.url + path, body, h)[0] for h in ({}, wrong, right)] == [401, 401, 200], path
        assert call(f"{server.url}/v2/models/ads/infer", {})[0] == 401
        assert {call(server.url + path)[0] for path in ("/ping", "/v2/health/live", "/v2/health/ready")} == {
            200
        }
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            assert client.is_server_ready()
            for ask in (lambda: infer(tritonclient.grpc, client, arrays()), client.get_server_metadata):
                with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                    ask()
            assert len(infer(tritonclient.grpc, client, arrays(), headers=right).as_numpy("score")) == 20
        assert TOKEN not in server.log + "".join(server.workers()[0].cmdline())


def test_workers_share_tables_and_metrics_and_the_dead_are_replaced(built, expected):
    rows = [*ROWS, ROWS[0] | {"user": "new", "tags": "t1|new|newer"}]
    with serving(built.bundle, workers=2) as server:
        for worker in server.workers():
            mapped = [area for area in worker.memory_maps() if area.path.endswith("table-0.npy")]
            assert mapped and not any(area.anonymous for area in mapped)
        scores = [score(server, rows)[1] for _ in range(15)]
        first, second = server.workers()
        first.kill()
        wait_for(lambda: first not in server.workers())
        scores += [score(server, rows)[1] for _ in range(5)]  # the other answers meanwhile
        wait_for(lambda: server.metric("ctrflow_worker_restarts_total") == 1)
        second.kill()
        wait_for(lambda: second not in server.workers())
        scores += [score(server, rows)[1] for _ in range(10)]
        np.testing.assert_allclose(np.array(scores)[:, :20], [expected] * 30, atol=1e-6)
        call(f"{server.url}/invocations", b"{")
        wait_for(
            lambda: (
                (server.metric("ctrflow_worker_restarts_total"), server.metric("ctrflow_workers")) == (2, 2)
            )
        )

        assert server.metric("ctrflow_requests_total", protocol="http", status="200") == 30
        assert server.metric("ctrflow_requests_total", status="400") == 1
        assert server.metric("ctrflow_request_seconds_count") == 30
        assert server.metric("ctrflow_batch_rows_sum") == server.metric("ctrflow_score_count") == 30 * 21
        assert server.metric("ctrflow_score_sum") == pytest.approx(np.sum(scores))
        assert server.metric("ctrflow_score_bucket", le="0.5") == np.less_equal(scores, 0.5).sum()
        assert server.metric("ctrflow_values_total", column="city") == 30 * 21
        assert (
            server.metric("ctrflow_nulls_total", column="city")
            == 30 * sum(r["city"] is None for r in rows)
            > 0
        )
        assert server.metric("ctrflow_unknown_ids_total", feature="user") == 30
        assert server.metric("ctrflow_unknown_ids_total", feature="tags") == 60
        (bags,) = Bundle(built.bundle).encode_rows(rows).bags
        assert server.metric("ctrflow_cache_workers") == 2
        assert server.metric("ctrflow_bag_ids_total", bag="tags") == 30 * len(bags.indices)
        assert (
            server.metric("ctrflow_cache_rows_saved_total", bag="tags") == 30 * (bags.indices == 0).sum() > 0
        )
        assert server.metric("ctrflow_model_info", version=score(server)[0], role="champion") == 1

        workers = server.workers()
        server.process.kill()
        wait_for(lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers))


@pytest.mark.slow
def test_connections_spread_to_a_worker_that_came_late(built):
    def connections():
        return [sum(c.status == "ESTABLISHED" for c in w.net_connections()) for w in server.workers()]

    with serving(built.bundle, workers=2) as server:
        (late := server.workers()[0]).suspend()
        with under_load(server, clients=6, rows=ROWS * 100) as seen:
            wait_for(lambda: sorted(connections()) == [0, 6])
            late.resume()
            wait_for(lambda: connections() == [3, 3])
        assert {answer[0] for answer in seen} == {200}


def test_overload_gets_503s_and_the_rest_is_answered(built, expected):
    with serving(built.bundle, "--max-wait", 1) as server:
        with under_load(server, clients=12, rows=ROWS * 300) as seen:
            wait_for(
                lambda: min(sum(answer[0] == status for answer in list(seen)) for status in (200, 503)) > 5
            )
        assert {status for status, _, _ in seen} == {200, 503}
        assert all(len(body["predictions"]) == 6000 for status, _, body in seen if status == 200)
        np.testing.assert_array_equal(score(server)[1], expected)


def test_shutdown_answers_what_has_begun_and_writes_the_log(every_operator, tmp_path):
    model, folder = ctrflow.load(every_operator.bundle), tmp_path / "log"
    with serving(every_operator.bundle, "--request-log", folder, "--log-percent", 50) as server:
        url, sent = f"{server.url}/invocations", {}
        for number in range(40):
            columns = LOG[number % 9 :][: 1 + number % 4].to_pydict()
            columns |= {"user": [number], "tags": [["t1", 2]]} if number % 2 else {}
            sent[f"r{number}"] = call(url, {"inputs": columns}, {"X-Request-Id": f"r{number}"})[1][
                "predictions"
            ]
        port = int(server.url.rpartition(":")[2])
        body = json.dumps({"instances": ROWS}).encode()
        late = next(name for name in map(str, range(99)) if is_sampled(50, name, "log"))
        with socket.create_connection(("127.0.0.1", port)) as begun:
            head = (
                f"POST /invocations HTTP/1.1\r\nX-Request-Id: {late}\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            begun.sendall(head.encode() + body[:50])
            server.process.terminate()
            wait_for(lambda: not is_listening(port))
            begun.sendall(body[50:])
            (response := http.client.HTTPResponse(begun)).begin()
            sent[late] = json.load(response)["predictions"]
        assert server.stop() == 0

    (path,) = (path for path in folder.rglob("*") if stat.S_ISREG(path.stat().st_mode))
    logged = pq.read_table(path)
    names = ("ctrflow_request_id", "ctrflow_row", "ctrflow_score")
    assert list(zip(*(logged[name].to_pylist() for name in names), strict=True)) == [
        (name, row, value)
        for name, scores in sent.items()
        for row, value in enumerate(scores)
        if is_sampled(50, name, "log")
    ]
    assert 10 < len(set(logged["ctrflow_request_id"])) < 31
    np.testing.assert_allclose(model.predict(logged), logged["ctrflow_score"], atol=1e-6)


@pytest.mark.slow
def test_a_log_that_cannot_be_written_stops_no_scoring(built, tmp_path):
    with serving(built.bundle, "--request-log", tmp_path / "log") as server:
        (tmp_path / "log").rmdir()
        (tmp_path / "log").touch()
        score(server, ROWS * 4000)  # enough to begin a file
        score(server, ROWS * 4000)
        wait_for(lambda: server.metric("ctrflow_unlogged_rows_total"))
        score(server)
    assert "did not reach the request log" in server.log
