"""Load on loopback: wrk for the most that a server answers, and k6 for arrivals at a fixed rate."""

import json
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from serving_model import Requests

_WRK = """
local requests, turn = {}, 0
function init()
  local headers = {}
  for name, value in string.gmatch([[HEADERS]], "([^=;]+)=([^;]+)") do headers[name] = value end
  for number = 1, COUNT do
    local file = io.open("body-" .. number, "rb")
    requests[number] = wrk.format("POST", nil, headers, file:read("*a"))
    file:close()
  end
end
function request()
  turn = turn % COUNT + 1
  return requests[turn]
end
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("\\n[%d, %d, %d, %d, %d, %d]", summary.requests, summary.duration, e.status,
    e.connect + e.read + e.write + e.timeout, latency:percentile(50), latency:percentile(99)))
end
"""
_K6 = """
import http from "k6/http";
import { Counter, Trend } from "k6/metrics";
const plan = PLAN;
const bodies = [...Array(plan.count).keys()].map((number) => open(`body-${number + 1}`, "b"));
const times = { 200: new Trend("answered"), 503: new Trend("refused") }, failed = new Counter("failed");
export const options = {
  discardResponseBodies: true,
  summaryTrendStats: ["count", "med", "p(99)"],
  scenarios: { load: { executor: "constant-arrival-rate", timeUnit: "10s", ...plan.scenario } },
};
export default function () {
  const response = http.post(plan.url, bodies[(__VU + __ITER) % plan.count], { headers: plan.headers });
  const { blocked, duration } = response.timings;
  response.status in times ? times[response.status].add(blocked + duration) : failed.add(1);
}
export const handleSummary = (data) => ({ stdout: JSON.stringify(data.metrics) });
"""
K6_BODIES = 8  # each of its clients holds a copy
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Load(NamedTuple):
    per_second: float  # of answers
    p50_ms: float
    p99_ms: float
    answered: int
    refused: int  # by wrk's count, any status over 399
    failed: int
    refusal_p99_ms: float = 0
    unsent: int = 0  # arrivals for which k6 had no free client


def saturate(url: str, requests: Requests, connections: int, seconds: int, cores: Sequence[int]) -> Load:
    headers = ";".join(f"{name}={value}" for name, value in _headers(requests).items())
    script = _WRK.replace("COUNT", str(len(requests.bodies))).replace("HEADERS", headers)
    threads = min(len(cores), connections, 2)
    command = f"wrk -t{threads} -c{connections} -d{seconds}s --timeout 60s -s script {url}{requests.path}"
    last_line = _run(command, script, requests.bodies, cores).splitlines()[-1]
    count, duration, refused, failed, p50, p99 = json.loads(last_line)
    return Load((count - refused) / duration * 1e6, p50 / 1e3, p99 / 1e3, count - refused, refused, failed)


def arrive(
    url: str, requests: Requests, rate: float, seconds: int, cores: Sequence[int], clients: int = 32
) -> Load:
    bodies = requests.bodies[:K6_BODIES]
    scenario = {"rate": round(10 * rate), "duration": f"{seconds}s", "preAllocatedVUs": clients}
    plan = {
        "url": url + requests.path,
        "headers": _headers(requests),
        "count": len(bodies),
        "scenario": scenario,
    }
    command = "k6 run --quiet --no-usage-report --address= --log-output none script"
    found = json.loads(_run(command, _K6.replace("PLAN", json.dumps(plan)), bodies, cores))
    answered, refused, failed, unsent = (
        found.get(name, {}).get("values", {"count": 0, "med": 0, "p(99)": 0})
        for name in ("answered", "refused", "failed", "dropped_iterations")
    )
    counts = answered["count"], refused["count"], failed["count"]
    return Load(
        counts[0] / seconds, answered["med"], answered["p(99)"], *counts, refused["p(99)"], unsent["count"]
    )


def ask(url: str, requests: Requests, number: int = 0) -> tuple[np.ndarray, str | None]:
    """One request's scores, and the version that gave them."""
    with _opener.open(
        urllib.request.Request(url + requests.path, requests.bodies[number], _headers(requests))
    ) as got:
        body, version = got.read(), got.headers["X-Model-Version"]
        if requests.json_length:
            return np.frombuffer(
                body[int(got.headers["Inference-Header-Content-Length"]) :], np.float32
            ), version
        return np.array(json.loads(body)["predictions"]), version


def get(url: str) -> str:
    with _opener.open(url, timeout=60) as response:
        return str(response.read().decode())


@contextmanager
def pinned(cores: Sequence[int]) -> Iterator[None]:
    """This thread, and the processes that it starts meanwhile."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def started(command: Sequence[object], port: int, **environment: str) -> Iterator[tuple[str, int]]:
    """A server's address and process id, once it answers /ping."""
    url, options = f"http://127.0.0.1:{port}", {"env": os.environ | environment, "start_new_session": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [*map(str, command), "--port", str(port)], stdout=log, stderr=log, **options
        ) as server,
    ):
        try:
            while not _answers(f"{url}/ping"):
                if server.poll() is not None:
                    log.seek(0)
                    raise SystemExit(log.read())
                time.sleep(0.2)
            yield url, server.pid
        finally:
            if server.poll() is None:
                os.killpg(server.pid, 15)


def _answers(url: str) -> bool:
    try:
        get(url)
    except OSError:
        return False
    return True


def _headers(requests: Requests) -> dict[str, str]:
    if requests.json_length is None:
        return {"Content-Type": "application/json"}
    return {
        "Content-Type": "application/octet-stream",
        "Inference-Header-Content-Length": str(requests.json_length),
    }


def _run(command: str, script: str, bodies: Sequence[bytes], cores: Sequence[int]) -> str:
    with tempfile.TemporaryDirectory() as folder, pinned(cores):
        Path(folder, "script").write_text(script)
        for number, body in enumerate(bodies, 1):
            Path(folder, f"body-{number}").write_bytes(body)
        return subprocess.check_output(command.split(), cwd=folder, text=True)
