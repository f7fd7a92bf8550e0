"""What the status page costs scoring, with a month of traffic behind it.

    python benchmarks/status_page.py FOLDER [--rounds 7]

One worker answers one-row requests as fast as it can, in rounds that alternate between no viewer and one who
reloads the page five times a second. The worker has one core. The supervisor shares the others with the load
tool, and in a second series shares the worker's. It needs wrk on the PATH.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
import timeit
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from load_tools import get, pinned, saturate, started
from serving_model import NAME, as_requests, build_bundle, raw_rows, register_bundle

from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.observability.traffic import OK, Answer, Counts, latency_bin
from ctrflow.serving.observability.traffic_history import DAY, KEPT, TrafficHistory
from ctrflow.serving.observability.traffic_recorder import TrafficRecorder

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.processes import free_port

SECONDS, CONNECTIONS, RELOAD_SECONDS = 5, 32, 0.2


def fill(history: TrafficHistory) -> None:
    """Gives every interval that the history keeps a wide spread of latencies, and three causes of errors."""
    rng, now = np.random.default_rng(0), int(time.time())
    answers = Counter({Answer(OK): 60_000, Answer(400): 9, Answer(499): 3, Answer(503): 20})
    for when in sorted({start for step, kept in KEPT.items() for start in range(now - kept, now, step)}):
        counts = Counts(answers, Counter(map(latency_bin, rng.lognormal(-6, 1, 2000))))
        counts.add_scores(str(31 - (now - when) // DAY), 60_000, 3000)
        history.add(counts, when)


@contextmanager
def viewer(url: str) -> Iterator[None]:
    is_done = threading.Event()

    def reload() -> None:
        while not is_done.wait(RELOAD_SECONDS):
            get(f"{url}/?last=30d")

    (thread := threading.Thread(target=reload)).start()
    yield
    is_done.set()
    thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the rows and the model, which later runs reuse")
    parser.add_argument("--rounds", type=int, default=7)
    options, (own, *others) = parser.parse_args(), sorted(os.sched_getaffinity(0))
    version = register_bundle(build_bundle(options.folder.resolve()))
    requests = as_requests(raw_rows(1, 2000), "records")
    with tempfile.TemporaryDirectory() as traffic:
        fill(history := TrafficHistory(NAME, Path(traffic)))
        print(f"history: {sum(path.stat().st_size for path in history.folder.iterdir()) / 1e6:.1f} MB")
        recorder = TrafficRecorder(history, Metrics(Path(traffic), 0))
        counting = min(timeit.repeat(lambda: recorder.count(OK, 0.001, None), number=100_000)) * 10
        print(f"counting one request: {counting:.2f} µs")
        command = [sys.executable, "-m", "ctrflow", "serve", f"{NAME}/{version}", "--traffic", traffic]
        with pinned([own]), started([*command, "--workers", 1], free_port()) as (url, pid):
            supervisor = psutil.Process(pid)
            os.sched_setaffinity(0, others)
            began, page = time.perf_counter(), get(f"{url}/?last=30d")
            print(f"one page: {len(page) / 1e3:.0f} kB in {1000 * (time.perf_counter() - began):.0f} ms")
            for title, cores in (("another core", others), ("the worker's core", [own])):
                for thread in supervisor.threads():
                    os.sched_setaffinity(thread.id, cores)
                alone, watched = [], []
                for _ in range(options.rounds):
                    alone.append(saturate(url, requests, CONNECTIONS, SECONDS, others).per_second)
                    with viewer(url):
                        watched.append(saturate(url, requests, CONNECTIONS, SECONDS, others).per_second)
                for name, rates in (("no viewer", alone), ("a viewer", watched)):
                    spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
                    print(f"supervisor on {title}, {name}: {np.median(rates):,.0f} requests/s ({spread})")


if __name__ == "__main__":
    main()
