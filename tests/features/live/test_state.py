"""The live state against the naive reference, whatever the order and the batches in which events come."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from ctrflow.data.readers.frames import read_rows
from ctrflow.features.live.definitions import LIVE
from ctrflow.features.live.events import Channel, Events, key_hashes, milliseconds, unidentified_ids
from ctrflow.features.live.features import LiveFeatures
from ctrflow.features.live.state import timelines
from ctrflow.features.live.state.erasure import Erasure
from ctrflow.features.live.state.state import STATE_FILE, LiveState
from tests.features.live.reference import START, assert_features, checked, definitions_of, random_rows

WITH_CLICK_FILES = {"id": "id", "events": {"clicked": {"path": "c", "time": "clicked_at", "window": "2min"}}}


def add(state, rows, channel=Channel.POSTED):
    return state.add(Events.of_rows(checked(rows, state.definitions), state.definitions), channel)


def features(state, rows):
    definitions = state.definitions
    table = read_rows(rows, [definitions.time, *definitions.keys])
    times = milliseconds(table[definitions.time.key].to_numpy())
    found = state.look_up(key_hashes(table, definitions.keys), times)
    return pa.table(found.columns(), [column.key for column in definitions.outputs])


def named(state, row):
    return dict(
        zip(
            (c.name for c in state.definitions.outputs),
            features(state, [row]).to_pylist()[0].values(),
            strict=True,
        )
    )


def erasure_of(column, value, until):
    hashes = key_hashes(read_rows({column.name: [value]}, [column]), [column])[0]
    return Erasure(column.name, hashes, milliseconds(np.array([until])))


def written(state):
    state.write(sink := pa.BufferOutputStream())
    return sink.getvalue()


def row(seconds, user="ann", item="a", clicked=0, **more):
    return {"time": START + seconds, "user": user, "item": item, "clicked": clicked, "bought": 0, **more}


def batches(rng, items):
    cuts = sorted({0, len(items), *rng.integers(len(items), size=len(items) // 10)})
    return [items[start:stop] for start, stop in pairwise(cuts)]


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_arrival_gives_the_reference_and_the_same_bytes_of_features(seed):
    rng, definitions = np.random.default_rng(seed), definitions_of(lag="10s" if seed else "0s")
    rows, tables = random_rows(rng, 200), []
    for order in (range(len(rows)), rng.permutation(len(rows))):
        state = LiveState(definitions)
        for batch in batches(rng, [rows[number] for number in order]):
            add(state, batch)
        tables.append(features(state, rows))
    assert_features(tables[1], rows, rows, definitions)
    assert tables[0].to_pylist() == tables[1].to_pylist()


@pytest.mark.parametrize("seed", range(6))
def test_merging_expiring_and_storing_old_entries_changes_no_later_feature(seed, monkeypatch):
    monkeypatch.setattr(timelines, "_SPARE_ENTRIES", 0)
    rng, definitions = np.random.default_rng(seed), definitions_of(recent_events=5)
    rows, state, done = random_rows(rng, 300), LiveState(definitions), []
    for batch in batches(rng, rows):
        done += batch
        add(state, batch)
        assert_features(features(state, batch), done, batch, definitions)
        state.tidy()
        if rng.random() < 0.3:
            state = LiveState.read(definitions, pa.BufferReader(written(state)))
    assert state.horizon > 1000 * rows[200]["time"]


def test_a_row_from_before_the_horizon_sees_no_event_and_never_a_half_merged_state():
    rng, definitions = np.random.default_rng(0), definitions_of(recent_events=100)
    add(state := LiveState(definitions), rows := random_rows(rng, 300))
    state.tidy(wholly=True)
    is_old = np.array([1000 * (one["time"] - 10) <= state.horizon for one in rows])
    assert 0 < is_old.sum() < len(rows)
    assert_features(features(state, rows), rows, rows, definitions, np.where(is_old, np.inf, 0))


def test_in_a_log_of_dates_a_row_of_tomorrow_does_not_put_today_before_the_horizon(monkeypatch):
    state = LiveState(definitions_of(recent_events=1, expiry="30d"))
    add(state, [row(86_400 * day) for day in range(4)], Channel.TRAINING)
    monkeypatch.setattr("time.time", lambda: START + 2.9 * 86_400)
    state.tidy(wholly=True, now=state.present())
    assert named(state, row(2 * 86_400))["rows(item, all)"] == 2


def test_an_event_from_before_the_horizon_still_counts_in_its_windows():
    rng, definitions = np.random.default_rng(0), definitions_of(recent_events=5, expiry="30d")
    rows, state = [row(int(s), item=f"i{s % 2}") for s in rng.permutation(3000)[:300]], LiveState(definitions)
    for batch in batches(rng, rows):
        add(state, batch)
        state.tidy(wholly=True)
    asked = [row(3020, item="i0"), row(3500, item="i1")]
    assert_features(features(state, asked), rows, asked, definitions)


@pytest.mark.parametrize("seed", range(4))
def test_rows_and_clicks_that_come_apart_twice_and_in_any_order_count_once(seed):
    rng, definitions = np.random.default_rng(seed), definitions_of(WITH_CLICK_FILES)
    rows, state = random_rows(rng, 150, click_times=True), LiveState(definitions)
    clicks = [one for one in rows if one["clicked"]]
    # Neither a click after the window nor one of no row counts.
    strays = [one | {"clicked": 1, "clicked_at": one["time"] + 121} for one in rows if not one["clicked"]]
    strays += [clicks[0] | {"id": "other"}]
    sent = [("row", one | {"clicked": 0, "clicked_at": None}) for one in rows] * 2
    sent += [("click", one) for one in 2 * clicks + strays] + [("row", one) for one in clicks[::3]]
    for batch in batches(rng, [sent[number] for number in rng.permutation(len(sent))]):
        if alone := [one | {"bought": 0} for kind, one in batch if kind == "click"]:
            state.add(Events.of_clicks(checked(alone, definitions), definitions), Channel.POSTED)
        if whole := [one for kind, one in batch if kind == "row"]:
            add(state, whole, rng.choice([Channel.POSTED, Channel.FILES]))
    assert_features(features(state, rows), rows, rows, definitions)


def test_without_an_id_equal_rows_count_as_often_as_one_channel_brought_them():
    state = LiveState(definitions_of())
    assert add(state, [row(0), row(0)], Channel.TRAINING) == 2
    assert add(state, [row(0)], Channel.POSTED) + add(state, [row(0), row(0)], Channel.FILES) == 0
    assert add(state, [row(0), row(0)], Channel.POSTED) == 1
    assert named(state, row(60))["rows(item, all)"] == 3


def test_an_id_tells_rows_apart_by_its_time_in_full_and_if_it_lacks_a_part():
    state = LiveState(definitions_of({"id": ["user", "time"]}))
    assert add(state, [row(0), row(1), row(1.001), row(1)]) == 3
    state = LiveState(definitions_of({"id": ["id", "item"]}))
    assert add(state, [row(0, id=None), row(0, "bob", id=None), row(0, id=None)]) == 2


def test_a_click_from_files_without_times_is_hidden_until_its_window_has_closed():
    definitions = definitions_of({"id": "id", "events": {"clicked": {"path": "c", "window": "2min"}}})
    add(state := LiveState(definitions), [row(0, clicked=1, id=1, clicked_at=None)])
    assert [named(state, row(seconds))["liked"] for seconds in (11, 120, 121)] == [[], [], ["a"]]


def test_a_row_from_the_future_does_not_end_the_wait_for_clicks():
    state = LiveState(definitions_of(WITH_CLICK_FILES, recent_events=1))
    add(state, [row(seconds, id=seconds, clicked_at=None) for seconds in (0, 1, 2, 100_000)])
    state.tidy(wholly=True, now=1000 * (START + 3))
    click = checked([row(0, id=0, clicked=1, clicked_at=START + 5)], state.definitions)
    assert state.add(Events.of_clicks(click, state.definitions), Channel.POSTED) == 1


@pytest.mark.parametrize(
    ("step", "now"), [(86_400, 5 * 86_400), (3600, 5 * 86_400 + 3600), (1, 5 * 86_400 + 5000)]
)
def test_now_is_rounded_as_the_log_rounds_its_times(step, now, tmp_path, monkeypatch):
    add(state := LiveState(definitions_of()), [row(step * n) for n in (0, 2)], Channel.TRAINING)
    add(state, [row(step * 3)], Channel.TRAINING)
    (tmp_path / LIVE).mkdir()
    state.definitions.write(tmp_path / LIVE)
    state.save(tmp_path / LIVE / STATE_FILE)
    monkeypatch.setattr("time.time", lambda: START + 5 * 86_400 + 5000)
    assert LiveFeatures(tmp_path).now() == START + now


def test_a_training_row_that_is_no_longer_remembered_is_not_counted_again():
    state, rows = (
        LiveState(definitions_of({"id": "id"}, recent_events=3)),
        [row(60 * n, id=n) for n in range(20)],
    )
    add(state, rows, Channel.TRAINING)
    state.tidy(wholly=True)
    assert state.horizon == 1000 * rows[-3]["time"]
    assert add(state, rows, Channel.FILES) == 0
    assert add(state, [row(60 * 18 + 1, id="late")]) == 1


@pytest.mark.parametrize("data", [{}, {"id": "id"}])
@pytest.mark.parametrize("seed", range(4))
def test_rows_that_two_channels_bring_far_apart_count_once(seed, data):
    rng, definitions = np.random.default_rng(seed), definitions_of(data, recent_events=5, expiry="30d")
    rows = [
        row(int(s), item=f"i{s % 3}", clicked=int(s % 4 == 0), id=n)
        for n, s in enumerate(rng.integers(3000, size=300))
    ]
    state, counted = LiveState(definitions), 0
    for channel in rng.permutation([Channel.POSTED, Channel.FILES]):
        for batch in batches(rng, [rows[number] for number in rng.permutation(len(rows))]):
            counted += add(state, batch, channel)
            state.tidy()
            if rng.random() < 0.2:
                state = LiveState.read(definitions, pa.BufferReader(written(state)))
    asked = [row(3020, item=f"i{n}") for n in range(3)]
    assert_features(features(state, asked), rows, asked, definitions)
    assert (counted, add(state, [row(5, id="a late row")], Channel.FILES)) == (len(rows), 1)


def clicks_on(state, numbers):
    clicks = checked(
        [row(0, id=n, clicked=1, clicked_at=START + 60 * n + 5) for n in numbers], state.definitions
    )
    return state.add(Events.of_clicks(clicks, state.definitions), Channel.FILES)


def test_rows_wait_for_clicks_that_lag_up_to_a_limit(caplog):
    state = LiveState(definitions_of(WITH_CLICK_FILES, recent_events=100, expiry="30d"))

    def add_rows(numbers, channel):
        add(state, [row(60 * n, id=n, clicked_at=None) for n in numbers], channel)
        return LiveState.read(state.definitions, pa.BufferReader(written(state)))

    # A file fills an outage of the posts. The click files are in no order, and posts go on between them.
    state = add_rows([*range(200), *range(400, 900)], Channel.POSTED)
    state = add_rows(range(900), Channel.FILES)
    for shard in range(3):
        assert clicks_on(state, range(shard, 900, 3)) == 300
        state = add_rows([900 + shard], Channel.POSTED)
    assert (state.horizon, caplog.text) == (1000 * (START + 60 * 803), "")
    state = add_rows(range(903, 1903), Channel.POSTED)
    state = add_rows(range(1903, 3000), Channel.POSTED)
    assert clicks_on(state, range(903, 3000)) == 1000
    assert caplog.text.count("clicks lag more than 1,000 rows") == 1


def test_only_the_training_rows_whose_clicks_are_still_to_come_wait_for_them():
    state = LiveState(definitions_of(WITH_CLICK_FILES, recent_events=10, expiry="30d"))
    state.await_clicks_from(1000 * (START + 60 * 40))
    add(state, [row(60 * n, id=n, clicked_at=None) for n in range(100)], Channel.TRAINING)
    assert clicks_on(LiveState.read(state.definitions, pa.BufferReader(written(state))), range(100)) == 60


def test_a_training_row_from_a_fast_clock_hides_no_other_events():
    state = LiveState(definitions_of({"id": "id"}, recent_events=10, expiry="30d"))
    add(state, [row(seconds, id=seconds) for seconds in (*range(100), 3000)], Channel.TRAINING)
    state.tidy(wholly=True)
    counted, rng = 0, np.random.default_rng(0)
    for batch in batches(rng, [row(int(n), id=int(n)) for n in rng.permutation(np.arange(125, 4000, 10))]):
        counted += add(state, batch, Channel.FILES)
        state.tidy(wholly=True)
    assert counted >= 388 - 1  # one row of the stray row's minute may be taken for its copy


def test_now_is_after_the_horizon_of_a_log_whose_times_are_ahead_of_the_clock(tmp_path, monkeypatch):
    add(
        state := LiveState(definitions_of(recent_events=5)), [row(7 * n) for n in range(50)], Channel.TRAINING
    )
    (tmp_path / LIVE).mkdir()
    state.definitions.write(tmp_path / LIVE)
    state.save(tmp_path / LIVE / STATE_FILE)
    monkeypatch.setattr("time.time", lambda: START + 100)
    assert named(state, row(LiveFeatures(tmp_path).now() - START))["rows(item, all)"] >= 45


def test_the_newest_clicks_wait_for_their_rows_in_bounded_memory():
    state = LiveState(definitions_of(WITH_CLICK_FILES, recent_events=500, expiry="30d"))
    for start in range(0, 10_000, 250):
        assert clicks_on(state, range(start, start + 250)) == 0
    rows = [row(60 * n, id=n, clicked_at=None) for n in range(10_000)]
    assert [add(state, rows[:7000]), add(state, rows[9500:]), add(state, rows[9500:])] == [7000, 1000, 0]


def test_an_event_is_seen_only_once_it_is_more_than_the_lag_old():
    add(state := LiveState(definitions_of()), [row(0, clicked=1)])
    assert [named(state, row(seconds))["liked"] for seconds in (-5, 0, 10, 10.001)] == [[], [], [], ["a"]]


def test_a_history_keeps_its_order_and_gives_each_age_and_label():
    add(state := LiveState(definitions_of()), [row(s, item=f"i{s}", clicked=s % 2) for s in (4, 1, 5, 3, 2)])
    found = named(state, row(16))  # after the lag, the ages are 4, 3, 2 and 1 seconds
    assert found["seen"] == ["i2", "i3", "i4", "i5"]
    assert found["details(seen)"] == ["9", str(8 + 128), "6", str(4 + 128)]


def test_memory_follows_the_keys_and_the_idlest_keys_go_first(monkeypatch):
    monkeypatch.setattr(timelines, "_SPARE_ENTRIES", 0)
    state, sizes = LiveState(definitions_of(recent_events=50, max_keys=100, expiry="30d")), []
    for start in range(0, 20_000, 500):
        add(
            state, [row(s, user=f"u{s}", item=f"i{s}" if s % 2 else "hot") for s in range(start, start + 500)]
        )
        state.tidy()
        assert state.keys <= 4 * 100
        sizes.append(len(written(state)))
    assert sizes[-1] < 1.2 * sizes[10]
    counts = [named(state, row(20_100, item=item))["rows(item, all)"] for item in ("hot", "i19999", "i1")]
    assert counts == [10_000, 1, 0]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("data", [{}, {"id": "id"}])
def test_rows_that_one_channel_brings_unidentified_count_once(seed, data):
    """The rows of some moments come twice, and those of the others only by one of the two channels."""
    rng, definitions = np.random.default_rng(seed), definitions_of(data)
    rows, state = random_rows(rng, 200), LiveState(definitions)
    ways = [(Channel.POSTED, True, 0), (Channel.FILES, bool(seed % 4 == 3), 1)]
    for channel, is_unidentified, skipped in ways[:: -1 if seed % 2 else 1]:
        for batch in batches(rng, [one for one in rows if one["time"] % 5 != skipped]):
            events = Events.of_rows(checked(batch, definitions), definitions)
            state.add(
                events._replace(ids=unidentified_ids(events.times)) if is_unidentified else events, channel
            )
    assert_features(features(state, rows), rows, rows, definitions)


@pytest.mark.parametrize("seed", range(6))
def test_an_erasure_spares_the_later_events_of_its_key(seed):
    rng, definitions = np.random.default_rng(seed), definitions_of(expiry="30d" if seed % 2 else "2h")
    rows, state = random_rows(rng, 300), LiveState(definitions)
    add(state, rows[:250])
    state.erase(erasure_of(definitions.keys[1], "user1", until := rows[rng.integers(240)]["time"]))
    add(state, rows[250:])
    left = [one | {"user": None} if one["user"] == "user1" and one["time"] <= until else one for one in rows]
    assert_features(features(state, rows), left, rows, definitions)


@pytest.mark.parametrize(("until", "seen", "counted"), [(-1, 100, 100), (20, 79, 9), (94, 5, 5)])
def test_an_erasure_takes_the_later_events_that_were_merged_with_erased_ones(until, seen, counted):
    """A counter has merged all but the nine newest rows, while a history keeps each value apart."""
    live = {
        "counters": [{"by": "user", "windows": ["all"]}],
        "histories": {"seen": {"of": "item", "by": "user", "last": 100}},
    }
    state = LiveState(definitions_of(lag="0s", recent_events=9, **live))
    add(state, [row(second) for second in range(100)])
    state.tidy(wholly=True)
    state.erase(erasure_of(state.definitions.keys[0], "ann", START + until))
    found = named(state, row(100))
    assert (len(found["seen"]), found["rows(user, all)"]) == (seen, counted)


def test_erasing_a_user_empties_every_key_with_that_user_and_no_other():
    state = LiveState(definitions_of())
    add(state, [row(0, "ann", "secret", 1), row(1, "bob", "b", 1), row(2, "ann", "b")])
    before, user = named(state, row(60, "bob", "b")), state.definitions.keys[1]
    state.erase(erasure_of(user, "ann", START + 2))
    for own in (state, LiveState.read(state.definitions, pa.BufferReader(written(state)))):
        erased = named(own, row(60, "ann", "b"))
        assert (erased["rows(user x item, 1h)"], erased["liked"], erased["seen"]) == (0, [], [])
        assert named(own, row(60, "bob", "b")) == before
    assert (
        b"secret"
        not in pa.ipc.open_file(written(state)).read_all()["texts.data"][0].values.to_numpy().tobytes()
    )
