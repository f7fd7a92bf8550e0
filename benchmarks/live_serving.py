"""What live features cost a real server: the events that it takes a second, and the time to rank 500
candidates.

python benchmarks/live_serving.py FOLDER [--valkey redis://127.0.0.1:6379]

The model has three counters with three windows each, and a history of 20 items. The peer is a model of the
same shape on a second server, whose requests hold the same features as plain columns, with the user's sent
only once. The two are asked in turns over one connection each. Events are timed until every worker has
counted them. The clients share the machine with the server. With `--valkey`, an empty Valkey or Redis is
measured too.
"""

import argparse
import http.client
import json
import os
import shutil
import struct
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from live_quality import train
from live_rows import CATEGORIES, ITEMS, SECONDS, START, random_rows, settings, write_rows
from load_tools import started

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import Config
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.splitting.stage import read_part
from ctrflow.data.values.raw_rows import plain_rows
from ctrflow.features.fitting.automatic import with_live_columns

LOG_ROWS, CANDIDATES, REQUESTS, ROUNDS = 1_000_000, 500, 50, 20
EVENTS, CLIENTS, WORKERS = 1_500_000, 2, 2
END = 1000 * (START + SECONDS)  # of the log, in milliseconds
HISTORY = {"clicked items": {"of": "item", "by": "user", "where": "clicked", "last": 20}}

Message = tuple[str, bytes, dict[str, str]]  # a path, a body and headers


def build(folder: Path) -> tuple[Bundle, Bundle]:
    """Returns the model with live features, and the one that takes them as columns."""
    write_rows(folder / str(LOG_ROWS), LOG_ROWS)
    config = Config(**settings(folder / str(LOG_ROWS), histories=HISTORY))
    live, split = train(config, folder, 0)
    columns = [*live.features.columns, live.manifest.data.label]
    pq.write_table(plain_rows(pa.concat_tables(read_part(split, "test")), columns), folder / "sent.parquet")
    features = with_live_columns(config.features, columns).model_copy(
        update={"live": None, "automatic": False}
    )
    data = config.data.model_copy(update={"path": "sent.parquet", "time": None, "id": ()})
    # From 500,000 training rows on, the default model is larger, so the peer is given the live model's sizes.
    model = live.manifest.model
    return live, train(
        config.model_copy(update={"data": data, "features": features, "model": model}), folder, 0
    )[0]


def rankings(live: Bundle) -> Iterator[tuple[dict[str, list[Any]], dict[str, list[Any]]]]:
    """Yields the columns of a request of ids, and of the same request with its features."""
    rng, signature = np.random.default_rng(0), live.signature
    for user in random_rows(rng, 0, REQUESTS, 0, 0)["user"].to_pylist():
        items = rng.choice(ITEMS, CANDIDATES, replace=False)
        ids = {
            "user": [user],
            "item": items.tolist(),
            "category": (items % CATEGORIES).tolist(),
            "time": [END],
        }
        repeated = {name: values * (CANDIDATES // len(values)) for name, values in ids.items()}
        table = live.completed(read_rows(repeated, [*signature.inputs, signature.time]))
        sent = {name: ids[name] for name in ("user", "item", "category")}
        for name, values in plain_rows(table, live.live.definitions.outputs).to_pydict().items():
            values = [float(f"{value:.5g}") if isinstance(value, float) else value for value in values]
            sent[name] = values[:1] if values.count(values[0]) == len(values) else values
        yield ids, sent


def as_json(columns: dict[str, list[Any]]) -> Message:
    return "/invocations", json.dumps({"inputs": columns}, separators=(",", ":")).encode(), {}


def as_tensors(columns: dict[str, list[Any]]) -> Message:
    inputs, tails = [], []
    for name, values in columns.items():
        if isinstance(values[0], list):
            text = "|".join(values[0]).encode()
            datatype, tail = "BYTES", struct.pack("<I", len(text)) + text
        elif isinstance(values[0], int):
            datatype, tail = "INT64", np.array(values, np.int64).tobytes()
        else:
            datatype, tail = "FP32", np.array(values, float).astype(np.float32).tobytes()
        size = {"binary_data_size": len(tail)}
        inputs.append({"name": name, "datatype": datatype, "shape": [len(values)], "parameters": size})
        tails.append(tail)
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return (
        "/v2/models/live/infer",
        b"".join([head, *tails]),
        {"Inference-Header-Content-Length": str(len(head))},
    )


def send(url: str, messages: Sequence[Message]) -> list[float]:
    """Sends the messages one after another over a new connection, and returns the seconds of each."""
    connection, seconds = http.client.HTTPConnection(url.removeprefix("http://")), []
    for path, body, headers in messages:
        began = time.perf_counter()
        connection.request("POST", path, body, headers)
        answer = (response := connection.getresponse()).read()
        assert response.status == 200, answer
        seconds.append(time.perf_counter() - began)
    connection.close()
    return seconds


def time_ranking(urls: Sequence[str], requests: Sequence[Sequence[dict[str, list[Any]]]]) -> None:
    for name, form in (("JSON", as_json), ("binary tensors", as_tensors)):
        messages = [list(map(form, side)) for side in zip(*requests, strict=True)]
        rounds = np.array(
            [[np.median(send(*pair)) for pair in zip(urls, messages, strict=True)] for _ in range(ROUNDS)]
        )
        (live, sent), ratio = 1000 * np.median(rounds, axis=0), np.median(rounds[:, 0] / rounds[:, 1])
        print(
            f"  ranking as {name}: {live:.2f} ms, against {sent:.2f} ms with features sent: {ratio:.2f} times"
        )


def time_events(url: str, probe: Message, batch: int, events: int, first: int) -> None:
    """Posts events as JSON records.

    Their times are spread over a millisecond for each, after the log's end.
    """
    rng, messages = np.random.default_rng(first), []
    for start in range(first, first + events, batch):
        rows = random_rows(rng, LOG_ROWS + start, batch, (END + start) / 1000, batch / 1000)
        messages.append(("/events", json.dumps({"dataframe_records": rows.to_pylist()}).encode(), {}))
    with ThreadPoolExecutor(8 * WORKERS) as pool:
        began = time.perf_counter()
        list(pool.map(send, [url] * CLIENTS, [messages[client::CLIENTS] for client in range(CLIENTS)]))
        # A request for a past time waits until its worker has counted every event.
        list(pool.map(send, [url] * 8 * WORKERS, [[probe]] * 8 * WORKERS))
        print(
            f"  events in batches of {batch:,}: {events / (time.perf_counter() - began):,.0f} a second",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("--valkey", metavar="URL")
    parser.add_argument("--port", type=int, default=8600)
    options = parser.parse_args()
    os.environ["CTRFLOW_HOME"] = str(home := options.folder / "serving-home")
    shutil.rmtree(home / "live", ignore_errors=True)
    bundles = build(options.folder)
    requests = list(rankings(bundles[0]))
    live, sent = ([sys.executable, "-m", "ctrflow", "serve", b.folder, "--workers", WORKERS] for b in bundles)
    for store in ["", *filter(None, [options.valkey])]:
        print("Valkey" if store else "embedded store")
        with started(live, options.port, CTRFLOW_STORE=store) as (url, _):
            with started(sent, options.port + 2) as (peer, _):
                time_ranking([url, peer], requests)
            first = 0
            for batch, events in ((5000, EVENTS), (1000, EVENTS), (100, EVENTS // 10), (1, 3000)):
                time_events(url, as_json(requests[0][0]), batch, events, first)
                first += events


if __name__ == "__main__":
    main()
