"""The request log keeps what callers send, and is training data."""

import time
from collections import Counter
from types import SimpleNamespace

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from ctrflow.bundle.format.signature import Output, Signature
from ctrflow.config.data import DataConfig
from ctrflow.data.sources.source import Source, preview
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.values.columns import Column
from ctrflow.data.values.packed_list import PackedList
from ctrflow.features.encoder.requests import RequestReader
from ctrflow.serving.observability import extra_columns, request_log
from ctrflow.serving.observability.request_log import RequestLog
from ctrflow.serving.runtime.loaded_models import EncodedRequest

START = 1_700_000_000
USER = Column(name="user", role="categorical")


class Server:
    """A request log, and a model that reads `inputs` and gives every row one score."""

    def __init__(self, folder, inputs=(USER,), clock=None, version="1"):
        self.folder, self.counts = folder, Counter()
        self.reader = RequestReader(inputs, inputs, [])
        output = Output(name="score", label="clicked", calibration=(1, 0))
        signature = Signature(inputs=inputs, optional_inputs=(), outputs=(output,))
        bundle = SimpleNamespace(
            signature=signature, manifest=SimpleNamespace(data=SimpleNamespace(time=clock))
        )
        self.model = SimpleNamespace(source=type("Version", (), {"version": version}), bundle=bundle)
        metrics = SimpleNamespace(add=lambda name, count: self.counts.update({name: count}))
        self.log = RequestLog(SimpleNamespace(request_log=folder, log_percent=100), metrics)

    def send(self, rows, request_id="r", role="champion"):
        request = self.reader.select(rows)
        encoded = EncodedRequest(rows, request, self.reader.read(request), None)
        self.log.add(request_id, role, self.model, encoded, np.zeros((request.rows, 1), np.float32))

    def logged(self, *requests):
        for rows in requests:
            self.send(rows)
        self.log.close()
        (path,) = self.folder.glob("*/*.parquet")
        return pq.ParquetFile(path).read()


def sent_columns(table):
    return {name: own for name, own in table.to_pydict().items() if not name.startswith("ctrflow_")}


def test_unread_columns_are_kept_from_every_form_of_request(tmp_path):
    records = [{"user": 1, "price": 2, "tags": ["a"]}, {"user": 2, "place": {"city": "Oslo"}, "tags": []}]
    columns = {
        "USER": [3, 4],
        "Price": pa.array([0.1, 0.2], pa.float32()),
        "tags": PackedList(msgpack.packb([["b", "c"]]), 1),
        "place": [{"city": "Lima"}],
        "new": [True, None],
        "half": pa.ListArray.from_arrays([0, 2], pa.array(np.array([0.5, 1], np.float16))),
    }
    assert sent_columns(Server(tmp_path).logged(records, {"user": [0]}, columns)) == {
        "user": ["1", "2", "0", "3", "4"],
        "price": [2, None, None, 0.1, 0.2],
        "tags": [["a"], [], None, ["b", "c"], ["b", "c"]],
        "place.city": [None, "Oslo", None, "Lima", "Lima"],
        "new": [None, None, None, True, None],
        "half": [None, None, None, [0.5, 1], [0.5, 1]],
    }


def test_no_odd_column_loses_the_file(tmp_path):
    deep = []
    for _ in range(2000):
        deep = [deep]
    odd = {
        "mixed": [1, "a", [True]],
        "long": [2**70, 1, None],
        "exact": [2**60 + 1, 0.5, None],
        "nested": [[[1]], [{"a": b"b"}], None],
        "text": ["\ud800", b"\xff", "é"],
        "either": [{"a": 1}, 2, {}],
        "CTRFLOW_row": [7],
        "lone": "x",
    }
    lost = {"short": [1, 2], "deep": [deep], "": [1], "\ud800": [1], "n" * 300: [1]}
    table = Server(tmp_path).logged({"user": [1, 2, 3]} | odd | lost)
    assert table["ctrflow_row"].to_pylist() == [0, 1, 2]
    assert sent_columns(table) == {
        "user": ["1", "2", "3"],
        "mixed": ["1", "a", "[true]"],
        "long": [str(2**70), "1", None],
        "exact": [str(2**60 + 1), "0.5", None],
        "nested": ["[[1]]", '[{"a": "b"}]', None],
        "text": ["?", "\ufffd", "é"],
        "either": [None, 2, None],
        "either.a": [1, None, None],
        "sent_CTRFLOW_row": [7] * 3,
        "lone": ["x"] * 3,
    }


def test_thousands_of_names_do_not_crowd_out_a_common_one(tmp_path, monkeypatch):
    monkeypatch.setattr(request_log, "FILE_BYTES", request_log.MAX_BYTES)
    requests = [[{"user": 1, f"n{n}-{row}": 1, "price": row} for row in range(1500)] for n in range(2)]
    table = Server(tmp_path).logged(*requests)
    assert table["price"].to_pylist() == [*range(1500)] * 2
    assert len(sent_columns(table)) == 1 + extra_columns.MAX_COLUMNS


def test_unread_columns_count_towards_the_limit_on_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(request_log, "MAX_BYTES", 1 << 20)
    server = Server(tmp_path)
    server.logged({"user": [1] * 200, "page": ["x" * 10_000]}, {"user": [1], "page": ["x" * 10_000]})
    assert server.counts == {"unlogged_rows": 200, "logged_rows": 1}


@pytest.mark.parametrize("is_read", [False, True])
def test_a_row_without_a_time_gets_the_requests(tmp_path, is_read):
    inputs = (USER, Column(name="at", role="calendar"))[: 1 + is_read]
    requests = [{"user": [1] * 3, "AT": [START, "2023-11-14T22:13:21Z", None]}]
    requests += [] if is_read else [{"user": [1]}, {"user": [1, 2], "at": ["soon", [1]]}]
    table = Server(tmp_path, inputs, Column(name="at", role="time")).logged(*requests)
    assert list(sent_columns(table)) == ["user", "at"]
    assert [moment.timestamp() for moment in table["at"][:2].to_pylist()] == [START, START + 1]
    assert table["at"][2:].equals(table["ctrflow_time"][2:])


def test_the_log_and_click_files_train_a_feature_that_the_model_did_not_read(tmp_path, monkeypatch):
    clock = SimpleNamespace(time=time.time)
    monkeypatch.setattr(request_log, "time", clock)
    devices = [None, "phone", None, 7]  # in each of four files
    for part, device in enumerate(devices):
        champion, challenger = (Server(tmp_path / "requests", version=version) for version in "12")
        for number in range(100 * part, 100 * part + 100):
            rows = {"user": [number, number + 1]} | ({"device": [device]} if device else {})
            for server, role, delay in ((champion, "champion", 0), (challenger, "shadow", 0.25)):
                clock.time = lambda now=START + number + delay: now
                server.send(rows, f"r{number}", role)
        champion.log.close()
        challenger.log.close()
    clicks = [
        {"ctrflow_request_id": f"r{n}", "ctrflow_row": 1, "at": START + n + 3} for n in range(0, 400, 2)
    ]
    pyarrow.csv.write_csv(pa.Table.from_pylist(clicks), tmp_path / "clicks.csv")

    config = DataConfig(
        path="requests",
        label="clicked",
        time="ctrflow_time",
        id=["ctrflow_request_id", "ctrflow_row"],
        events={"clicked": {"path": "clicks.csv", "time": "at", "window": "10s"}},
    )
    features = [USER, device := Column(name="device", role="categorical")]
    preview(source := Source.open(config, tmp_path), features)
    data = SplitSummary.read(split := split_data(source, features))
    assert (data.withheld_rows, data.copied_rows, data.events["clicked"].counted) == (16, 0, 200)
    rows = pa.concat_tables(read_part(split, *PARTS)).select([USER.key, device.key, data.label.key])
    assert [tuple(row.values()) for row in rows.to_pylist()] == [
        (str(n + row), devices[n // 100] and str(devices[n // 100]), row and n % 2 == 0)
        for n in range(392)
        for row in (0, 1)
    ]
