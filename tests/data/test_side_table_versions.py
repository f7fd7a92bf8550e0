"""Side tables that are joined as of each row's time."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from pydantic import ValidationError

from ctrflow import InputError
from ctrflow.config.data import DataConfig
from ctrflow.data.side_tables import Join
from ctrflow.data.sources.joining import joined_rows
from ctrflow.data.sources.source import Source, preview
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine

START = 1_700_000_000
ITEM, PRICE = Column(name="item", role="categorical"), Column(name="price", role="dense")
TAGS = Column(name="tags", role="multi_hot")


def write(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pyarrow.csv.write_csv(pa.table(columns), path)


def source(folder, data=(), **join):
    joins = [{"path": "items.csv", "key": "item"} | join]
    keys = {"path": "log.csv", "label": "clicked", "time": "time", "join": joins}
    return Source.open(DataConfig(**keys | dict(data)), folder)


def prices(source, columns=(PRICE,)):
    return [n for rows in read_part(split_data(source, columns), *PARTS) for n in rows[PRICE.key].to_pylist()]


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "log.csv", item=["a"] * 200, time=START + np.arange(200), clicked=np.arange(200) % 2)
    return tmp_path


@pytest.mark.parametrize("seed", range(5))
def test_rows_and_look_ups_get_what_a_naive_search_finds(tmp_path, seed):
    rng = np.random.default_rng(seed)
    versions = [(f"i{rng.zipf(1.5) % 30}", START + int(rng.integers(100))) for _ in range(3**seed * 4)]
    value = {version: float(number) for number, version in enumerate(versions)}
    write(
        tmp_path / "items.csv",
        item=[item for item, _ in versions],
        since=[1000 * time for _, time in versions],
        price=[value[version] for version in versions],
        tags=[f"t|{value[version]:.0f}" for version in versions],
    )
    items = [None if n == 12 else f"i{n}" for n in rng.integers(13, size=600)]
    times = START + rng.integers(-10, 220, size=600) / 2
    write(tmp_path / "log.csv", item=items, time=times, clicked=np.arange(600) % 2)

    def naive(item, time):
        price = value.get(max((v for v in versions if v[0] == item and v[1] <= time), default=None))
        return price, [] if price is None else ["t", f"{price:.0f}"]

    split = split_data(source(tmp_path, time="since"), [PRICE, TAGS])
    data = SplitSummary.read(split)
    rows = pa.concat_tables(read_part(split, *PARTS)).to_pylist()
    assert len(rows) == 600
    for row in rows:
        assert (row[PRICE.key], row[TAGS.key]) == naive(row[ITEM.key], row[data.time.key])

    (table,) = data.side_tables
    assert table.time == data.time
    join = Join(table, split)
    for keys, at in ((items, times), (["i1"], times), (items, times[:1]), (items, None), ([], times[:1])):
        pairs = np.broadcast(np.array(keys, object), np.inf if at is None else at)
        assert list(zip(*join.look_up(keys, at), strict=True)) == [naive(*pair) for pair in pairs]


def test_a_column_named_as_the_logs_time_gives_versions_unless_that_is_turned_off(folder):
    write(folder / "items.csv", item=["a"], TIME=[START + 50], price=[1])
    hour = Column(name="time", role="calendar", time_format="s")
    assert prices(source(folder), [PRICE, hour]) == [None] * 50 + [1] * 150
    assert prices(source(folder, as_of=False)) == [1] * 200
    _, (rows, _) = next(joined_rows(source(folder), [PRICE], Quarantine()))
    assert rows[PRICE.key].null_count == 50


def test_snapshots_in_folders_are_versions(folder):
    for day in (13, 14, 15):
        write(folder / f"day=2023-11-{day}/items.csv", item=["a"], price=[day])
    assert prices(source(folder, path="day=*", time="day")) == [14] * 200


def test_a_key_may_repeat_only_at_another_time(folder):
    write(folder / "items.csv", item=["a"] * 3, since=[START, START + 100, START], price=[1, 2, 3])
    with pytest.raises(InputError, match=r"row 2, .* set time in the table's data\.join entry\."):
        prices(source(folder))
    with pytest.raises(InputError, match=r"row 3, .*row 1, with other values at the same time\. Keep one\."):
        prices(source(folder, time="since"))
    assert prices(source(folder, {"max_bad_rows": 1}, time="since")) == [1] * 100 + [2] * 100


@pytest.mark.parametrize(
    ("since", "message"),
    [
        ([20231114, 20231115], "would get the newest values. Set the table's time_format"),
        ([202311140000, 202311150000], "would get the newest values"),
        ([2023111400, 2023111500], "is a key of items.csv by the row's time. Check its table_key, time"),
        ([START, None], "row 2, column since: .* is not a time"),
    ],
)
def test_times_that_cannot_be_right_are_refused(folder, since, message):
    write(folder / "items.csv", item=["a", "a"], since=since, price=[1, 2])
    with pytest.raises(InputError, match=message):
        prices(source(folder, time="since"))


def test_dates_written_as_digits_take_a_format(folder):
    write(folder / "items.csv", item=["a", "a"], since=[20231114, 20231115], price=[1, 2])
    assert prices(source(folder, time="since", time_format="%Y%m%d")) == [1] * 200
    with pytest.raises(InputError, match='has no column "from"'):
        preview(source(folder, time="from"), [PRICE])


def test_a_time_that_cannot_be_used_is_refused(folder):
    with pytest.raises(ValidationError, match=r"needs data\.time"):
        source(folder, {"time": None}, time="since")
    with pytest.raises(ValidationError, match="no effect"):
        source(folder, time="since", as_of=False)
