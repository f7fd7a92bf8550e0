"""`ctrflow ingest`, and clicks that come apart from their rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest

from ctrflow import InputError
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.readers.frames import read_rows
from ctrflow.errors import TransientError
from ctrflow.features.live.definitions import Definitions
from ctrflow.serving.live import files
from ctrflow.serving.live.entries import merged
from ctrflow.serving.live.erasing import erase_keys
from ctrflow.serving.live.ingest import ingest_once
from ctrflow.serving.live.posted import EventReader
from ctrflow.serving.live.store import StoreDown, open_store
from tests.news import DAYS, as_requests, build_news, configure, replayed_scores, write_day
from tests.serving.live.test_follower import post, scores
from tests.tables import new_table


def ingest(folder, data=None):
    result = ingest_once(folder / "news.yaml", data and str(data))
    return result.files, result.rows, result.clicks


def write_csv(path, log):
    path.parent.mkdir(exist_ok=True)
    pyarrow.csv.write_csv(log, path)


def with_click_times(log):
    times = pc.if_else(pc.equal(log["clicked"], 1), pc.add(log["shown_at"], 45), None)
    return log.append_column("clicked_at", times)


def clicks_of(log):
    return with_click_times(log).select(["request", "article", "clicked_at"]).drop_null()


def test_without_an_id_a_file_counts_once_though_it_grows_is_copied_and_meets_an_outage(
    store,
    follow,
    tmp_path,
    monkeypatch,
):
    monkeypatch.setattr(files, "ENTRY_ROWS", 500)
    built = build_news(tmp_path, DAYS[0], data={"id": []})
    write_csv(path := tmp_path / "new" / "today.csv", DAYS[1][:700])
    assert ingest(tmp_path, path.parent) == (1, 700, 0)
    assert ingest(tmp_path, path.parent) == (0, 0, 0)

    def append_twice(self, *arguments, left=[2], append=type(store).append):  # noqa: B006, B008
        left[0] -= 1
        if left[0] < 0:
            raise StoreDown("down")
        append(self, *arguments)

    write_csv(path, DAYS[1])
    with monkeypatch.context() as patch, pytest.raises(StoreDown):
        patch.setattr(type(store), "append", append_twice)
        ingest(tmp_path, path.parent)
    assert ingest(tmp_path, path.parent) == (1, len(DAYS[1]) - 1500, 0)
    write_csv(path.with_name("copy.csv"), DAYS[1])
    assert ingest(tmp_path, path.parent) == (0, 0, 0)
    assert ingest(tmp_path) == (1, len(DAYS[0]), 0)  # the rows that the bundle has already
    found = scores(follow(built.bundle, store)[0], DAYS[1])
    np.testing.assert_allclose(found, replayed_scores(built.bundle, DAYS[1], tmp_path), atol=1e-6)


def test_without_an_id_files_that_are_merged_or_overlap_count_once(follow, tmp_path):
    built, folder = build_news(tmp_path, DAYS[0], data={"id": []}), tmp_path / "new"
    log = pa.concat_tables([DAYS[1][:1], DAYS[1]])  # its first two rows are equal by chance
    write_csv(folder / "0.csv", log[:1])
    write_csv(folder / "1.csv", log[1:1000])
    assert ingest(tmp_path, folder) == (2, 1000, 0)
    write_csv(folder / "2.csv", log[800:1500])
    assert ingest(tmp_path, folder) == (1, 500, 0)
    assert ingest(tmp_path, write_day(tmp_path, log[::-1])) == (1, len(log) - 1500, 0)
    found = scores(follow(built.bundle, open_store("news", None))[0], log)
    np.testing.assert_allclose(found, replayed_scores(built.bundle, log, tmp_path), atol=1e-6)


def test_without_an_id_a_file_that_grows_between_two_reads_is_fed_the_next_time(tmp_path, monkeypatch):
    configure(tmp_path, data={"id": []})
    write_csv(path := tmp_path / "new" / "today.csv", DAYS[1][:1000])

    def compare_and_grow(*arguments, compare=files.CopiesByEvidence):
        copies = compare(*arguments)
        write_csv(path, DAYS[1][:1100])
        return copies

    with monkeypatch.context() as patch, pytest.raises(TransientError, match="changed"):
        patch.setattr(files, "CopiesByEvidence", compare_and_grow)
        ingest(tmp_path, path.parent)
    assert ingest(tmp_path, path.parent) == (1, 1100, 0)


def test_with_an_id_a_file_that_is_written_again_brings_its_late_clicks(news, follow, tmp_path):
    configure(tmp_path)
    write_day(tmp_path, DAYS[1].set_column(6, "clicked", pa.repeat(0, len(DAYS[1]))))
    ingest(tmp_path)
    write_day(tmp_path, DAYS[1])
    ingest(tmp_path)
    found = scores(follow(news.bundle, open_store("news", None))[0], DAYS[1])
    np.testing.assert_allclose(found, replayed_scores(news.bundle, DAYS[1], tmp_path), atol=1e-6)


@pytest.mark.parametrize("is_carried", [True, False])
def test_without_an_id_a_row_counts_once_though_its_side_table_changes(is_carried, follow, tmp_path):
    def write_sections(kinds):
        articles = np.arange(100)
        write_csv(tmp_path / "articles.csv", pa.table({"article": articles, "section": articles % kinds}))

    def rows_of_users(bundle):
        scores(bundle, DAYS[1].append_column("section", DAYS[1]["article"]))  # waits for the events
        definitions = bundle.live.definitions
        table = read_rows(
            DAYS[2].append_column("section", DAYS[2]["article"])[:200], definitions.event_columns
        )
        counted = next(column for column in definitions.outputs if column.name == "rows(user, all)")
        return bundle.live.complete(table)[counted.key].to_pylist()

    changes = {
        "data": {"id": [], "join": [{"path": "articles.csv", "key": "article", "bundle": is_carried}]},
        "features": {"live": {"counters": [{"by": "user"}, {"by": "section"}]}},
    }
    write_sections(3)
    old, store = build_news(tmp_path, DAYS[0], **changes), open_store("news", None)
    write_csv(path := tmp_path / "new" / "today.csv", DAYS[1][:1000])
    ingest(tmp_path, path.parent)
    write_sections(4)
    write_csv(path, DAYS[1][:2000])
    assert ingest(tmp_path, path.parent) == (1, 1000, 0)
    write_sections(5)
    write_csv(path.with_name("reordered.csv"), DAYS[1][::-1])
    assert ingest(tmp_path, path.parent) == (1, len(DAYS[1]) - 2000, 0)
    new = build_news(tmp_path, DAYS[1], **changes)
    for built in (old, new):
        assert rows_of_users(follow(built.bundle, store)[0]) == rows_of_users(Bundle(new.bundle))


@pytest.mark.parametrize(("before", "after"), [([], ["request", "article"]), (["request", "article"], [])])
def test_a_posted_row_and_its_copy_in_a_file_count_once_though_the_id_changes_between(
    before, after, follow, tmp_path
):
    old, store = build_news(tmp_path, DAYS[0], data={"id": before}), open_store("news", None)
    post(store, Bundle(old.bundle), DAYS[1][:1602])
    new = build_news(tmp_path, DAYS[0], data={"id": after})
    ingest(tmp_path, write_day(tmp_path, DAYS[1]))
    for built in (old, new):
        expected = replayed_scores(built.bundle, DAYS[1], tmp_path)
        np.testing.assert_allclose(scores(follow(built.bundle, store)[0], DAYS[1]), expected, atol=1e-6)


def test_a_file_that_comes_after_an_erasure_brings_only_the_later_events_of_the_key(tmp_path, monkeypatch):
    events = {"clicked": {"path": "clicks", "time": "clicked_at"}}
    config = configure(tmp_path, data={"id": ["request", "user", "article"], "events": events})
    log, store = with_click_times(DAYS[1]), open_store("news", None)
    erased_at = log["shown_at"][1200].as_py()
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: erased_at)
        erase_keys(store, Definitions.of(config.features, config.data).keys[1], ["user5"])
    head = store.marks().head
    write_day(tmp_path, log.drop_columns(["clicked", "clicked_at"]))
    write_csv(
        tmp_path / "clicks" / "0.csv", clicks := log.select([*config.data.id, "clicked_at"]).drop_null()
    )
    ingest(tmp_path)

    stored = {batch.kind: batch for _, batch in merged(store.read(head))}
    for kind, sent, time in (("rows", log, "shown_at"), ("clicks", clicks, "clicked_at")):
        times = sent[time].to_numpy()
        is_user, is_earlier = pc.equal(sent["user"], "user5").to_numpy(), times <= erased_at
        assert (is_user & is_earlier).any() and (is_user & ~is_earlier).any()
        np.testing.assert_array_equal(stored[kind].times(), times[~(is_user & is_earlier)])


def test_a_bad_file_holds_back_no_other(tmp_path):
    configure(tmp_path)
    bad = write_day(tmp_path, DAYS[1][:10].drop_columns("user"), "2")
    for name, log in (("1", DAYS[1][10:20]), ("3", DAYS[1][20:30])):
        write_day(tmp_path, log, name)
    with pytest.raises(InputError, match=r'2\.parquet has no column "user"'):
        ingest(tmp_path)
    bad.unlink()
    assert ingest(tmp_path) == (0, 0, 0)


def test_a_row_from_the_future_is_a_bad_row(tmp_path):
    configure(tmp_path)
    write_day(
        tmp_path,
        pa.Table.from_pylist([*(rows := DAYS[1][:3].to_pylist()), rows[0] | {"shown_at": 39 * 10**8}]),
    )
    with pytest.raises(InputError, match=r"\.parquet, row 4, column shown_at: 2093.* is in the future"):
        ingest(tmp_path)
    configure(tmp_path, data={"max_bad_rows": 1})
    assert ingest(tmp_path) == (1, 3, 0)


def test_a_row_with_an_empty_id_is_a_bad_row(tmp_path):
    configure(tmp_path)
    rows = DAYS[1][:3].to_pylist()
    write_day(tmp_path, pa.Table.from_pylist([*rows, rows[0] | {"request": None, "article": None}]))
    with pytest.raises(InputError, match=r"\.parquet, row 4, column request: the event's id is empty"):
        ingest(tmp_path)
    configure(tmp_path, data={"max_bad_rows": 1})
    assert ingest(tmp_path) == (1, 3, 0)


@pytest.mark.parametrize("way", ["files", "posted"])
def test_clicks_that_come_apart_from_their_rows_give_the_offline_scores(way, follow, tmp_path):
    write_csv(tmp_path / "clicks" / "0.csv", clicks_of(DAYS[0]))
    events = {"clicked": {"path": "clicks", "time": "clicked_at", "window": "5min"}}
    built = build_news(tmp_path, DAYS[0].drop_columns("clicked"), data={"events": events})
    bundle, follower = follow(built.bundle, open_store("news", None))
    rows, clicks = DAYS[1].drop_columns("clicked"), clicks_of(DAYS[1])
    if way == "files":
        write_csv(tmp_path / "clicks" / "1.csv", clicks)
        ingest(tmp_path)
        assert ingest(tmp_path, write_day(tmp_path, rows)) == (1, len(rows), 0)
    else:
        for log in (clicks[::2], rows, clicks):
            post(follower.store, bundle, log, len(log))
        with pytest.raises(InputError, match='no column "shown_at"'):
            EventReader([bundle]).read([{"request": 1, "article": 2}])
        first, second = DAYS[1][:2].to_pylist()
        del second["user"]  # these are rows with a fault, though each has all that a click needs
        with pytest.raises(InputError, match='"user"'):
            EventReader([bundle]).read([first, second])
    expected = replayed_scores(built.bundle, with_click_times(DAYS[1]), tmp_path)
    np.testing.assert_allclose(scores(bundle, DAYS[1]), expected, atol=1e-6)
    assert np.abs(Bundle(built.bundle).score_rows(as_requests(DAYS[1]))[:, 0] - expected).max() > 0.05


def test_a_posted_row_or_click_that_could_never_count_is_refused(tmp_path):
    def in_milliseconds(log, name):
        return log.set_column(log.column_names.index(name), name, pc.multiply(log[name], 1000))

    write_csv(tmp_path / "clicks" / "0.csv", in_milliseconds(clicks_of(DAYS[0]), "clicked_at"))
    data = {
        "time_format": "ms",
        "events": {"clicked": {"path": "clicks", "time": "clicked_at", "window": "5min"}},
    }
    log = in_milliseconds(DAYS[0].drop_columns("clicked"), "shown_at")
    reader = EventReader([Bundle(build_news(tmp_path, log, data=data).bundle)])
    row = log[-1:].to_pylist()[0] | {"clicked_at": None}
    click = {"request": row["request"], "article": row["article"], "clicked_at": row["shown_at"] + 5000}
    assert [reader.read([event]).kind for event in (row, click)] == ["rows", "clicks"]
    for good, change, message in [
        (row, {"shown_at": row["shown_at"] // 1000}, "row 2, column shown_at: .* far before the log"),
        (row, {"clicked_at": row["shown_at"] // 1000}, "row 2, column clicked_at: .* far before the log"),
        (click, {"clicked_at": row["shown_at"] // 1000}, "row 2, column clicked_at: .* far before the log"),
        (click, {"clicked_at": 39 * 10**11}, "row 2, column clicked_at: 2093.* is in the future"),
        (click, {"clicked_at": None}, "row 2, column clicked_at: the click has neither a time nor a label"),
        (click | {"user": "ann"}, {}, 'If these are clicks and not log rows, leave out "user"'),
    ]:
        with pytest.raises(InputError, match=message):
            reader.read([good, good | change])
    with pytest.raises(
        InputError, match='If these are clicks and not log rows, add "clicked" with the value 1'
    ):
        reader.read([{"request": 1, "article": 2}])


@pytest.mark.parametrize("kind", ["delta", "sqlite"])
@pytest.mark.parametrize("id", [[], ["request", "article"]], ids=["no id", "id"])
def test_a_tables_rows_are_fed_once_however_they_move(kind, id, tmp_path, monkeypatch, request):
    table = new_table(kind, tmp_path, monkeypatch, request)
    configure(tmp_path, data={"path": None, "id": id, **table.location})
    for start in range(0, 32, 8):  # too few rows to show an overlap
        table.append(DAYS[0][start : start + 8].append_column("row", [range(start, start + 8)]))
        if start % 16:
            table.compact()  # with rows that have not been fed
        assert ingest(tmp_path) == (1, 8, 0)
        table.compact()
        assert ingest(tmp_path)[1:] == (0, 0)
