import gzip
import os
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.config.data import DataConfig
from ctrflow.data.sources.locations import NoFiles, find_files
from ctrflow.data.sources.source import Source
from ctrflow.data.sources.urls import without_secrets
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.stage import read_part, split_data
from ctrflow.data.values.columns import Column
from ctrflow.errors import TransientError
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
def faults():
    """The status with which the web server answers paths that hold each of these texts."""
    return {}


@pytest.fixture
def web(logs, faults, monkeypatch):
    """A web server that, like many, ignores requests for a range."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if not (status := next((faults[part] for part in faults if part in unquote(self.path)), None)):
                return super().send_head()
            self.send_response(status)
            self.send_header("Content-Length", "0")
            return self.end_headers()

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=logs.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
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
        "memory://bucket/**/a.*",
        "zip://logs/**::{logs}.zip",
        "zip://*::{logs}.zip",
        "http://{web}/logs/*/a.*",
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
    for host, fault in ((web, InputError), (f"127.0.0.1:{free_port()}", TransientError)):
        with pytest.raises(fault, match=r"absent\.csv cannot be read") as caught:
            rows_at(f"http://me:secret@{host}/absent.csv?signature=secret", logs)
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://db/mlflow?password=secret", "postgresql://db/mlflow"),
        ("postgresql://db:5432/mlflow?user=me&password=se@cr'et", "postgresql://db:5432/mlflow"),
        ("postgresql+psycopg://me:se/cret@db/mlflow", "postgresql+psycopg://db/mlflow"),
        ("postgresql://me:12/se@cr/et@db:5432/mlflow?sslpassword=secret", "postgresql://db:5432/mlflow"),
        ("at 'mysql://me:s e?c=r#et@db/mlflow'.", "at 'mysql://db/mlflow'."),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dsecret", "mssql+pyodbc:///"),
        ("zip://*.csv::s3://key:se/cr+et@logs/a.zip", "zip://*.csv::s3://logs/a.zip"),
        ("az://logs/a.csv?sv=2024&sig=secret is absent", "az://logs/a.csv is absent"),
        ("sftp://me:se@cret@host/me@home.csv", "sftp://host/me@home.csv"),
        ("https://token@host/a.csv?secret", "https://host/a.csv"),
        ("https://host?user=me@home&sig=secret", "https://host"),
        ("https://host/my logs.csv?sig=secret", "https://host/my logs.csv"),
        ("Max retries exceeded with url: /a.csv?sig=secret (x)", "Max retries exceeded with url: /a.csv (x)"),
        ('{"path": "https://host/a?sig=secret", "b": 1}', '{"path": "https://host/a", "b": 1}'),
        ("s3://logs/day=1/hour-?.csv", None),
        ("s3://logs/10:00/me@home.csv", None),
        ("https://host:8443/me@home/a.csv", None),
        ("http://[::1]:80/me@home.csv", None),
        ("zip://a.csv::s3://logs/me@home.zip", None),
        ("postgresql://db:5432/mlflow is down. Ask me@home?", None),
    ],
)
def test_urls_lose_their_secrets_and_nothing_else(text, shown):
    assert without_secrets(text) == (shown or text)


def test_an_unknown_store_is_named(tmp_path):
    with pytest.raises(InputError, match=r"nowhere://logs cannot be opened: Protocol not known"):
        find_files("nowhere://logs", tmp_path)


def test_the_other_links_of_an_index_page_are_no_files(logs, web):
    links = ("?C=N;O=D", "/", "../", "mailto:me@example.com", "day=1/", "day=2/a.csv.gz")
    (logs / "index.html").write_text("".join(f'<a href="{link}">x</a>' for link in links))
    assert len(rows_at(f"http://{web}/logs/", logs)) == 150


@pytest.mark.parametrize("place", ["a.csv.gz", "day=2/"])
@pytest.mark.parametrize(
    ("status", "fault"), [(503, TransientError), (429, TransientError), (403, InputError)]
)
def test_what_a_server_withholds_is_not_left_out(logs, web, faults, place, status, fault):
    faults[place] = status
    with pytest.raises(fault, match=str(status)):
        rows_at(f"http://{web}/logs/", logs)


def test_an_outage_of_s3_is_tried_again_and_bad_settings_are_not(tmp_path, web, faults, monkeypatch, request):
    s3fs = pytest.importorskip("s3fs")
    s3fs.S3FileSystem.clear_instance_cache()
    request.addfinalizer(s3fs.S3FileSystem.clear_instance_cache)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{web}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(InputError, match="Unable to locate credentials"):
        find_files("s3://bucket/logs", tmp_path)

    s3fs.S3FileSystem.clear_instance_cache()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    for status, fault in ((503, TransientError), (403, InputError), (400, InputError)):
        faults["/bucket"] = status
        for name in ("a.csv", "logs", "logs/*.csv"):
            with pytest.raises(fault, match="cannot be read"):
                find_files(f"s3://bucket/{name}", tmp_path)
    with pytest.raises(InputError, match="Invalid bucket name"):
        find_files("s3://my bucket/logs", tmp_path)


def test_a_name_with_brackets_is_itself_before_it_is_a_glob(tmp_path):
    store = fsspec.filesystem("memory")
    store.pipe({f"/odd/{name}": b"x" for name in ("a[1].csv", "a1.csv", "b[2]/c.csv")})
    for pattern, name in {"a[1].csv": "a[1].csv", "a[0-9].csv": "a1.csv", "b[2]": "b[2]/c.csv"}.items():
        assert list(map(str, find_files(f"memory://odd/{pattern}", tmp_path))) == [f"memory://odd/{name}"]
    with pytest.raises(NoFiles):
        find_files("memory://odd/c*", tmp_path)
