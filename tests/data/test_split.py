import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from ctrflow import CtrflowError, InputError
from ctrflow.config.schema import DataConfig
from ctrflow.data import split
from ctrflow.data.columns import Column
from ctrflow.data.identity import row_hashes
from ctrflow.data.parts import PARTS
from ctrflow.data.split import Source, SplitSummary, preview, read_part, split_data

ROW = [Column(name="row", role="dense")]


def write(path, rows, **columns):
    rows = np.asarray(rows)
    pyarrow.csv.write_csv(pa.table({"row": rows, "y": rows % 2} | columns), path)


def parts(tmp_path, **config):
    folder = split_data(Source.open(DataConfig(path="*.csv", label="y", **config), tmp_path), ROW)
    found = [
        [int(r) for table in read_part(folder, part) for r in table["dense:row"].to_pylist()]
        for part in PARTS
    ]
    assert list(SplitSummary.read(folder).rows.values()) == [len(rows) for rows in found]
    return found


def test_file_order_holds_across_files_and_partitions(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "PARTITION_ROWS", 32)
    write(tmp_path / "day9.csv", range(170))
    write(tmp_path / "day10.csv", range(170, 200))
    assert parts(tmp_path) == [list(range(160)), list(range(160, 180)), list(range(180, 200))]


@pytest.mark.parametrize("seed", range(6))
def test_by_time_no_row_is_lost_and_no_time_is_shared(tmp_path, seed):
    times = np.random.default_rng(seed).integers([3, 10, 1000][seed % 3], size=600)
    write(tmp_path / "a.csv", range(600), t=times)
    train, validation, test = parts(tmp_path, time="t")
    assert sorted(train + validation + test) == list(range(600))
    assert times[train].max() < times[validation].min()
    assert times[validation].max() < times[test].min()
    if seed % 3 == 2:
        assert len(train) == pytest.approx(480, abs=3)


@pytest.mark.parametrize(
    ("rows", "columns", "config", "message"),
    [
        (0, {}, {}, "too few rows"),
        (20, {}, {}, "too few rows: 20.*at least 100"),
        (100, {"y": [0, 1] * 40 + [0] * 10 + [0, 1] * 5}, {}, "all 10 validation rows are of one class"),
        (100, {"t": [1, 2] * 50}, {"time": "t"}, "2 different times"),
        (100, {"t": [*range(2 * 10**9, 2 * 10**9 + 99), 2 * 10**12]}, {"time": "t"}, "mix units"),
        (100, {}, {"time": "when"}, 'no column "when"'),
    ],
)
def test_unusable_data_is_refused_by_the_preview_and_the_stage(
    tmp_path, home, rows, columns, config, message
):
    write(tmp_path / "a.csv", range(rows), **columns)
    with pytest.raises(InputError, match=message):
        preview(DataConfig(path="a.csv", label="y", **config), tmp_path, ROW)
    with pytest.raises(InputError, match=message):
        parts(tmp_path, **config)
    assert list(home.rglob("*.parquet")) == []


def test_a_copied_stretch_that_would_be_tested_on_is_refused(tmp_path):
    write(tmp_path / "a.csv", range(1000), t=range(1000))
    write(tmp_path / "b.csv", range(700, 1100), t=range(700, 1100))
    with pytest.raises(InputError, match=r"b\.csv, row 122: .* repeat those from .*a\.csv, row 822"):
        parts(tmp_path)
    assert sum(map(len, parts(tmp_path, time="t"))) == 1400


@pytest.mark.parametrize("kinds", [4, 100, 1000])
def test_rows_that_merely_repeat_are_no_copy(tmp_path, kinds):
    write(tmp_path / "a.csv", np.random.default_rng(0).integers(kinds, size=3000))
    write(tmp_path / "b.csv", np.arange(3000) % 60)
    assert sum(map(len, parts(tmp_path))) == 6000


def test_a_file_that_changes_after_its_fingerprint_is_refused(tmp_path):
    write(tmp_path / "a.csv", range(100))
    source = Source.open(DataConfig(path="a.csv", label="y"), tmp_path)
    write(tmp_path / "a.csv", range(120))
    with pytest.raises(CtrflowError, match="changed during the run"):
        split_data(source, ROW)


def test_the_row_hash_is_the_documented_one():
    columns = [Column(name="x", role=role) for role in ("multi_hot", "dense", "categorical")]
    table = pa.table({"categorical:x": ["a", None], "dense:x": [1.0, None], "multi_hot:x": [["b", "c"], []]})

    def fnv1a(data):
        state = 0xCBF29CE484222325
        for byte in data:
            state = (state ^ byte) * 0x100000001B3 % 2**64
        return state

    assert row_hashes(table, columns).tolist() == [
        fnv1a(b"a\0%d\0b\x1fc" % 0x3F800000),
        fnv1a(b"\0\0"),
    ]
