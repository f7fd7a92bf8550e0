import gzip
import hashlib
import io
import os
import threading

import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.config.data import DataConfig
from ctrflow.data.incremental.arrivals import find_arrivals
from ctrflow.data.sources import data_file
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import split_data
from ctrflow.data.values.columns import Column
from tests.synthetic import click_log

CONFIG = DataConfig(path=".", label="clicked")


def as_bytes(name):
    out = io.BytesIO()
    (pq.write_table if ".parquet" in name else pyarrow.csv.write_csv)(click_log(500, seed=len(name)), out)
    return gzip.compress(out.getvalue()) if name.endswith(".gz") else out.getvalue()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    (folder / "whole.csv").write_bytes(as_bytes("whole.csv").rstrip())  # it has no last line end
    return folder


def arrive(folder, settle=0):
    source = Source.open(CONFIG, folder)
    return find_arrivals(source, (), settle, source.all_columns([Column(name="price", role="dense")]))


def names(files):
    return [file.name for file in files]


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.csv.gz", "a.parquet.gz"])
def test_a_file_that_is_cut_short_waits_and_in_the_end_is_bad_input(folder, name):
    (folder / name).write_bytes(as_bytes(name)[:-5])
    found = arrive(folder)
    assert (names(found.new), names(found.source.logs), names(found.unfinished)) == (
        ["whole.csv"],
        ["whole.csv"],
        [name],
    )

    os.utime(folder / name, (0, 0))
    with pytest.raises(InputError, match=name):
        split_data(arrive(folder).source, [])
    (folder / name).write_bytes(as_bytes(name))
    assert names(arrive(folder).new) == [name, "whole.csv"]


@pytest.mark.parametrize(("earlier_end", "waits"), [(b"\n", True), (b"", False)])
def test_a_cut_within_the_last_cell_is_told_by_how_earlier_files_end(folder, earlier_end, waits):
    (folder / "earlier.csv").write_bytes(as_bytes("earlier.csv").rstrip() + earlier_end)

    def new():
        source = Source.open(CONFIG, folder)
        return names(find_arrivals(source, [source.key(source.logs[0])], 0, source.all_columns([])).new)

    assert new() == ([] if waits else ["whole.csv"])
    os.utime(folder / "whole.csv", (0, 0))
    assert new() == ["whole.csv"]


def test_a_file_that_grows_or_is_named_as_unfinished_waits(folder):
    for name in ("b.csv", "c.csv.part", "d.TMP", ".e.csv"):
        (folder / name).write_bytes(as_bytes(name))
    source = Source.open(CONFIG, folder)
    writer = threading.Timer(0.1, (folder / "b.csv").write_bytes, [as_bytes("b.csv") * 2])
    writer.start()
    found = find_arrivals(source, (), 2, source.all_columns([]))
    writer.join()
    assert (names(found.new), names(found.unfinished)) == (["whole.csv"], ["b.csv"])


def test_a_large_file_is_read_once_for_its_digest_until_it_is_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(data_file, "_MIN_CACHED_AGE", 0)
    (path := tmp_path / "log").write_bytes(b"a" * 2**20)
    file, before = DataFile(str(path)), path.stat()
    first = file.digest()
    with monkeypatch.context() as patch:
        patch.setattr(DataFile, "_open", None)
        assert file.digest() == first
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"b" * 2**20)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as rsync does
    assert file.digest() == hashlib.sha256(b"b" * 2**20).hexdigest()
