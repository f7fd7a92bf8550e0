"""A row that is in the data twice counts once, and rows that repeat by nature all count."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.config.data import DataConfig
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.storage import spill
from ctrflow.data.values.columns import Column

KIND, NUMBER = Column(name="kind", role="categorical"), Column(name="number", role="group")
PRICE = Column(name="price", role="dense")
TIMES = pytest.mark.parametrize("time", ["time", None])


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(spill, "BUCKET_ROWS", 2000)


def log(rows, kinds, seed=0, start=0):
    """`number` names each row, but is no feature. The fewer the kinds, the more rows are equal by chance."""
    rng = np.random.default_rng(seed)
    kind, number = (kinds * rng.random(rows) ** 2).astype(int), start + np.arange(rows)
    clicked = (rng.random(rows) < 0.1 + 0.1 * (kind % 3)).astype(int)
    return pa.table({"number": number, "kind": kind, "time": number // 100, "clicked": clicked})


def shuffled(rows):
    return rows.take(np.random.default_rng(0).permutation(len(rows)))


def split(folder, *files, features=(KIND,), **config):
    for number, rows in enumerate(files):
        pq.write_table(rows, folder / f"{number}.parquet")
    source = Source.open(DataConfig(path="*.parquet", label="clicked", **config), folder)
    return split_data(source, [*features, NUMBER])


def kept(folder, *files, **config):
    """The label of each row that the split has, by its number."""
    rows = pa.concat_tables(read_part(split(folder, *files, **config), *PARTS))
    numbers = list(map(int, rows[NUMBER.key].to_pylist()))
    assert len(set(numbers)) == len(numbers)
    return dict(zip(numbers, rows["label:clicked"].to_pylist(), strict=True))


def labels(rows):
    return dict(zip(rows["number"].to_pylist(), rows["clicked"].to_pylist(), strict=True))


@TIMES
@pytest.mark.parametrize("kinds", [50, 3000, 10**9])
@pytest.mark.parametrize("change", [shuffled, lambda rows: rows])
def test_a_copy_of_a_file_adds_nothing(tmp_path, caplog, time, kinds, change):
    rows = log(3000, kinds)
    with caplog.at_level("INFO"):
        assert kept(tmp_path, rows, change(rows), time=time) == labels(rows)
    assert f"3,000 rows are copies, and count once: of {tmp_path}/0.parquet in {tmp_path}/1" in caplog.text


@TIMES
@pytest.mark.parametrize("shared", [3, 300, 2000])
def test_exports_that_overlap_give_each_row_once(tmp_path, time, shared):
    rows = log(5000, 10**12)
    assert kept(tmp_path, rows[:3000], shuffled(rows[3000 - shared :]), time=time) == labels(rows)


@TIMES
def test_an_overlap_is_found_among_rows_that_also_repeat_by_chance(tmp_path, time):
    rows = log(9000, 10**6 if time is None else 5000)
    folder = split(tmp_path, rows[:6000], shuffled(rows[4000:]), time=time)
    assert SplitSummary.read(folder).copied_rows == pytest.approx(2000, abs=150)


@TIMES
def test_each_of_many_growing_exports_adds_its_new_rows(tmp_path, time):
    rows = log(3000, 10**12)
    assert kept(tmp_path, *(rows[:end] for end in range(200, 3001, 200)), time=time) == labels(rows)


@TIMES
def test_copies_within_one_file_count_once(tmp_path, time):
    rows = log(3000, 10**12)
    assert kept(tmp_path, shuffled(pa.concat_tables([rows, rows[1000:]])), time=time) == labels(rows)


@pytest.mark.parametrize("kinds", [1000, 10**9])
@pytest.mark.parametrize("times", [2, 3, 5])
def test_a_file_that_holds_itself_several_times_keeps_its_own_repeats(tmp_path, kinds, times):
    rows = log(3000, kinds)
    data = SplitSummary.read(split(tmp_path, shuffled(pa.concat_tables([rows] * times))))
    assert (sum(data.rows.values()), sum(data.clicks.values())) == (3000, np.sum(rows["clicked"]))


def test_copies_of_copies_take_no_repeat_from_a_file_that_grew(tmp_path):
    rows = log(6000, 10_000)
    data = SplitSummary.read(split(tmp_path, rows[:3000], shuffled(rows[:3000]), shuffled(rows)))
    assert (sum(data.rows.values()), sum(data.clicks.values())) == (6000, np.sum(rows["clicked"]))


@pytest.mark.parametrize("is_one_file", [False, True])
def test_an_overlap_among_many_repeats_names_the_files_and_an_id_resolves_it(tmp_path, is_one_file):
    rows = log(12_000, 20_000)
    files = [pa.concat_tables([rows[:10_000], rows[2000:]])] if is_one_file else [rows[:9000], rows[3000:]]
    with pytest.raises(
        InputError, match=r"parquet holds copies of some (of its own rows|rows of .*0\.parquet)"
    ):
        split(tmp_path, *files)
    assert kept(tmp_path, *files, id="number") == labels(rows)


@TIMES
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda price, clicked: price.round(4), "as a rounded copy does"),
        (lambda price, clicked: price + clicked, "as if a column had changed with the label"),
    ],
)
def test_a_copy_with_other_numbers_names_both_files(tmp_path, time, change, message):
    rows, price = log(3000, 10**9), np.random.default_rng(1).random(3000)
    files = [rows.append_column("price", [p]) for p in (price, change(price, rows["clicked"].to_numpy()))]
    with pytest.raises(InputError, match=rf"1\.parquet repeats .*0\.parquet.*{message}"):
        split(tmp_path, files[0], shuffled(files[1]), features=[KIND, PRICE], time=time)
    assert kept(tmp_path, *files, features=[KIND, PRICE], time=time, id="number") == labels(rows)


@TIMES
@pytest.mark.parametrize("kinds", [3, 50, 1000, 10**4, 10**6])
@pytest.mark.parametrize("sizes", [[6000], [3000, 3000], [5700, 300], [300, 5700], [150] * 40])
def test_rows_that_repeat_by_nature_all_count(tmp_path, time, kinds, sizes):
    """The files are dealt out at random, as between servers, so that they share their times too."""
    rows, ends = shuffled(log(6000, kinds, seed=kinds + len(sizes))), np.cumsum(sizes)
    files = [rows[end - size : end] for size, end in zip(sizes, ends, strict=True)]
    assert len(kept(tmp_path, *files, time=time)) == 6000
    priced = [file.append_column("price", file["number"]) for file in files]
    assert len(kept(tmp_path, *priced, features=[KIND, PRICE], time=time)) == 6000


def test_a_population_that_is_shown_the_same_thing_each_day_is_no_copy(tmp_path):
    days = [log(2000, 1, seed=day, start=2000 * day) for day in range(3)]
    days = [rows.set_column(1, "kind", pa.array(np.arange(2000))) for rows in days]
    assert len(kept(tmp_path, *days)) == 6000


@pytest.mark.parametrize("config", [{"time": "time"}, {}, {"id": "number"}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_late_click_in_either_copy_counts(tmp_path, config, order):
    rows = log(3000, 10**12)
    later = rows.set_column(3, "clicked", pa.array(rows["clicked"].to_numpy() | (np.arange(3000) % 15 == 0)))
    assert kept(tmp_path, *[rows, shuffled(later)][::order], **config) == labels(later)


def test_an_id_finds_copies_that_no_evidence_could(tmp_path):
    rows = log(3000, 3)
    files = pa.concat_tables([rows[:2000], rows[5:6]]), shuffled(rows[1990:])
    assert kept(tmp_path, *files, id="number") == labels(rows)
    assert kept(tmp_path, *files, id=["time", "number"], time="time") == labels(rows)


def test_an_id_that_is_empty_or_used_again_makes_a_bad_row(tmp_path):
    numbers = [*range(500), 7, None]
    rows = log(502, 10**9).set_column(0, "number", pa.array(numbers))
    with pytest.raises(InputError, match=r"0\.parquet, row 501, column number: .* same data\.id and other"):
        split(tmp_path, rows, id="number")
    lines = (split(tmp_path, rows, id="number", max_bad_rows=2) / "quarantine.jsonl").read_text().splitlines()
    assert [(bad["row"], bad["raw"]["number"]) for bad in map(json.loads, lines)] == [(501, "7"), (502, None)]


def test_an_id_that_starts_again_in_each_file_is_refused(tmp_path):
    with pytest.raises(
        InputError, match=r"1\.parquet has many of the ids in .*0\.parquet.* unrelated labels"
    ):
        split(tmp_path, log(1000, 10**9), log(1000, 10**9, seed=1), id="number")
