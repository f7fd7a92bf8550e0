"""Whatever happens to the files, every row is trained on once."""

import itertools
import os
import random
import zlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from ctrflow.config.data import DataConfig
from ctrflow.data.incremental import ingest_log
from ctrflow.data.incremental.arrivals import find_arrivals, increment
from ctrflow.data.incremental.ingest_log import Past, _sorting_order, write_ingest_log
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.storage import partitions
from ctrflow.data.values.columns import Column
from ctrflow.errors import TooFewRows, TransientError

ITEM = Column(name="item", role="categorical")


def is_click(item, time):
    return zlib.crc32(f"{item} {time}".encode()) % 5 < 2


class Logs:
    """Files of (item, time) rows, and a line of champions that only notes what it is given."""

    def __init__(self, folder, time="time", **config):
        self.folder, self.config = folder, DataConfig(path="logs", label="clicked", time=time, **config)
        self.columns, self.late_clicks = [ITEM], set()
        self.files, self.past, self.trained, self.held_out = {}, None, Counter(), Counter()
        self._numbers = itertools.count()

    def rows(self, count, start):
        return [(f"i{next(self._numbers)}", start + n) for n in range(count)]

    def write(self, name, rows):
        self.files[name], (items, times) = rows, zip(*rows, strict=True)
        clicked = [int(item in self.late_clicks or is_click(item, time)) for item, time in rows]
        table = pa.table({"item": items, "time": times, "clicked": clicked})
        (path := self.folder / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        (pq.write_table if name.endswith(".parquet") else pyarrow.csv.write_csv)(table, path)
        os.utime(path, (0, next(self._numbers)))

    def remove(self, name):
        (self.folder / "logs" / name).unlink()
        return self.files.pop(name)

    def retrain(self, is_promoted=True):
        """The rows that it was given to train on, or None if there was nothing to do."""
        source = Source.open(self.config, self.folder)
        arrivals = find_arrivals(source, self.past.entries if self.past else (), 0, [])
        if not arrivals.new:
            return None
        source = increment(arrivals, self.past) if self.past else source
        try:
            split = split_data(source, self.columns)
        except TooFewRows as error:
            self.refusal = error
            return None
        items = [item for table in read_part(split, "train") for item in table[ITEM.key].to_pylist()]
        if is_promoted:
            (folder := self.folder / f"ingest-log-{next(self._numbers)}").mkdir()
            data = SplitSummary.read(split)
            places = list(map(str, source.logs))
            write_ingest_log(folder, split, read_part(split, "train"), [data.label], places, source.past)
            self.past, self.trained = (
                Past(folder.name, folder, data.tuned_until),
                self.trained + Counter(items),
            )
            rest = read_part(split, "validation", "test")
            self.held_out = Counter(item for table in rest for item in table[ITEM.key].to_pylist())
        return items


@pytest.mark.parametrize("time", ["time", None])
@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 12))])
def test_no_row_is_lost_or_learnt_twice(tmp_path, monkeypatch, time, seed):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 97)
    logs, rng, now = Logs(tmp_path, time, id="item" if seed % 3 == 2 else ()), random.Random(seed), 1000
    logs.write("first.csv", logs.rows(300, 700))
    logs.retrain()
    changes = ["new", "late", "append", "rewrite", "insert", "rename", "compact", "halve", "copy", "overlap"]
    for step in range(12):
        name, fresh = (
            rng.choice(sorted(logs.files)),
            f"{rng.choice('az')}{step}.{rng.choice(['csv', 'parquet'])}",
        )
        match rng.choice(changes):
            case "new":
                logs.write(fresh, logs.rows(200, now := now + 200))
            case "late":
                logs.write(fresh, logs.rows(150, rng.randrange(now)))
            case "append":
                logs.write(name, logs.files[name] + logs.rows(120, now := now + 200))
            case "rewrite":
                logs.write(name, rng.sample(logs.files[name], len(logs.files[name])))
            case "insert":
                logs.write(name, logs.rows(110, logs.files[name][0][1]) + logs.files[name])
            case "rename":
                logs.write(fresh, logs.remove(name))
            case "copy":
                logs.write(fresh, rng.sample(logs.files[name], len(logs.files[name])))
            case "overlap":
                logs.write(fresh, logs.files[name][-80:] + logs.rows(150, now := now + 200))
            case "halve" if len(logs.files[name]) > 50:
                rows = logs.remove(name)
                logs.write(fresh, rows[::2])
                logs.write(f"other-{fresh}", rows[1::2])
            case "compact":
                merged = dict.fromkeys(row for old in sorted(logs.files)[:3] for row in logs.remove(old))
                logs.write(fresh, list(merged))
        if rng.random() < 0.8:
            logs.retrain(is_promoted=rng.random() < 0.7)
    logs.write("zz.csv", logs.rows(3000, now + 200))
    logs.retrain()
    assert logs.trained + logs.held_out == Counter({item for rows in logs.files.values() for item, _ in rows})
    assert logs.retrain() is None


@pytest.fixture
def logs(tmp_path):
    logs = Logs(tmp_path)
    logs.write("1.csv", logs.rows(500, 0))
    logs.write("2.csv", logs.rows(500, 500))
    assert len(logs.retrain()) == 800
    return logs


def test_held_out_rows_come_next_and_finished_files_are_not_read(logs):
    logs.write("3.csv", logs.rows(800, 1000))
    arrivals = find_arrivals(Source.open(logs.config, logs.folder), logs.past.entries, 0, [])
    assert [file.name for file in increment(arrivals, logs.past).logs] == ["2.csv", "3.csv"]
    expected = [item for item, _ in logs.files["2.csv"][300:] + logs.files["3.csv"][:600]]
    assert logs.retrain(is_promoted=False) == expected == logs.retrain()


def test_a_copy_a_touch_or_the_same_rows_written_again_are_no_news(logs):
    logs.write("copy.csv", logs.files["1.csv"])
    logs.write("2.csv", logs.files["2.csv"])
    assert logs.retrain() is None
    logs.write("2.csv", logs.files["2.csv"][::-1])
    assert logs.retrain() is None


@pytest.mark.parametrize("time", ["time", None])
def test_a_file_that_is_copied_and_then_appended_to_adds_only_its_new_rows(tmp_path, time):
    logs = Logs(tmp_path, time)
    logs.write("a.csv", old := logs.rows(300, 0))
    logs.write("b.csv", logs.rows(700, 300))
    logs.retrain()
    logs.write("a-backup.csv", old)
    logs.write("a.csv", old + logs.rows(800, 1000))
    assert len(logs.retrain()) == 800
    assert max(logs.trained.values()) == 1


@pytest.mark.parametrize("time", ["time", None])
def test_rows_that_equal_a_deleted_files_by_chance_are_new(tmp_path, time):
    logs, rng = Logs(tmp_path, time), random.Random(0)
    first, second = ([(f"i{rng.randrange(20)}", rng.randrange(40)) for _ in range(1000)] for _ in range(2))
    logs.write("server-1.csv", first)
    logs.retrain()
    before, _ = logs.trained, logs.remove("server-1.csv")
    logs.write("server-2.csv", second)
    logs.retrain()
    assert logs.trained - before + logs.held_out == Counter(item for item, _ in second)


def test_a_file_that_changes_while_it_is_read_is_no_bad_input(logs):
    source = Source.open(logs.config, logs.folder)
    with (logs.folder / "logs/2.csv").open("a") as file:
        file.write("half a li")
    with pytest.raises(TransientError, match=r"2\.csv changed"):
        split_data(source, [ITEM])


def test_equal_rows_are_counted(tmp_path):
    logs, cycle = Logs(tmp_path, None), [("a", 0), ("b", 1), ("b", 1), ("c", 0)]
    assert len({is_click(*row) for row in cycle}) == 2
    logs.write("log.csv", cycle * 50)
    logs.retrain()
    logs.write("log.csv", cycle * 140)
    logs.write("other.csv", cycle * 25)  # equal to trained rows too, and yet new
    logs.retrain()
    assert logs.trained + logs.held_out == {"a": 165, "b": 330, "c": 165}


def test_a_file_of_common_rows_that_is_overwritten_with_others_loses_none(tmp_path):
    logs, rng = Logs(tmp_path, None), random.Random(0)
    days = [[(f"i{rng.randrange(5)}", rng.randrange(10**6)) for _ in range(1000)] for _ in range(2)]
    for rows in days:
        logs.write("latest.csv", rows)
        assert len(logs.retrain()) == 800


@pytest.mark.parametrize("name", ["1.csv", "1-again.csv"])
@pytest.mark.parametrize("config", [{}, {"time": None}, {"id": "item"}])
def test_late_clicks_are_learnt_once(tmp_path, name, config):
    logs = Logs(tmp_path, **config)
    logs.write("1.csv", first := logs.rows(500, 0))
    logs.write("2.csv", logs.rows(500, 500))
    logs.retrain()
    logs.late_clicks = {item for item, time in first[:100] if not is_click(item, time)}
    logs.write(name, first)
    assert (logs.retrain(), logs.refusal.has_corrections) == (None, True)

    logs.write("3.csv", logs.rows(800, 1000))
    assert set(logs.retrain()[800:]) == logs.late_clicks
    assert {item for item, count in logs.trained.items() if count > 1} == logs.late_clicks
    logs.write(name, first[::-1])
    # With an id, the ingest log cannot show that the other values are the same.
    assert (logs.retrain(), logs.refusal.has_corrections) == (None, "id" in config)


@pytest.mark.parametrize("time", ["time", None])
def test_a_file_whose_clicked_rows_are_repaired_is_learnt_again_whole(tmp_path, time):
    logs = Logs(tmp_path, time)
    first = logs.rows(500, 0)
    leaky = [(f"{item} clicked" if is_click(item, time) else item, time) for item, time in first]
    logs.late_clicks = {item for item, _ in leaky if item.endswith("clicked")}
    logs.write("1.csv", leaky)
    logs.retrain()
    logs.write("1.csv", first)
    assert logs.retrain() == [item for item, _ in first[:400]]


def test_a_file_that_repeats_its_own_rows_is_finished_like_any_other(tmp_path):
    logs = Logs(tmp_path, id="item")
    for day in range(3):
        logs.write(f"{day}.csv", (rows := logs.rows(500, 500 * day)) + rows[:3])
        logs.retrain()
    assert [entry.is_unfinished for entry in logs.past.ingest_log.entries] == [False, False, True]


def test_the_same_bytes_in_another_partition_are_other_rows(tmp_path):
    logs = Logs(tmp_path)
    logs.columns.append(Column(name="site", role="categorical"))
    logs.write("site=a/0.csv", rows := logs.rows(200, 0))
    logs.retrain()
    logs.write("site=b/0.csv", rows)
    assert len(logs.retrain()) == 192


def test_a_file_that_is_overwritten_or_rotated_loses_no_new_row(logs, caplog):
    logs.write("1.csv", rows := logs.rows(400, 1000))
    logs.remove("2.csv")
    assert logs.retrain() == [item for item, _ in rows[:320]]
    assert "2.csv is gone, with 200 rows not yet trained on" in caplog.text


def test_a_file_too_old_for_hashes_is_judged_by_its_times(tmp_path, monkeypatch):
    monkeypatch.setattr(ingest_log, "REMEMBERED_ROWS", 100)
    logs = Logs(tmp_path)
    logs.write("1.csv", logs.rows(500, 0))
    logs.write("2.csv", logs.rows(500, 500))
    logs.retrain()
    assert (logs.past.folder / ingest_log.HASHES).stat().st_size == 128 + 8 * 300
    logs.write("1.csv", logs.files["1.csv"] + logs.rows(300, 1000))
    logs.retrain()
    assert logs.trained + logs.held_out == Counter(item for rows in logs.files.values() for item, _ in rows)


@pytest.mark.parametrize("count", [0, 100, 20_000, 300_000])
def test_hashes_are_sorted_as_by_numpys_stable_sort(count):
    rng = np.random.default_rng(count)
    hashes = rng.choice(rng.integers(2**64, size=5000, dtype=np.uint64), count)
    np.testing.assert_array_equal(_sorting_order(hashes), np.argsort(hashes, kind="stable"))


def test_a_retrain_says_which_files_its_trained_rows_are_in(tmp_path, caplog):
    logs = Logs(tmp_path)
    logs.write("1.csv", first := logs.rows(1000, 0))
    logs.retrain()
    logs.write("2.csv", first[:300] + logs.rows(1000, 1000))
    with caplog.at_level("INFO"):
        logs.retrain()
    assert "1.csv again, for rows not yet trained on; left out 800 rows already trained on" in caplog.text
    assert f"turn up again in {tmp_path}/logs/2.csv; left out 300 rows already trained on" in caplog.text
