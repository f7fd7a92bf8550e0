"""The server under load, through 20 swaps and rollbacks, a killed worker, and twice what it can answer.

    python benchmarks/serving_faults.py FOLDER [--json FILE]

Two workers share the cores with the load. It needs wrk and k6 on the PATH.
"""

import argparse
import json
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from load_tools import arrive, ask, get, saturate, started
from serving_model import NAME, Requests, as_requests, build_bundle, raw_rows, register_bundle

import ctrflow
from ctrflow.registry.versions import open_model

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.processes import free_port

SWAPS, WORKERS, CLIENTS = 20, 2, 4
CORES = sorted(os.sched_getaffinity(0))


@contextmanager
def checked_load(
    url: str, requests: Requests, expected: dict[str, list[np.ndarray]]
) -> Iterator[Counter[str]]:
    """Clients that send without pause, and hold each response to the scores of the version that it names."""
    stop, counts = threading.Event(), Counter(right=0, mixed=0, failed=0)

    def send(turn: int) -> tuple[Counter[str], float]:
        own, slowest = Counter[str](), 0.0
        while not stop.is_set():
            number = (turn := turn + 1) % len(requests.bodies)
            try:
                began = time.perf_counter()
                scores, version = ask(url, requests, number)
                slowest = max(slowest, time.perf_counter() - began)
                own["right" if np.abs(scores - expected[str(version)][number]).max() < 1e-5 else "mixed"] += 1
            except (OSError, HTTPException):  # the second is an answer that was cut short
                own["failed"] += 1
        return own, slowest

    with ThreadPoolExecutor(CLIENTS) as pool:
        running = pool.map(send, range(CLIENTS))
        try:
            yield counts
        finally:
            stop.set()
        for own, slowest in running:
            counts.update(own)
            counts["slowest_ms"] = max(counts["slowest_ms"], round(1000 * slowest))


def seconds_until(condition: Callable[[], object]) -> float:
    began = time.monotonic()
    while not condition():
        if time.monotonic() > began + 120:
            raise SystemExit("The server did not get there in two minutes.")
        time.sleep(0.05)
    return round(time.monotonic() - began, 2)


def measure(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    bundles = [build_bundle(folder, seed) for seed in (0, 1)]
    first, second = map(register_bundle, bundles)
    tables = raw_rows(20, 50)
    expected = {
        str(version): list(map(ctrflow.load(bundle).predict, tables))
        for version, bundle in zip((first, second), bundles, strict=True)
    }
    assert all(np.abs(a - b).max() > 1e-3 for a, b in zip(*expected.values(), strict=True))
    requests, command = as_requests(tables, "split"), [sys.executable, "-m", "ctrflow", "serve", NAME]
    with open_model(NAME) as model:
        model.promote(first)
        with started([*command, "--workers", WORKERS], free_port()) as (url, pid):
            supervisor = psutil.Process(pid)

            def metric(name: str) -> float:
                return float(re.findall(rf"^ctrflow_{name} (.*)", get(f"{url}/metrics"), re.M)[0])

            def megabytes() -> int:
                """Shared pages count once."""
                return sum(p.memory_full_info().pss for p in [supervisor, *supervisor.children()]) >> 20

            with checked_load(url, requests, expected) as counts:
                time.sleep(5)
                memory, waits = [megabytes()], []
                for swap in range(1, SWAPS + 1):
                    model.promote(second) if swap % 2 else model.rollback()
                    waits.append(seconds_until(lambda: metric("swaps_total") == swap))  # noqa: B023
                    time.sleep(2)
                    memory.append(megabytes())
            yield "swaps", {**counts, "median_seconds": np.median(waits), "megabytes": memory}

            with checked_load(url, requests, expected) as counts:
                time.sleep(2)
                supervisor.children()[0].kill()
                wait = seconds_until(
                    lambda: _quietly(metric, "worker_restarts_total") and metric("workers") == WORKERS
                )
                time.sleep(2)
            yield "killed worker", {**counts, "seconds_to_replace": wait}

            large = as_requests(raw_rows(500, 50), "split")
            capacity = saturate(url, large, 4 * WORKERS, 10, CORES).per_second
            load = arrive(url, large, 2 * capacity, 30, CORES, clients=400)
            after = saturate(url, large, 4 * WORKERS, 10, CORES).per_second
            figures = {
                "capacity": capacity,
                **load._asdict(),
                "capacity_after": after,
                "megabytes": megabytes(),
            }
            yield "overload", {**figures, "new_restarts": metric("worker_restarts_total") - 1}


def _quietly(metric: Callable[[str], float], name: str) -> float:
    try:
        return metric(name)
    except (OSError, HTTPException):  # the killed worker had taken this connection
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the rows and the models, which later runs reuse")
    parser.add_argument("--json", type=Path)
    options, results = parser.parse_args(), {}
    for name, figures in measure(options.folder.resolve()):
        results[name] = {key: round(v, 2) if isinstance(v, float) else v for key, v in figures.items()}
        print(name, results[name], flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
