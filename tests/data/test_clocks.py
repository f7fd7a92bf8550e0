"""No row decides where the log ends, and rows far outside it are bad rows."""

import json
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.config.data import DataConfig
from ctrflow.data.sources.source import Source, preview
from ctrflow.data.splitting.clocks import DAY
from ctrflow.data.splitting.stage import SplitSummary, split_data
from ctrflow.data.values.columns import Column
from tests.data.test_ingest_log import Logs

START, YEAR, ROWS = 1_700_006_400, 365 * DAY, 1000
COLUMNS = [Column(name="row", role="dense")]


def day(number, start=START):
    return start + number * DAY + np.arange(ROWS) * (DAY / ROWS)


def split(folder, files, **config):
    for number, times in enumerate(files):
        rows = number * 10**6 + np.arange(len(times))
        pq.write_table(pa.table({"row": rows, "t": times, "y": rows % 2}), folder / f"{number}.parquet")
    source = Source.open(DataConfig(path="*.parquet", label="y", time="t", **config), folder)
    preview(source, COLUMNS)
    return split_data(source, COLUMNS)


def bad_rows(folder):
    found = map(json.loads, (folder / "quarantine.jsonl").read_text().splitlines())
    return {(int(bad["file"].rpartition("/")[2].partition(".")[0]), bad["row"]) for bad in found}


@pytest.mark.parametrize("ahead", [3 * 3600, 2 * DAY])
def test_one_row_cannot_move_the_horizon(tmp_path, ahead):
    days = [day(n) for n in range(4)]
    days[3][500] = days[3][-1] + ahead
    data = SplitSummary.read(
        split(tmp_path, days, label_delay="6h", split={"validation": "12h", "test": "12h"})
    )
    assert (data.withheld_rows, data.rows["validation"], data.rows["test"]) == (251, 500, 499)


@pytest.mark.parametrize("wrong", [START + YEAR, START + 30 * DAY, 4.1e9, 3600, 0, 946_684_800])
@pytest.mark.parametrize("config", [{}, {"split": {"validation": "12h", "test": "12h"}}])
def test_a_row_far_outside_the_log_is_a_bad_row(tmp_path, wrong, config):
    days = [day(n) for n in range(4)]
    days[2][41] = wrong
    with pytest.raises(InputError, match=r"2\.parquet, row 42, column t: .* is far outside the log"):
        split(tmp_path, days, **config)
    folder = split(tmp_path, days, max_bad_rows=1, **config)
    assert (bad_rows(folder), SplitSummary.read(folder).tested_until) == ({(2, 42)}, days[3][-1])


@pytest.mark.parametrize("files", [1, 10])
@pytest.mark.parametrize("ahead", [(40, 41), (365, 366), (120, 730)])
def test_some_rows_from_wrong_clocks_are_all_bad(tmp_path, files, ahead):
    rng, times = np.random.default_rng(0), np.concatenate([day(n) for n in range(10)])
    wrong = rng.choice(len(times), 300, replace=False)
    times[wrong] += rng.integers(*ahead, 300) * DAY
    size = len(times) // files
    folder = split(tmp_path, np.split(times, files), max_bad_rows=300)
    assert bad_rows(folder) == {(row // size, row % size + 1) for row in wrong}


@pytest.mark.parametrize("days", [1, 6])
def test_a_file_that_is_stamped_next_year_is_refused(tmp_path, days):
    with pytest.raises(InputError, match=rf"{days}\.parquet, row 1, column t: 2024-11.* far outside"):
        split(tmp_path, [*map(day, range(days)), day(days + 365)])
    assert not bad_rows(split(tmp_path, [*map(day, range(days)), day(days + 365)], max_gap="400d"))


def test_a_file_from_next_week_is_refused(tmp_path):
    start = time.time() - 5 * DAY
    with pytest.raises(InputError, match=r"5\.parquet, row 1, column t: .* far outside"):
        split(tmp_path, [day(n, start) for n in (0, 1, 2, 3, 4, 12)])


def test_a_retrain_knows_the_log_from_the_files_that_are_gone(tmp_path):
    logs = Logs(tmp_path)
    logs.write("1.csv", logs.rows(500, START))
    logs.retrain()
    logs.remove("1.csv")
    logs.write("2.csv", logs.rows(500, START + YEAR))
    with pytest.raises(InputError, match=r"2\.csv, row 1, column time: .* far outside"):
        logs.retrain()
    logs.write("2.csv", logs.rows(500, START + DAY))
    assert len(logs.retrain()) == 400


THINNING = START + np.sort(np.random.default_rng(0).pareto(2, 5000).clip(0, 6)) * 100 * DAY


@pytest.mark.parametrize(
    "files",
    [
        [day(n) for n in (0, 1, 2, 3, 64)],
        [day(n) for n in (*range(3), *range(400, 408))],
        [day(n) for n in (-800, *range(20))],
        [day(n) for n in range(0, 1500, 300)],
        [*(day(n, time.time() - 400 * DAY) for n in range(20)), day(-1, time.time())],
        [THINNING],
        [day(365 * year + n) for year in range(3) for n in range(14)],
        [np.append(2024123100 + np.arange(970) % 24, [2025010100] * 30)],
    ],
    ids=[
        "pause",
        "long pause",
        "old file",
        "samples",
        "resumed today",
        "thinning",
        "seasons",
        "dates as digits",
    ],
)
def test_a_log_with_real_gaps_keeps_all_its_rows(tmp_path, files):
    data = SplitSummary.read(split(tmp_path, files))
    assert sum(data.rows.values()) == sum(map(len, files))
