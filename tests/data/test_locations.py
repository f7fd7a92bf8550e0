import gzip
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import CtrflowError, InputError
from ctrflow.config.data import DataConfig
from ctrflow.data.columns import Column
from ctrflow.data.locations import find_files
from ctrflow.data.parts import PARTS
from ctrflow.data.source import Source
from ctrflow.data.split import read_part, split_data
from tests.processes import free_port

COLUMNS = [Column(name="day", role="categorical"), Column(name="row", role="dense")]


@pytest.mark.parametrize("pattern", ["logs", "logs/*", "logs/**/day*.csv", "{base}/logs"])
def test_files_come_in_natural_order_without_bookkeeping(tmp_path, pattern):
    base = tmp_path / "odd [name]"
    (base / "logs/_temporary").mkdir(parents=True)
    for name in ("day10.csv", "day2.csv", "_SUCCESS", ".day2.csv.crc", "_temporary/day3.csv"):
        (base / "logs" / name).touch()
    assert [path.name for path in find_files(pattern.format(base=base), base)] == ["day2.csv", "day10.csv"]


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "clicks.csv").touch()
    with pytest.raises(InputError, match=r'No data file is at .*click\.csv.*Did you mean "clicks\.csv"'):
        find_files("click.csv", tmp_path)


@pytest.fixture
def logs(tmp_path):
    """Three days, whose columns change order, case and type."""
    for day in (1, 2, 10):
        (tmp_path / f"logs/day={day}").mkdir(parents=True)
    (tmp_path / "logs/_SUCCESS").touch()
    pq.write_table(pa.table({"row": range(100), "y": [False, True] * 50}), tmp_path / "logs/day=1/a.parquet")
    lines = "".join(f"{['no', 'yes'][row % 2]};{row},0\n" for row in range(100, 150))
    (tmp_path / "logs/day=2/a.csv.gz").write_bytes(gzip.compress(f"Y;Row\n{lines}".encode()))
    lines = "".join(f'{{"row": "{row}", "y": {row % 2}}}\n' for row in range(150, 200))
    (tmp_path / "logs/day=10/a.jsonl").write_text(lines)
    return tmp_path / "logs"


@pytest.fixture
def web(logs, monkeypatch):
    """A web server that, like many, ignores requests for a range."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=logs.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def rows_at(path, base):
    folder = split_data(Source.open(DataConfig(path=path, label="y"), base), COLUMNS)
    rows = [row for table in read_part(folder, *PARTS) for row in table.to_pylist()]
    return [(row["categorical:day"], row["dense:row"], row["label:y"]) for row in rows]


@pytest.mark.parametrize(
    "path",
    [
        "logs",
        "file://{logs}",
        "memory://bucket/logs",
        "memory://bucket/logs/*/a.*",
        "zip://logs/**::{logs}.zip",
        "http://{web}/logs/",
    ],
)
def test_a_partitioned_folder_of_mixed_files_is_one_log_wherever_it_lies(logs, web, path):
    fsspec.filesystem("memory").put(f"{logs}/", "/bucket/logs", recursive=True)
    with zipfile.ZipFile(logs.with_suffix(".zip"), "w") as archive:
        for file in logs.rglob("a.*"):
            archive.write(file, file.relative_to(logs.parent))
    expected = [("1" if row < 100 else "2" if row < 150 else "10", row, row % 2) for row in range(200)]
    assert rows_at(path.format(logs=logs, web=web), logs.parent) == expected


def test_a_signed_url_works_and_is_never_shown(logs, web):
    assert len(rows_at(f"http://{web}/logs/day=1/a.parquet?signature=secret", logs)) == 100
    for host, fault in ((web, InputError), (f"127.0.0.1:{free_port()}", CtrflowError)):
        with pytest.raises(fault, match=r"absent\.csv cannot be read") as caught:
            rows_at(f"http://me:secret@{host}/absent.csv?signature=secret", logs)
        assert "secret" not in str(caught.value)


def test_an_unknown_store_is_named(tmp_path):
    with pytest.raises(InputError, match=r"nowhere://logs cannot be opened: Protocol not known"):
        find_files("nowhere://logs", tmp_path)
