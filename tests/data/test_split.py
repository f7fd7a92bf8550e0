import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from ctrflow import CtrflowError, InputError
from ctrflow.config.data import DataConfig, HeldOut
from ctrflow.config.schema import Config
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.sources.source import Source, preview
from ctrflow.data.splitting import assignment
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.default_sizes import default_sizes
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.storage import partitions, spill
from ctrflow.data.storage.histogram import Histogram
from ctrflow.data.values.columns import Column
from ctrflow.training.resolving import resolve_config
from tests.synthetic import settings

ROW = [Column(name="row", role="dense")]
HOURS = 1_700_000_000 + 3600 * np.arange(240)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that small data goes through everything that large data does."""
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 64)
    monkeypatch.setattr(spill, "BUCKET_ROWS", 64)
    monkeypatch.setattr(assignment, "Histogram", lambda: Histogram(limit=16))


def write(path, rows, **columns):
    rows = np.asarray(rows)
    pyarrow.csv.write_csv(pa.table({"row": rows, "y": rows % 2} | columns), path)


def split(tmp_path, columns=ROW, **config):
    return split_data(Source.open(DataConfig(path="*.csv", label="y", **config), tmp_path), columns)


def parts(tmp_path, **config):
    folder = split(tmp_path, **config)
    found = [
        [int(r) for table in read_part(folder, part) for r in table["dense:row"].to_pylist()]
        for part in PARTS
    ]
    assert list(SplitSummary.read(folder).rows.values()) == [len(rows) for rows in found]
    return found


def test_file_order_holds_across_files_and_partitions(tmp_path):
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
        (100, {"t": [*range(45_000, 45_050), *HOURS[:50]]}, {"time": "t"}, "mix units"),
        (100, {"t": range(100)}, {"time": "t", "label_delay": "1h"}, "needs real times.*data.time_format"),
        (
            100,
            {"t": 2024010100 + np.arange(100) % 24},
            {"time": "t", "label_delay": "1h"},
            "needs real times",
        ),
        (100, {"t": HOURS[:100]}, {"time": "t", "split": {"test": "1w"}}, "leaves no rows to train on"),
        (100, {"t": np.arange(100) * 2 * 10**9}, {"time": "t"}, "unit cannot be told"),
        (100, {}, {"positive": "yes"}, "No row has a value in data.positive"),
        (100, {"y": [1, 0, -1, 1] * 25}, {}, "row 3, column y: the labels are both -1 and 0"),
        (100, {}, {"time": "when"}, 'no column "when"'),
    ],
)
def test_unusable_data_is_refused_by_the_preview_and_the_stage(
    tmp_path, home, rows, columns, config, message
):
    write(tmp_path / "a.csv", range(rows), **columns)
    with pytest.raises(InputError, match=message):
        preview(Source.open(DataConfig(path="a.csv", label="y", **config), tmp_path), ROW)
    with pytest.raises(InputError, match=message):
        parts(tmp_path, **config)
    assert list(home.rglob("*.arrow")) == []


@pytest.mark.parametrize("descending", [False, True])
def test_files_that_are_sorted_by_label_are_refused(tmp_path, descending):
    rng = np.random.default_rng(0)
    for day in range(7):
        labels = np.sort(rng.random(1000) < 0.2).astype(int)[:: -1 if descending else 1]
        write(tmp_path / f"{day}.csv", range(1000 * day, 1000 * day + 1000), y=labels, t=[day] * 1000)
    with pytest.raises(InputError, match="sorted by label, shuffle"):
        parts(tmp_path)
    assert sum(map(len, parts(tmp_path, time="t"))) == 7000


def test_rare_clicks_are_not_taken_for_sorted_labels(tmp_path):
    labels = np.arange(3000) % 140 == 0
    write(tmp_path / "a.csv", range(3000), y=labels.astype(int))
    assert sum(map(len, parts(tmp_path))) == 3000


def test_a_column_that_was_added_is_null_in_the_files_before_it(tmp_path):
    columns = [*ROW, Column(name="city", role="categorical"), Column(name="tags", role="multi_hot")]
    write(tmp_path / "1.csv", range(100))
    write(tmp_path / "2.csv", range(100, 200), city=["Oslo"] * 100, tags=["a|b"] * 100)
    rows = pa.concat_tables(read_part(split(tmp_path, columns), *PARTS))
    assert rows["categorical:city"].to_pylist() == [None] * 100 + ["Oslo"] * 100
    assert rows["multi_hot:tags"].to_pylist() == [[]] * 100 + [["a", "b"]] * 100

    write(tmp_path / "3.csv", range(200, 300), tags=["a"] * 100)
    with pytest.raises(InputError, match=r'3\.csv has no column "city"'):
        split(tmp_path, columns)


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


def test_distinct_times_split_exactly_by_the_shares(tmp_path):
    times = np.random.default_rng(0).permutation(1000)
    write(tmp_path / "a.csv", range(1000), t=times**3)
    train, validation, test = parts(tmp_path, time="t", split=[0.7, 0.2, 0.1])
    assert [sorted(times[rows]) for rows in (train, validation, test)] == [
        list(range(700)),
        list(range(700, 900)),
        list(range(900, 1000)),
    ]


@pytest.mark.parametrize(
    ("config", "starts"),
    [
        ({"split": {"validation": "12h", "test": "1d"}}, [204, 216, 240]),
        ({"split": {"validation": 0.05, "test": "1 day"}}, [204, 216, 240]),
        ({"split": {"validation": "2d", "test": 0.1}}, [168, 216, 240]),
        ({"split": {"validation": "1d", "test": "1d"}, "label_delay": "6h"}, [186, 210, 234]),
        ({"label_delay": "40h"}, [160, 180, 200]),
    ],
)
def test_durations_count_back_from_the_newest_settled_row(tmp_path, config, starts):
    write(tmp_path / "a.csv", range(100), t=HOURS[:100] * 1000)
    write(tmp_path / "b.csv", range(100, 240), t=HOURS[100:].astype("datetime64[s]"))
    found = parts(tmp_path, time="t", **config)
    assert found == [list(range(start, stop)) for start, stop in zip([0, *starts], starts, strict=False)]
    summary = SplitSummary.read(split(tmp_path, time="t", **config))
    assert (summary.withheld_rows, summary.tuned_until) == (240 - starts[2], HOURS[starts[1] - 1])


def test_bad_rows_go_to_quarantine_with_their_reasons_up_to_the_limit(tmp_path):
    lines = [f"{row},{row % 2}" for row in range(105)]
    lines[3], lines[40], lines[41], lines[70], lines[104] = "x,1", "40", '"41,1', "70,", "y,z"
    (tmp_path / "a.csv").write_text("\n".join(["row,y", *lines]))
    with pytest.raises(InputError, match=r"than the 4 that data\.max_bad_rows allows"):
        parts(tmp_path, max_bad_rows=4)
    assert np.concatenate(parts(tmp_path, max_bad_rows=5)).tolist() == sorted(
        {*range(105)} - {3, 40, 41, 70, 104}
    )
    folder = split(tmp_path, max_bad_rows=5)
    entries = {e["row"]: e for e in map(json.loads, (folder / "quarantine.jsonl").read_text().splitlines())}
    assert SplitSummary.read(folder).bad_rows == 5
    assert {row: (e["column"], e["raw"]) for row, e in entries.items()} == {
        4: ("row", {"y": "1", "row": "x"}),
        41: (None, "40"),
        42: (None, '"41,1'),
        71: ("y", {"y": "", "row": "70"}),
        105: ("y", {"y": "z", "row": "y"}),
    }
    assert entries[4]["file"] == str(tmp_path / "a.csv")
    assert entries[4]["cause"].startswith('"x" is not a number')


def test_ambiguous_dates_stop_the_run_and_are_not_set_aside(tmp_path):
    write(tmp_path / "a.csv", range(100), t=["01/13/2024"] * 99 + ["01/02/2024"])
    with pytest.raises(InputError, match=r"row 100, column t: .* day or its month first"):
        split(tmp_path, [Column(name="t", role="calendar")], max_bad_rows=9)


def test_empty_files_links_and_keys_that_one_file_lacks_change_no_row(tmp_path):
    (tmp_path / "logs/day1").mkdir(parents=True)
    write(tmp_path / "logs/day1/a.csv", range(100))
    (tmp_path / "logs/day1/b.csv").touch()
    (tmp_path / "logs/day1/c.jsonl").write_text('{"y": 1}\n')
    (tmp_path / "logs/latest").symlink_to("day1")
    (tmp_path / "logs/day1/up").symlink_to("..")
    folder = split_data(Source.open(DataConfig(path="logs", label="y"), tmp_path), ROW)
    assert pa.concat_tables(read_part(folder, *PARTS))["dense:row"].to_pylist() == [*range(100), None]


def test_long_bags_make_partitions_shorter(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_BAG_IDS", 100)
    write(tmp_path / "a.csv", range(200), bag=["a|b|c|d|e|f|g|h|i|j"] * 200)
    folder = split(tmp_path, [Column(name="bag", role="multi_hot")])
    assert [len(table) for table in read_part(folder, *PARTS)] == [10] * 20


@pytest.mark.parametrize("first", [2024010100, 2401011200, 202401011200, 240101120000])
def test_packed_dates_are_not_taken_for_seconds(tmp_path, first):
    write(tmp_path / "a.csv", range(100), t=first + np.arange(100) % 24)
    with pytest.raises(InputError, match="could count from 1970, or be dates"):
        split(tmp_path, [Column(name="t", role="calendar")])


def test_the_row_hash_is_the_documented_one():
    columns = [
        Column(name="x", role="multi_hot"),
        Column(name="y", role="dense"),
        Column(name="z", role="categorical"),
    ]
    table = read_rows({"x": [["b", "c"], []], "y": [1.0, None], "z": ["a", None]}, columns)

    def fnv1a(data):
        state = 0xCBF29CE484222325
        for byte in data:
            state = (state ^ byte) * 0x100000001B3 % 2**64
        return state

    def mixed(*values):
        state = 0
        for value in values:
            state = ((state ^ value) + 1) * 0x9E3779B97F4A7C15 % 2**64
            state ^= state >> 32
        return state

    assert row_hashes(table, columns).tolist() == [
        mixed(fnv1a(b"a"), 0x3F800000, mixed(fnv1a(b"b"), fnv1a(b"c"))),
        mixed(0, 0x7FC00000, 0),
    ]


@pytest.mark.parametrize(
    ("rows", "clicks", "shares"),
    [
        (40_000, 20_000, (0.1, 0.1)),
        (200_000, 100_000, (0.025, 0.05)),  # enough rows
        (10**6, 50_000, (0.02, 0.04)),  # enough clicks
        (10**6, 950_000, (0.02, 0.04)),  # enough non-clicks
        (2 * 10**6, 10**6, (0.01, 0.01)),
    ],
)
def test_by_default_no_more_rows_are_held_out_than_are_needed(rows, clicks, shares):
    labels = [Column(name=name, role="label") for name in ("common", "rare")]
    table = pa.table([np.arange(rows) % 2, (np.arange(rows) < clicks) * 1], [label.key for label in labels])
    sizes = default_sizes([table[:1000], table[1000:]], labels)
    assert (sizes.validation, sizes.test) == pytest.approx(shares)


def test_a_written_split_is_kept_and_the_summary_tells_the_last_trained_time(tmp_path, monkeypatch):
    monkeypatch.setattr("ctrflow.data.splitting.default_sizes.TEST_ROWS", 20)
    monkeypatch.setattr("ctrflow.data.splitting.default_sizes.TEST_CLASS_ROWS", 5)
    write(tmp_path / "a.csv", range(1000), t=HOURS[0] + np.arange(1000))
    for written, trained in ((None, 970), ([0.8, 0.1, 0.1], 800), ({"test": 0.05}, 850)):
        summary = SplitSummary.read(split(tmp_path, time="t", split=written))
        assert (summary.rows["train"], summary.trained_through.timestamp()) == (
            trained,
            HOURS[0] + trained - 1,
        )


@pytest.mark.parametrize(
    ("promotion", "sizes"), [({"approval": "manual"}, None), ({"margin": "0.1%"}, HeldOut())]
)
def test_a_gate_with_other_thresholds_gets_a_tenth_of_the_rows(tmp_path, promotion, sizes):
    assert resolve_config(Config.model_validate(settings(promotion=promotion)), tmp_path).data.split == sizes
