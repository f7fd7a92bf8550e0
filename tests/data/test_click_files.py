"""Labels that arrive in files of their own."""

import logging
import os
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from ctrflow import InputError
from ctrflow.config.data import DataConfig
from ctrflow.data.incremental import ingest_log
from ctrflow.data.incremental.arrivals import find_arrivals, increment
from ctrflow.data.incremental.ingest_log import Past, write_ingest_log
from ctrflow.data.sources import source as source_module
from ctrflow.data.sources.joining import joined_rows
from ctrflow.data.sources.source import Source, preview
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.distribution import WITHHELD
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.storage import partitions
from ctrflow.data.storage.partitions import list_partitions, read_partition
from ctrflow.data.values.columns import click_time_key, id_columns, label_column, label_columns, time_column
from ctrflow.data.values.quarantine import QUARANTINE, Quarantine
from ctrflow.errors import TooFewRows, TransientError

START, WINDOW = 1_700_000_000, 60
EVENTS = {"path": "clicks", "time": "at", "window": "60s"}


def config(events=(), **changes):
    keys = {"path": "logs", "label": "clicked", "time": "time", "id": "request"}
    return DataConfig(**keys | {"events": {"clicked": EVENTS | dict(events)}} | changes)


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv)(pa.table(columns), path)


def write_rows(path, start=0, stop=1000, **more):
    """Row n has the id n, and comes n seconds after START."""
    write(path, request=np.arange(start, stop), time=START + np.arange(start, stop), **more)


def write_clicks(path, start=0, stop=1000):
    """Every third row is clicked after five seconds."""
    clicked = np.arange(start + -start % 3, stop, 3)
    write(path, request=clicked, at=START + clicked + 5)


@pytest.fixture
def folder(tmp_path):
    write_rows(tmp_path / "logs/a.csv")
    write_clicks(tmp_path / "clicks/a.csv")
    return tmp_path


def split(folder, *args, **changes):
    return split_data(Source.open(config(*args, **changes), folder), [])


def summary(folder, *args, **changes):
    return SplitSummary.read(split(folder, *args, **changes))


def withheld(folder):
    return [read_partition(path) for path in list_partitions(folder / WITHHELD)]


@pytest.mark.parametrize("seed", range(6))
def test_labels_times_and_counts_are_those_of_a_naive_join(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 97)
    rng, is_timed = np.random.default_rng(seed), seed % 3 > 0
    times = START + rng.integers(1500, size=900) / 2
    rows = {(f"r{n // 3}", n % 3): float(time) for n, time in enumerate(times)}
    ids = list(rows)
    delays = [-30, -1.5, -1, -0.5, 0, 1, 7.5, 30, WINDOW, WINDOW + 0.5, 200]
    clicks = [(ids[n], rows[ids[n]] + rng.choice(delays)) for n in rng.integers(900, size=500)]
    clicks += [((f"r{n}", 3), START + 10.0 * n) for n in range(20)]
    clicks = [click for click in clicks if not is_timed or click[1] < START + 650]  # the click files lag
    for name, some in (("a.csv", ids[:500]), ("b.parquet", ids[450:])):  # the files overlap
        request, slot = zip(*some, strict=True)
        write(tmp_path / "logs" / name, request=request, slot=slot, time=[rows[key] for key in some])
    for name, some in (("a.parquet", clicks[::2]), ("b.csv", clicks[1::2])):
        request, slot = zip(*(key for key, _ in some), strict=True)
        write(
            tmp_path / "clicks" / name, at=[at for _, at in some], SLOT=np.array(slot, float), request=request
        )

    in_window, counts = defaultdict(list), dict.fromkeys(["no_row", "early", "late"], 0)
    for key, at in clicks:
        if key not in rows:
            counts["no_row"] += 1
        elif is_timed and not rows[key] - 1 <= at <= rows[key] + WINDOW:
            counts["early" if at < rows[key] else "late"] += 1
        else:
            in_window[key].append(at)
    counts |= {"counted": len(in_window), "repeated": sum(len(own) - 1 for own in in_window.values())}
    counts["closed_until"] = (max(at for _, at in clicks) if is_timed else times.max()) - WINDOW

    data = config({} if is_timed else {"time": None}, id=["request", "slot"])
    folder = split_data(Source.open(data, tmp_path), [])
    found = SplitSummary.read(folder)
    assert found.events["clicked"].model_dump() == counts
    assert click_time_key("clicked") not in [column.key for column in found.columns]
    seen = []
    for is_withheld, tables in ((False, read_part(folder, *PARTS)), (True, withheld(folder))):
        for row in (row for table in tables for row in table.to_pylist()):
            request, slot = (row[column.key] for column in id_columns(data))
            seen.append(key := (request, int(slot)))
            assert row[label_column(data).key] == (key in in_window)
            assert is_withheld == (rows[key] > counts["closed_until"])
            if is_timed:
                first = max(min(in_window[key]), rows[key]) if key in in_window else None
                assert row[click_time_key("clicked")] == first
    assert sorted(seen) == sorted(rows)
    assert found.withheld_rows == sum(map(len, withheld(folder))) > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id": []}, "events needs data.id"),
        ({"time": None}, "events needs data.time"),
        ({"label": "click"}, 'events names "clicked", which is no label'),
        ({"positive": "yes"}, "positive cannot apply"),
    ],
)
def test_a_config_that_cannot_join_clicks_is_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        config(**changes)


@pytest.mark.parametrize("wrong_clock", [990, 5000, 10**8])
def test_stopped_click_files_give_no_false_zeros_whatever_one_clock_says(folder, wrong_clock):
    write_clicks(folder / "clicks/a.csv", stop=502)
    write(folder / "clicks/b.csv", request=[3], at=[START + wrong_clock])
    found = summary(folder)
    assert (found.tested_until, found.events["clicked"].late) == (START + 501 + 5 - WINDOW, 1)


def test_click_files_that_are_ahead_close_every_window(folder):
    write_clicks(folder / "clicks/b.csv", 1000, 1200)
    assert withheld(split(folder)) == []
    assert (split(folder) / WITHHELD).is_dir()
    assert sum(map(len, withheld(split(folder, label_delay="100s")))) == 100


def test_a_row_waits_for_the_windows_of_all_labels(folder):
    write_rows(folder / "logs/a.csv", liked=np.arange(1000) % 2)
    write(folder / "sales.csv", request=np.arange(0, 1000, 7))
    events = {"clicked": EVENTS, "bought": {"path": "sales.csv", "window": "200s"}}
    data = DataConfig(**dict(config()) | {"label": ["liked", "clicked", "bought"], "events": events})
    found = SplitSummary.read(split_data(Source.open(data, folder), []))
    assert [sum(task.clicks.values()) for task in found.tasks] == [400, 267, 115]
    assert [task.target for task in found.tasks] == [
        '"liked"',
        '"clicked" within 1min',
        '"bought" within 200s',
    ]
    assert found.withheld_rows == 200


def test_another_window_is_another_target(folder):
    short, long = (summary(folder, {"window": window}).main_task for window in ("60s", "90s"))
    assert not short.has_target_of(long)
    assert short.has_target_of(long.model_copy(update={"window": None}))


def test_the_time_may_be_a_part_of_the_id(folder):
    clicked = np.arange(0, 1000, 3)
    write(folder / "logs/a.csv", request=np.arange(1000) % 10, time=START + np.arange(1000))
    shown = pa.array(START + clicked, pa.timestamp("s"))
    write(folder / "clicks/a.csv", request=clicked % 10, time=shown, at=START + clicked + 5)
    assert summary(folder, id=["request", "time"]).events["clicked"].counted == len(clicked)


def test_a_copy_with_another_time_does_not_change_a_rows_label(folder):
    times = START + np.arange(1000)
    write(
        folder / "logs/b.csv", request=np.arange(1000), time=np.where(times == START + 1, START + 500, times)
    )
    write(folder / "clicks/b.csv", request=[1], at=[START + 501])
    row = next(read_part(split(folder), "train")).to_pylist()[1]
    assert (row[label_column(config()).key], row[click_time_key("clicked")]) == (0, None)


def test_click_files_may_lie_among_the_logs_whose_own_label_is_ignored(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    write_rows(tmp_path / "logs/a.csv", clicked=["perhaps"] * 1000)
    write_clicks(tmp_path / "logs/clicks-a.csv")
    assert summary(tmp_path, {"path": "logs/clicks-*"}).events["clicked"].counted == 334
    assert 'column "clicked" is ignored, since data.events gives' in caplog.text
    assert '"clicked": 334 counted' in caplog.text


def test_raw_rows_and_clicks_can_be_read_apart(folder):
    source = Source.open(data := config(), folder)
    _, (rows, _) = next(joined_rows(source, source.all_columns([]), Quarantine()))
    assert set(rows.column_names) == {time_column(data).key, id_columns(data)[0].key}
    (clicks,) = source.clicks
    rows = next(clicks.read(clicks.files[0], Quarantine())).table
    assert rows.to_pylist()[1] == {id_columns(data)[0].key: "3", click_time_key("clicked"): START + 8}


def test_click_files_count_by_their_content_and_must_not_change(folder):
    first = split(folder)
    (folder / "clicks").rename(folder / "moved")
    assert split(folder, {"path": "moved"}) == first
    source = Source.open(config({"path": "moved"}), folder)
    write_clicks(folder / "moved/a.csv", stop=900)
    assert split(folder, {"path": "moved"}) != first
    with pytest.raises(TransientError, match=r"a\.csv changed"), source.only([]).unchanged():
        pass


def test_the_path_loses_its_secrets(folder, monkeypatch):
    monkeypatch.setattr(source_module, "_files_so_far", lambda *_: [])
    source = Source.open(config({"path": "s3://me:hush@bucket/clicks"}), folder)
    assert "hush" not in repr(source)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("7,soon", 'column at: "soon" is not a time'),
        ("7,", "column at: the click has no time"),
        (f",{START}", "column request: data.id is empty"),
    ],
)
def test_a_bad_click_is_a_bad_row(folder, line, message):
    (folder / "clicks/b.csv").write_text(f"request,at\n1,{START + 2}\n{line}\n")
    for check in (split_data, preview):
        with pytest.raises(InputError, match=rf"b\.csv, row 2, {message}"):
            check(Source.open(config(), folder), [])
    found = split(folder, max_bad_rows=1)
    assert SplitSummary.read(found).events["clicked"].counted == 335
    assert "b.csv" in (found / QUARANTINE).read_text()


@pytest.mark.parametrize("content", [None, b"", b"request,at\n"])
@pytest.mark.parametrize("time", ["at", None])
def test_without_any_click_no_label_is_known(folder, content, time):
    if content is not None:
        (folder / "clicks/b.csv").write_bytes(content)
        pq.write_table(pa.table({}), folder / "clicks/c.parquet")
        assert summary(folder, {"time": time}).events["clicked"].counted == 334
        (folder / "clicks/c.parquet").unlink()
    (folder / "clicks/a.csv").unlink()
    with pytest.raises(TooFewRows, match="no click is at clicks yet"):
        split(folder, {"time": time})


@pytest.mark.parametrize("check", [split_data, preview])
@pytest.mark.parametrize(
    ("ids", "shift", "message"),
    [
        ("r{}", 5, "the ids probably differ"),
        ("{}", 7200, "0 come too early, and 100 too late. Check the time zones"),
        ("{}", -7200, "100 come too early"),
        ("r{}", -7200, "window of 1min is still open"),
    ],
)
def test_click_files_that_fit_no_row_name_the_cause(folder, check, ids, shift, message):
    rows = np.arange(0, 1000, 10)
    write(folder / "clicks/a.csv", request=list(map(ids.format, rows)), at=START + rows + shift)
    with pytest.raises(InputError, match=message):
        check(Source.open(config(), folder), [])


def test_the_preview_of_large_click_files_still_checks_every_header(folder, monkeypatch):
    monkeypatch.setattr(source_module, "PREVIEW_CELLS", 10)
    (folder / "clicks/b.csv").write_text("request,at\n1,soon\n")
    preview(Source.open(config(), folder), [])
    (folder / "clicks/b.csv").write_text("request,when\n")
    with pytest.raises(InputError, match=r'b\.csv has no column "at"'):
        preview(Source.open(config(), folder), [])


def test_a_lost_click_file_is_warned_of(folder, caplog):
    write_rows(folder / "logs/a.csv", stop=3000)
    write_clicks(folder / "clicks/c.csv", 2000, 3000)
    split(folder)
    assert "none of the 1,001 rows from 2023-11-14 22:30:00 to" in caplog.text


@pytest.mark.parametrize("remembered", [ingest_log.REMEMBERED_ROWS, 0])
def test_a_retrain_picks_up_withheld_rows_and_takes_no_old_click_for_stray(folder, monkeypatch, remembered):
    monkeypatch.setattr(ingest_log, "REMEMBERED_ROWS", remembered)
    write_rows(folder / "logs/a.csv", stop=500)
    write_rows(folder / "logs/b.csv", 500, 1000)
    source = Source.open(config(), folder)
    data = SplitSummary.read(first := split_data(source, []))
    (folder / "past").mkdir()
    places = list(map(str, source.logs))
    write_ingest_log(folder / "past", first, read_part(first, "train"), [data.label], places, None)
    past = Past("model", folder / "past", data.tuned_until)

    write_rows(folder / "logs/c.csv", 1000, 1500)
    write_clicks(folder / "clicks/c.csv", 1000, 1500)
    write(folder / "clicks/d.csv", request=[-1, 3], at=[START + 1200, START + 9])
    second = split_data(
        increment(find_arrivals(Source.open(config(), folder), past.entries, 0, []), past), []
    )
    rows = pa.concat_tables([*read_part(second, *PARTS), *withheld(second)])
    ids = list(map(int, rows[id_columns(config())[0].key].to_pylist()))
    assert ids == list(range(data.rows["train"], 1500))
    assert rows[label_columns(config())[0].key].to_pylist() == [n % 3 == 0 for n in ids]
    counts = SplitSummary.read(second).events["clicked"]
    assert (counts.counted, counts.no_row, counts.repeated) == (sum(n % 3 == 0 for n in ids), 1, 0)


@pytest.mark.parametrize(("name", "closed_until"), [("b.csv", 605 - WINDOW - 1), ("b.parquet", 602 - WINDOW)])
def test_no_window_closes_over_a_click_file_that_is_being_written(folder, name, closed_until):
    write_clicks(folder / "clicks/a.csv", stop=600)
    write_clicks(path := folder / "clicks" / name, 600, 800)
    write_clicks(folder / "clicks/c.csv", 800, 1000)
    path.write_bytes(path.read_bytes()[:-6])
    arrivals = find_arrivals(Source.open(config(), folder), (), 0, [])
    assert [file.name for file in arrivals.unfinished] == [name]
    assert SplitSummary.read(split_data(arrivals.source, [])).tested_until == START + closed_until
    with pytest.raises(TooFewRows, match="still being written"):
        split_data(find_arrivals(Source.open(config({"time": None}), folder), (), 0, []).source, [])
    os.utime(path, (0, 0))
    with pytest.raises(InputError, match=name):
        split_data(find_arrivals(Source.open(config(), folder), (), 0, []).source, [])
