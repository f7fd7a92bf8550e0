"""`ctrflow ingest --watch`, one look at a time."""

import logging
import os

import pyarrow as pa
import pytest

from ctrflow.data.incremental import arrivals
from ctrflow.data.sources.data_file import DataFile
from ctrflow.serving.live import ingest
from ctrflow.serving.live.entries import EventBatch
from ctrflow.serving.live.files import FileFeed
from ctrflow.serving.live.store import open_store, read_entries
from tests.news import DAYS, configure, write_day
from tests.serving.live.test_ingest import write_csv
from tests.tables import Database


@pytest.fixture
def champion_files(monkeypatch):
    """The keys of the files that the champion was trained on. tests/stack has a real champion."""
    keys = set()
    monkeypatch.setattr(ingest, "_trained", lambda name: ingest._Trained(keys))
    return keys


@pytest.fixture
def watcher(tmp_path, champion_files, caplog):
    caplog.set_level(logging.INFO)
    configure(tmp_path)
    return ingest.Watcher(tmp_path / "news.yaml", None)


def stored_rows():
    store = open_store("news", None)
    return sum(len(EventBatch.decode(entry.data).table) for entry in read_entries(store, store.marks().head))


def record_calls(monkeypatch, owner, method):
    """Returns a list that gets the name of the file in each call of a method."""
    names, original = [], getattr(owner, method)

    def recording(*arguments):
        names.append(arguments[-1].name)
        return original(*arguments)

    monkeypatch.setattr(owner, method, recording)
    return names


def test_a_file_without_a_last_line_end_is_fed_once_it_has_waited(watcher, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ingest, "RECHECK_SECONDS", 0)
    write_csv(tmp_path / "logs" / "0.csv", DAYS[1][:100])
    watcher.look()
    write_csv(path := tmp_path / "logs" / "1.csv", DAYS[1][100:130])
    os.truncate(path, path.stat().st_size - 1)
    watcher.look()
    watcher.look()
    assert stored_rows() == 100
    assert caplog.text.count("still being written") == 1
    result = ingest.ingest_once(tmp_path / "news.yaml", None)
    assert result.unfinished_files == 1 and "all the complete files" in str(result)

    monkeypatch.setattr(arrivals, "WRITING_SECONDS", 0)
    watcher.look()
    assert stored_rows() == 130


def test_after_a_rollback_the_files_that_the_champion_lacks_are_fed(
    watcher, champion_files, tmp_path, monkeypatch
):
    champion_files.add(DataFile(str(write_day(tmp_path, DAYS[1]))).digest())
    watcher.look()
    champion_files.clear()
    watcher.look()
    assert stored_rows() == 0

    monkeypatch.setattr(ingest, "RECHECK_SECONDS", 0)
    watcher.look()
    assert stored_rows() == len(DAYS[1])


@pytest.mark.parametrize("repair", ["file", "config"])
def test_a_bad_file_holds_back_no_other_and_is_read_again_only_after_a_repair(
    repair, watcher, tmp_path, monkeypatch, caplog
):
    read, rows = record_calls(monkeypatch, FileFeed, "feed_log"), DAYS[1][:3].to_pylist()
    write_day(tmp_path, pa.Table.from_pylist([*rows, rows[0] | {"shown_at": 39 * 10**8}]), "0")
    write_day(tmp_path, DAYS[1][10:20], "1")
    watcher.look()
    write_day(tmp_path, DAYS[1][20:30], "2")
    watcher.look()
    assert (stored_rows(), read) == (20, ["0.parquet", "1.parquet", "2.parquet"])
    assert caplog.text.count("is in the future") == 1

    if repair == "file":
        write_day(tmp_path, DAYS[1][:3], "0")
    else:
        configure(tmp_path, data={"max_bad_rows": 1})
    watcher.look()
    assert stored_rows() == 23


def test_only_new_and_changed_files_are_hashed(watcher, tmp_path, monkeypatch):
    write_day(tmp_path, DAYS[1][:10], "0")
    write_day(tmp_path, DAYS[1][10:20], "1")
    watcher.look()
    hashed = record_calls(monkeypatch, DataFile, "digest")
    write_day(tmp_path, DAYS[1][10:30], "1")
    write_day(tmp_path, DAYS[1][30:40], "2")
    watcher.look()
    assert (stored_rows(), sorted(hashed)) == (40, ["1.parquet", "2.parquet"])


def test_a_query_is_asked_again_even_after_a_bad_row(watcher, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ingest, "RECHECK_SECONDS", 0)
    database = Database(f"sqlite:///{tmp_path}/logs.db", monkeypatch)
    configure(tmp_path, data={"path": None, **database.location})
    database.append(DAYS[1][:100])
    watcher.look()
    database.append(DAYS[1][100:130])
    database.run("update logs set clicked = 7 where rowid = 130")
    watcher.look()
    assert (stored_rows(), "row 130, column clicked" in caplog.text) == (100, True)
    database.run("update logs set clicked = 0 where rowid = 130")
    watcher.look()
    assert stored_rows() == 130
