"""Whatever a table does to its files, every live row is trained on once, and again if its label changes."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from ctrflow import InputError
from ctrflow.config.data import DataConfig
from ctrflow.data.incremental import ingest_log
from ctrflow.data.incremental.arrivals import find_arrivals, increment
from ctrflow.data.incremental.ingest_log import Past, write_ingest_log
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.intake import NoNewRows
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.values.columns import Column
from tests.tables import Delta, new_table

ROW, ITEM = Column(name="row", role="group"), Column(name="item", role="categorical")
START = 1_700_000_000
KINDS = ["delta", "iceberg", "sqlite", "postgres"]


class Line:
    """A table, and a line of champions that only notes the rows that it is given."""

    def __init__(self, table, folder, items=10**9, step=60, **config):
        self.table, self.folder, self._items, self._step = table, folder, items, step
        self.config = DataConfig(**{"label": "clicked", "time": "time"} | table.location | config)
        self.rows, self.past, self.trained, self._rng = 0, None, Counter(), np.random.default_rng(0)

    def append(self, count):
        rows, self.rows = self.rows + np.arange(count), self.rows + count
        columns = {
            "item": self._rng.integers(self._items, size=count),
            "time": START + rows * 60 // self._step * self._step,
        }
        self.table.append(
            pa.table(
                {"row": rows, "bought": rows % 2, "clicked": self._rng.integers(2, size=count), **columns}
            )
        )

    def retrain(self):
        """The summary of its split, or the NoNewRows, or None if no part was new."""
        source = Source.open(self.config, self.folder).after(self.past and self.past.trained_until)
        arrivals = find_arrivals(source, self.past.entries if self.past else (), 0, [])
        if not arrivals.new:
            return None
        self.source = source = increment(arrivals, self.past) if self.past else source
        try:
            split = split_data(source, [ROW, ITEM])
        except NoNewRows as error:
            return error
        (folder := self.folder / f"handover-{split.name}").mkdir()
        data, places = SplitSummary.read(split), list(map(str, source.logs))
        write_ingest_log(
            folder, split, read_part(split, "train"), [task.label for task in data.tasks], places, source.past
        )
        self.past = Past(folder.name, folder, data.tuned_until)
        self.trained.update(rows_of(split, "train"))
        self.held_out = rows_of(split, "validation", "test")
        return data

    def assert_no_news(self):
        result = self.retrain()
        assert result is None or (isinstance(result, NoNewRows) and not result.has_corrections)


def rows_of(split, *parts):
    return [int(row) for table in read_part(split, *parts) for row in table[ROW.key].to_pylist()]


@pytest.fixture
def new_line(kind, tmp_path, monkeypatch, request):
    return lambda **options: Line(new_table(kind, tmp_path, monkeypatch, request), tmp_path, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("config", [{}, {"id": "row"}, {"time": None}], ids=["time", "id", "neither"])
def test_compaction_is_no_news_an_update_corrects_and_deleted_rows_are_left_out(new_line, config, caplog):
    line = new_line(**config)
    for count in (300, 170, 30):
        line.append(count)
    assert line.retrain().rows["train"] == 400
    line.assert_no_news()
    line.table.compact()
    line.assert_no_news()

    corrected, deleted = sorted(line.trained)[::40], line.held_out[::10]
    line.table.delete(deleted)
    line.assert_no_news()
    line.table.flip(corrected)
    assert line.retrain().has_corrections
    line.append(400)
    assert line.retrain().corrected_rows == len(corrected)
    line.table.compact()
    line.assert_no_news()
    line.append(400)
    assert line.retrain().corrected_rows == 0
    expected = Counter(range(1300)) + Counter(corrected) - Counter(deleted)
    assert line.trained + Counter(line.held_out) == expected
    assert "is gone" not in caplog.text


@pytest.mark.parametrize("kind", ["delta", "sqlite"])
@pytest.mark.parametrize("remembered", [10**9, 1], ids=["with hashes", "with hashes dropped"])
@pytest.mark.parametrize("seed", range(2))
def test_tiny_commits_of_rows_that_are_equal_by_chance(new_line, monkeypatch, remembered, seed):
    """Too few rows to show an overlap: 3 items, and times that ten rows share."""
    monkeypatch.setattr(ingest_log, "REMEMBERED_ROWS", remembered)
    line, rng = new_line(items=3, step=600), random.Random(seed)
    for _ in range(4):
        for count in (200, 10, 10, 20):
            line.append(count)
            if rng.random() < 0.3:
                line.table.compact()
        line.retrain()
        if rng.random() < 0.7:
            line.table.compact()
            line.assert_no_news()
    assert line.trained + Counter(line.held_out) == Counter(range(line.rows))


@pytest.mark.parametrize("kind", ["delta", "sqlite"])
@pytest.mark.parametrize("items", [5, 500, 10**9])
def test_without_times_equal_rows_are_counted(new_line, items):
    line = new_line(items=items, time=None)
    for _ in range(3):
        for count in (400, 20, 20):
            line.append(count)
            line.table.compact()
        line.retrain()
        assert line.trained.total() + len(line.held_out) == line.rows
        line.table.compact()
        line.assert_no_news()


@pytest.mark.parametrize("kind", ["delta"])
def test_without_times_deleted_rows_that_new_ones_may_equal_stop_the_retrain(new_line):
    line = new_line(items=3000, time=None)
    line.append(3000)
    line.retrain()
    line.table.delete(range(1000))
    line.append(1000)
    with pytest.raises(InputError, match=r"Set data\.id or data\.time"):
        line.retrain()


@pytest.mark.parametrize("kind", ["delta"])
def test_late_rows_are_trained_on_though_their_times_were_compacted_and_forgotten(new_line, monkeypatch):
    monkeypatch.setattr(ingest_log, "REMEMBERED_ROWS", 1)
    line = new_line()
    for _ in range(3):
        line.append(500)
        line.table.compact()
        line.retrain()
    late = [-1, -2]
    line.table.append(
        pa.table({"row": late, "bought": [0, 0], "clicked": [0, 1], "item": late, "time": [START + 90] * 2})
    )
    line.append(500)
    line.retrain()
    assert line.trained + Counter(line.held_out) == Counter([*range(2000), *late])


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_retrain_reads_only_the_new_and_the_unfinished_files_and_records_the_version(new_line):
    line = new_line()
    for _ in range(5):
        line.append(100)
    line.retrain()
    line.append(100)
    assert list(line.retrain().snapshots.values()) == [line.table.version()]
    assert len(line.source.logs) == 2


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_retrain_asks_only_for_the_rows_since_the_lookback(new_line):
    line = new_line()
    line.append(10_000)
    line.retrain()
    line.append(1000)
    line.table.flip([0, 7900])
    data = line.retrain()
    assert (data.repeated_rows + data.corrected_rows, data.corrected_rows) == (24 * 60 + 1, 1)
    assert line.trained + Counter(line.held_out) == Counter([*range(11_000), 7900])


@pytest.mark.parametrize("kind", ["delta"])
def test_an_update_corrects_a_later_label_in_both_directions(new_line):
    line = new_line(label=["clicked", "bought"])
    line.append(500)
    line.retrain()
    line.table.table.update({"bought": "1 - bought"}, predicate='"row" < 6')
    for corrected in (6, 0):
        line.append(500)
        assert line.retrain().corrected_rows == corrected


@pytest.mark.parametrize("kind", ["delta"])
def test_clicks_that_were_deleted_are_not_taken_back_by_a_compaction(new_line, tmp_path):
    clicks = Delta(tmp_path, "clicks")
    line = new_line(id="row", events={"clicked": clicks.location | {"window": "1s"}})
    clicks.append(pa.table({"row": range(0, 1000, 3)}))
    line.append(500)
    line.retrain()
    clicks.delete(range(300))
    line.append(500)
    line.table.compact()
    assert line.retrain().corrected_rows == 0


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_longer_lookback_brings_back_no_row_whose_hash_was_dropped(new_line, monkeypatch):
    monkeypatch.setattr(ingest_log, "REMEMBERED_ROWS", 1)
    line = new_line()
    for lookback in ("1h", "1h", "1h", "30d"):
        sql = line.table.location["sql"] | {"lookback": lookback}
        line.config = DataConfig(label="clicked", time="time", sql=sql)
        line.append(500)
        line.retrain()
    assert line.trained + Counter(line.held_out) == Counter(range(2000))
