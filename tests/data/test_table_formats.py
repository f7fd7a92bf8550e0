"""A table's files are never read as plain files, however a path leads to them."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.config.data import DataConfig, FileFormat
from ctrflow.config.location import Location
from ctrflow.data.inference.draft import draft_config
from ctrflow.data.sources.locations import find_files
from ctrflow.data.sources.source import Source
from ctrflow.errors import TransientError

LOGS = {
    "a Delta Lake": "_delta_log/00000000000000000000.json",
    "an Iceberg": "metadata/00001-4f1c2a9e-77d0-4c55-9d1b-0c5a3e6b8f21.metadata.json",
    "a Hudi": ".hoodie/hoodie.properties",
}


@pytest.fixture(params=LOGS)
def refusal(request, tmp_path):
    """Writes the table lake/clicks beside the plain folder lake/plain, and gives the message for it."""
    for name in ("clicks/data/day=1/a.parquet", "plain/a.parquet", "plain/metadata/notes.metadata.json"):
        (path := tmp_path / "lake" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"user": [1, 2], "y": [0, 1]}), path)
    (log := tmp_path / "lake/clicks" / LOGS[request.param]).parent.mkdir()
    log.write_text("{}")
    return f"is {request.param} table, whose files also hold rows that were updated or deleted"


@pytest.fixture
def failing():
    """The status with which the web server answers a path."""
    return {}


@pytest.fixture
def roots(refusal, failing, tmp_path, monkeypatch):
    """Forms of a path in the same files, in each kind of store."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(failing[self.path]) if self.path in failing else super().send_head()

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    memory = fsspec.filesystem("memory")
    memory.put(f"{tmp_path}/lake/", f"/{tmp_path.name}/lake", recursive=True)
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "lake")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        web = f"http://me:secret@127.0.0.1:{server.server_port}/{{}}"
        yield [
            "{}",
            f"file://{tmp_path}/{{}}",
            f"memory://{tmp_path.name}/{{}}",
            f"zip://{{}}::{archive}",
            web,
        ]
        server.shutdown()
    memory.rm(f"/{tmp_path.name}", recursive=True)


def test_every_path_into_a_table_is_refused_and_its_neighbour_is_read(tmp_path, refusal, roots):
    for root in roots:
        for path in ("", "clicks/data/day=1/", "clicks/data/*/*.parquet", "**/*.parquet"):
            with pytest.raises(InputError, match=f"lake/clicks {refusal}") as caught:
                find_files(root.format(f"lake/{path}"), tmp_path)
            assert "secret" not in str(caught.value)
        for path, count in (("plain/", 2), ("*/a.parquet", 1)):
            assert len(find_files(root.format(f"lake/{path}"), tmp_path)) == count


def test_a_table_is_found_from_within_through_links_and_at_the_top_of_an_archive(tmp_path, refusal):
    (tmp_path / "latest").symlink_to(day := tmp_path / "lake/clicks/data/day=1")
    (tmp_path / "lake/plain/b.parquet").symlink_to(day / "a.parquet")
    archive = shutil.make_archive(tmp_path / "table", "zip", tmp_path / "lake/clicks")
    for path, base in (
        ("a.parquet", day),
        (".", day),
        ("latest", tmp_path),
        ("lake/plain", tmp_path),
        (f"zip://data::{archive}", tmp_path),
    ):
        with pytest.raises(InputError, match=refusal):
            find_files(path, base)


def test_a_side_table_and_init_are_refused_too(tmp_path, refusal):
    config = DataConfig(path="lake/plain", label="y", join=[{"path": "lake/clicks/data", "key": "user"}])
    with pytest.raises(InputError, match=refusal):
        Source.open(config, tmp_path)
    with pytest.raises(InputError, match=refusal):
        draft_config(Location(path=str(tmp_path / "lake/clicks/data")), ["y"], None, FileFormat(), None)


def test_a_closed_parent_folder_is_no_fault_but_an_outage_is(tmp_path, roots, failing):
    failing["/_delta_log"] = 403
    assert len(find_files(roots[-1].format("lake/plain/"), tmp_path)) == 2
    failing["/_delta_log"] = 503
    with pytest.raises(TransientError):
        find_files(roots[-1].format("lake/plain/"), tmp_path)
