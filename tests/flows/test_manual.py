"""A reader who types the manual's commands and examples, in order, in a folder of click logs."""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import mlflow
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import ctrflow
from ctrflow.config.loading import load_config
from ctrflow.registry.client import tracking_uri
from tests import forks, news, processes
from tests.manual import PAGES, blocks, code, shell_lines
from tests.registry.versions import create_registry
from tests.synthetic import click_log

FOLLOWED = ("README", "scoring", "serving", "cache", "scaling", "data", "live")
# By how a line starts. tests/test_manual.py checks that the parser takes those of ctrflow.
NOT_TYPED = {
    r"make |source |python3\.11 |env/bin/pip |pip |#": "installs, as .ci/run and tests/test_packaging.py do",
    r"python benchmarks/": "is a benchmark",
    r"ctrflow up ": "runs in tests/stack",
    r"ctrflow serve .*--device cuda": "needs a GPU, and runs in tests/bundle/test_gpu.py",
    r"\S+ compute-sanitizer ": "needs a GPU, and NVIDIA's toolkit",
    r"ctrflow deploy |ctrflow serve .*--host |prefect ": "runs in tests/infra",
    r"cd infra|for name|    echo|done|docker ": "needs Docker, and tests/infra starts its services without",
    r"kubectl ": "runs in tests/infra/test_kubernetes.py",
    r"torchrun ": "runs in tests/training/test_launch.py",
    r"dask ": "runs in tests/features/test_cluster.py",
    r"tritonserver ": "runs in tests/serving/test_triton.py",
}
ELSEWHERE = ("kernels", "cache", "models")  # tests/test_examples.py runs their Python


def is_typed(line):
    return not any(re.match(start, line) for start in NOT_TYPED)


def log_of(day):
    log = click_log(3000, seed=day, start=3000 * day)
    history = [tags.replace("t", "a") for tags in log["tags"].to_pylist()]
    items = [f"a{n}" for n in np.random.default_rng(day).integers(40, 52, size=len(log))]
    times = (1_700_000_000 + 20 * log["time"].to_numpy()).astype("datetime64[s]")
    kept = {name: log[name] for name in ("user", "price", "clicked")}
    return pa.table({"timestamp": times, "item": items, "history": history, **kept})


class Reader:
    def __init__(self, servers):
        self.servers, self.server, self.output, self.names = servers, None, {}, {}

    def follow(self, page):
        for language, text in blocks(page, "sh", "python", "json"):
            if language == "sh":
                for line in filter(is_typed, shell_lines(text)):
                    self.output[line.split()[1]] = self.type(shlex.split(line))
            elif language == "json":
                self.output["json"] = processes.call(f"{self.server.url}/invocations", text.encode())[:2]
            elif page not in ELSEWHERE:
                if "read_parquet" in text:  # the server writes its log as it stops
                    self.send_a_labelled_request()
                exec(text.replace("127.0.0.1:8001", self.server.grpc if self.server else ""), self.names)

    def type(self, words):
        if words[0] == "curl":
            address = self.server.url + words[1].removeprefix("127.0.0.1:8000")
            return subprocess.check_output(
                [processes.program("curl"), "-sf", "--noproxy", "*", address, *words[2:]]
            )
        assert words[0] == "ctrflow", f"{words} is neither run nor listed in NOT_TYPED"
        if words[1] == "serve":
            self.servers.close()
            self.server = self.servers.enter_context(processes.serving(*words[2:]))
            return self.server.log
        if {"retrain", "--retrain"} & set(words):
            pq.write_table(log_of(1), "logs/day-1.parquet")
        done = forks.ctrflow(*words[1:])
        assert done.returncode == 0, done.stderr
        if words[1] == "init" and Path("ads.yaml").exists():
            self.review_config()
        Path("logs/day-1.parquet").unlink(missing_ok=True)  # or later pages would wait for another training
        return done.stdout

    def review_config(self):
        Path("shown.yaml").write_text(code("README", "yaml")[0])
        drafted, shown = load_config(Path("ads.yaml")), load_config(Path("shown.yaml"))
        assert (drafted.name, drafted.data.time) == (shown.name, shown.data.time)
        assert set(drafted.features.names) == set(shown.features.names)
        quick = "promotion: {margin: 20%}\nretrain: {settle: 0.01s}\ntrain: {epochs: 4}\n"
        Path("ads.yaml").write_text(Path("ads.yaml").read_text() + quick)

    def send_a_labelled_request(self):
        body = {"dataframe_records": self.names["rows"]}
        assert processes.call(f"{self.server.url}/invocations", body, {"X-Request-Id": "r1"})[0] == 200
        self.servers.close()
        self.names["labels"] = pl.DataFrame({"ctrflow_request_id": "r1", "ctrflow_row": [1], "clicked": 1})


@pytest.fixture
def reader(tmp_path, monkeypatch, prefect_url):
    pytest.importorskip("tritonclient.grpc", reason="needs the dev extra")
    monkeypatch.chdir(tmp_path)
    create_registry()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    Path("logs").mkdir()
    pq.write_table(log_of(0), "logs/day-0.parquet")
    pyarrow.csv.write_csv(new := log_of(2)[:5].drop(["clicked", "timestamp"]), "new-rows.csv")
    stars = np.random.default_rng(0).integers([50, 30, 1], [90, 60, 6], size=(500, 3))
    Path("ratings.dat").write_text(
        "".join(f"{u}::{i}::{s}::{978_300_000 + n}\n" for n, (u, i, s) in enumerate(stars))
    )
    with ExitStack() as servers:
        (made := Reader(servers)).names |= {
            "mlflow": mlflow,
            "rows": new.to_pylist(),
            "pandas_frame": new.to_pandas(),
        }
        yield made


@pytest.mark.slow
def test_the_manual_can_be_followed(reader):
    output, names = reader.output, reader.names
    reader.follow("README")
    assert "Continues version 1" in output["retrain"] and "the champion is version 2" in output["status"]
    assert (names["result"].version, names["result"].outcome, names["scores"].shape) == (1, "unchanged", (1,))
    printed = np.float32(output["predict"].split()[1:])

    reader.follow("scoring")
    for scores in (
        names["scores"],
        pl.read_csv("scores.csv")["score"],
        pl.read_parquet("scores.parquet")["score"],
    ):
        np.testing.assert_array_equal(np.float32(scores), printed)

    reader.follow("serving")
    row = {"price": 9.5, "user": 17, "item": None, "history": ["a7", "c2"]}
    answered = json.loads(output["127.0.0.1:8000/invocations"])["predictions"]
    np.testing.assert_array_equal(np.float32(answered), ctrflow.load("ads").predict([row]))
    assert (output["json"][0], len(names["scores"])) == (200, 3)
    assert output["json"][1]["predictions"][0] == pytest.approx(names["scores"][0])
    assert names["labelled"]["user"].to_list() == [str(names["rows"][1]["user"])]
    assert Path("model_repository/ads/config.pbtxt").exists()

    reader.follow("cache")
    reader.follow("scaling")
    assert "8 x 80.0 GB of GPU" in output["plan"]

    Path("ads.yaml").unlink()
    reader.follow("data")
    assert 'positive: ">=4"' in output["init"]


@pytest.mark.slow
def test_the_page_on_live_features_can_be_followed(reader):
    Path("logs/day-0.parquet").unlink()
    news.write_day(Path(), news.DAYS[0])
    Path("news.yaml").write_text(code("live", "yaml")[0] + "train: {epochs: 2}\n")
    reader.follow("live")
    output = reader.output
    assert json.loads(output["127.0.0.1:8000/events"]) == {"accepted": 1}
    assert "has all these files already" in output["ingest"]
    assert "the newest event is of 2024-01-31 18:00:00 UTC" in output["status"]
    assert len(pl.read_csv("scores.csv")) == len(news.DAYS[0])
    assert "and 1 event(s) from the store" in output["erase"]


@pytest.mark.parametrize("page", sorted(set(PAGES) - set(FOLLOWED)))
def test_no_other_page_has_anything_to_type(page):
    assert [line for text in code(page, "sh") for line in shell_lines(text) if is_typed(line)] == []
    assert page in ELSEWHERE or not code(page, "python")
