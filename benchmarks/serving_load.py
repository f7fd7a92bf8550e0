"""`ctrflow serve` beside `mlflow models serve`, Triton Inference Server and bare ONNX Runtime.

    python benchmarks/serving_load.py FOLDER [--workers N] [--json FILE]

Each server gets the same bundle, the first N cores and N workers. The load tools get the other cores, or
share them if there are none. It needs wrk and k6 on the PATH, and Triton's server as the tests do.
"""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from load_tools import Load, arrive, ask, pinned, saturate, started
from serving_model import NAME, as_requests, build_bundle, raw_rows, register_bundle

from ctrflow.bundle.cpu.onnx_session import whole_graph, whole_graph_inputs
from ctrflow.bundle.scoring import Bundle
from ctrflow.serving.triton.export import export_to_triton

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.processes import free_port
from tests.triton_server import triton_serving

FORMS = {"ctrflow": ["records", "split", "tensors"], "mlflow": ["records", "split"], "triton": ["tensors"]}
BODIES, CONNECTIONS = {1: 2000, 500: 100}, {1: 32, 500: 4}  # connections for each worker
ROUNDS = 3
ARRIVAL_SHARE = 0.5  # of the most that the slowest server and form answers


@contextmanager
def servers(bundle: Path, workers: int) -> Iterator[dict[str, str]]:
    """All stay up, so that their rounds can alternate. An idle one takes next to no time."""
    version, programs = register_bundle(bundle), Path(sys.executable).parent
    ours = [sys.executable, "-m", "ctrflow", "serve", f"{NAME}/{version}", "--workers", workers]
    theirs = [programs / "mlflow", "models", "serve", "-m", f"models:/{NAME}/{version}", "--workers", workers]
    registry = f"sqlite:///{os.environ['CTRFLOW_HOME']}/mlflow.db"
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = export_to_triton(str(bundle), scratch / "models") / "config.pbtxt"
        config.write_text(config.read_text().replace("count: 1", f"count: {workers}"))
        mlflow = started(
            [*theirs, "--env-manager", "local"],
            free_port(),
            MLFLOW_TRACKING_URI=registry,
            PATH=f"{programs}:{os.environ['PATH']}",
            UVICORN_ACCESS_LOG="false",
        )
        yield {
            "ctrflow": stack.enter_context(started(ours, free_port()))[0],
            "mlflow": stack.enter_context(mlflow)[0],
            "triton": "http://" + stack.enter_context(triton_serving(scratch / "models", scratch))[0],
        }


def per_second(call: Callable[[Any], object], items: list[Any], seconds: float) -> float:
    done, began = 0, time.perf_counter()
    while (spent := time.perf_counter() - began) < seconds:
        call(items[done % len(items)])
        done += 1
    return done / spent


def measure(folder: Path, workers: int, seconds: int) -> Iterator[dict[str, Any]]:
    cores = sorted(os.sched_getaffinity(0))
    own, others = cores[:workers], cores[workers:] or cores
    model = Bundle(bundle := build_bundle(folder), threads=1)
    graph = whole_graph(bundle, threads=1)
    with pinned(own), servers(bundle, workers) as urls:
        for rows, count in BODIES.items():
            tables = raw_rows(rows, count)
            cases = {(name, form): as_requests(tables, form) for name in FORMS for form in FORMS[name]}
            for (name, _), requests in cases.items():
                np.testing.assert_allclose(
                    ask(urls[name], requests)[0], model.score_rows(tables[0])[:, 0], atol=1e-6
                )
            feeds = [whole_graph_inputs(model.features, model.encode_rows(table)) for table in tables]
            timed = cases | ({("ctrflow", "ranking"): as_requests(tables, "ranking")} if rows > 1 else {})
            rounds: dict[tuple[str, str], list[Load]] = {case: [] for case in timed}
            bare = []
            for _ in range(ROUNDS):
                for (name, form), requests in timed.items():
                    load = saturate(urls[name], requests, CONNECTIONS[rows] * workers, seconds, others)
                    rounds[name, form].append(load)
                    ask(urls[name], requests)  # waits for what wrk left in its queue
                bare.append(per_second(lambda feed: graph.run(None, feed), feeds, seconds / 2))
            most = {case: sorted(loads)[ROUNDS // 2] for case, loads in rounds.items()}
            rate = ARRIVAL_SHARE * min(load.per_second for load in most.values())
            for (name, form), load in most.items():
                steady = arrive(urls[name], timed[name, form], rate, 6 * seconds, others)
                spread = [round(some.per_second, 1) for some in rounds[name, form]]
                errors = sum(
                    some.refused + some.failed + some.unsent for some in [*rounds[name, form], steady]
                )
                figures = {"per_second": load.per_second, "rounds": spread, "arrival_rate": rate}
                latency = {"p50_ms": steady.p50_ms, "p99_ms": steady.p99_ms, "errors": errors}
                yield {"server": name, "form": form, "rows": rows, **figures, **latency}
            yield {
                "server": "onnxruntime",
                "form": "encoded",
                "rows": rows,
                "per_second": workers * np.median(bare),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the rows and the model, which later runs reuse")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=5, help="of one round")
    parser.add_argument("--json", type=Path)
    options, results = parser.parse_args(), []
    for result in measure(options.folder.resolve(), options.workers, options.seconds):
        results.append({key: round(v, 2) if isinstance(v, float) else v for key, v in result.items()})
        print(*(f"{key} {value}" for key, value in results[-1].items()), sep=", ", flush=True)
    if options.json:
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        machine = {"cpu": named[1] if named else platform.machine(), "workers": options.workers}
        options.json.write_text(json.dumps({**machine, "results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
