"""A worker's state against the offline replay, while the store is trimmed, erased from, lost and swapped
over.
"""

import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from ctrflow import InputError
from ctrflow.bundle.scoring import Bundle
from ctrflow.serving.live import follower as following
from ctrflow.serving.live.checkpoints import Checkpoint, checkpoint_positions, trim_log, write_checkpoint
from ctrflow.serving.live.erasing import erase_keys
from ctrflow.serving.live.posted import EventReader
from ctrflow.serving.live.store import StoreDown, open_store
from ctrflow.serving.live.warm_up import warm_up_counting
from tests.news import DAYS, SETTINGS, as_requests, build_news, replayed_scores, write_day
from tests.processes import free_port, wait_for
from tests.serving.live.stores import running_valkey

LAST = DAYS[1][-40:]


def post(store, bundle, log, rows=200):
    for start in range(0, len(log), rows):
        batch = EventReader([bundle]).read(log[start : start + rows].to_pylist())
        store.append(batch.encode(), batch.time_span()[1])


def scores(bundle, log=LAST):
    return bundle.score_rows(as_requests(log))[:, 0]


def test_a_trimmed_log_loses_no_event(news, store, follow, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "CHECKPOINT_BYTES", 10_000)
    expected = replayed_scores(news.bundle, DAYS[1], tmp_path)[-len(LAST) :]
    (bundle, _), (behind, slow) = follow(news.bundle, store), follow(news.bundle, store, False)
    assert np.abs(scores(bundle) - expected).max() > 0.05
    with monkeypatch.context() as patch:
        patch.setattr(slow, "_follow", lambda: None)
        post(store, bundle, DAYS[1])
        wait_for(lambda: store.marks().trimmed > store.marks().head / 2, 20)
    assert list(checkpoint_positions(store)) == [bundle.live.definitions.digest]
    for own in (bundle, behind, follow(news.bundle, store)[0]):
        np.testing.assert_allclose(scores(own), expected, atol=1e-6)


@pytest.mark.parametrize("ids", [["request", "article"], []])
def test_a_later_version_with_other_keys_counts_each_event_once(ids, follow, tmp_path):
    """The new version was trained on half of the events that were posted to the old one."""
    store, old = open_store("news", None), build_news(tmp_path, DAYS[0], data={"id": ids})
    post(store, follow(old.bundle, store)[0], DAYS[1])
    live = SETTINGS["features"]["live"] | {"counters": [{"by": ["device", "article"]}]}
    new = build_news(tmp_path, DAYS[1][:1200], data={"id": ids}, features={"live": live})
    expected = replayed_scores(new.bundle, pa.concat_tables(DAYS[:2]), tmp_path)[-len(LAST) :]
    np.testing.assert_allclose(scores(follow(new.bundle, store)[0]), expected, atol=1e-6)


def test_a_version_is_warned_of_events_that_were_stored_without_its_key(news, follow, tmp_path, caplog):
    store = open_store("news", None)
    post(store, Bundle(news.bundle), DAYS[1])
    log = DAYS[0].append_column("page", DAYS[0]["device"])
    follow(build_news(tmp_path, log, features={"live": {"counters": [{"by": "page"}]}}).bundle, store)
    assert caplog.text.count("were stored without page") == 1


def test_old_rows_at_the_start_of_the_log_do_not_hide_that_newer_ones_were_trimmed(news, follow, tmp_path):
    bundle, _ = follow(news.bundle, store := open_store("news", None))
    post(store, bundle, DAYS[1])
    expected, head = scores(bundle), store.marks().head
    write_checkpoint(store, Checkpoint(bundle.live.state, head))
    post(store, bundle, DAYS[0][:200])
    trim_log(store, head)
    np.testing.assert_array_equal(scores(follow(news.bundle, store)[0]), expected)


def test_a_failure_in_the_middle_of_a_page_counts_no_event_twice(follow, tmp_path, monkeypatch):
    built, store = build_news(tmp_path, DAYS[0], data={"id": []}), open_store("news", None)
    post(store, Bundle(built.bundle), DAYS[1][:1200])
    post(store, Bundle(built.bundle), DAYS[1][1200:].drop_columns("device"))
    calls, count = [], following.BatchCounter.count

    def fail_once(self, batch, state):
        calls.append(batch)
        if len(calls) == 2:
            raise StoreDown("down")
        count(self, batch, state)

    monkeypatch.setattr(following.BatchCounter, "count", fail_once)
    bundle, follower = follow(built.bundle, store)
    wait_for(lambda: follower.is_up, 20)
    expected = replayed_scores(built.bundle, DAYS[1], tmp_path)[-len(LAST) :]
    np.testing.assert_allclose(scores(bundle), expected, atol=1e-6)


def test_an_event_from_a_fast_clock_hides_no_dead_feed_and_lets_in_no_later_one(news, follow):
    bundle, _ = follow(news.bundle, store := open_store("news", None))
    now, [event] = time.time(), DAYS[1][:1].to_pylist()
    rows = [event | {"request": -n, "shown_at": now + ahead} for n, ahead in enumerate((-7200, 140_000))]
    post(store, bundle, pa.Table.from_pylist(rows))
    scores(bundle)  # waits for the events
    assert store.marks().newest == pytest.approx(now - 7200, abs=1)
    assert bundle.live.state.age(int(1000 * now)) == pytest.approx(7200, abs=1)
    with pytest.raises(InputError, match="is in the future"):
        EventReader([bundle]).read([event | {"shown_at": now + 280_000}])


def test_a_key_from_a_side_table_is_joined_as_of_the_event(follow, tmp_path):
    lines = [f"{n},{since},s{(n + since) % 4}" for n in range(80) for since in (1_600_000_000, 1_700_041_001)]
    (tmp_path / "articles.csv").write_text("\n".join(["article,since,section", *lines]) + "\n")
    join = [{"path": "articles.csv", "key": "article", "time": "since"}]
    built = build_news(
        tmp_path, DAYS[0], data={"join": join}, features={"live": {"counters": [{"by": "section"}]}}
    )
    bundle, follower = follow(built.bundle, open_store("news", None))
    warm_up_counting(bundle)  # whose made-up events must leave no trace
    post(follower.store, bundle, DAYS[1])
    assert "section" not in {column.name for column in bundle.signature.inputs}
    np.testing.assert_allclose(
        scores(bundle, DAYS[1]), replayed_scores(built.bundle, DAYS[1], tmp_path), atol=1e-6
    )


def test_the_warm_up_makes_up_only_ids_that_the_model_takes(tmp_path):
    log = DAYS[0].append_column("slot", pa.array(np.arange(len(DAYS[0])) % 4))
    built = build_news(tmp_path, log, features={"categorical": {"article": None, "slot": {"codes": 4}}})
    bundle, rows = Bundle(built.bundle), as_requests(log[-8:])
    before = bundle.score_rows(rows)
    warm_up_counting(bundle)
    np.testing.assert_array_equal(bundle.score_rows(rows), before)


def test_an_erased_user_is_unknown_now_and_after_a_restart_and_is_in_no_entry(
    news, store, follow, home, tmp_path
):
    bundle, _ = follow(news.bundle, store)
    log = DAYS[1].set_column(2, "user", pc.replace_substring(DAYS[1]["user"], "user17", "someone-secret"))
    post(store, bundle, log)

    def of(own, user):
        return own.score_rows([row | {"user": user} for row in as_requests(LAST)])

    stranger, kept, erased = of(bundle, "nobody"), of(bundle, "user3"), ["someone-secret", "user5"]
    assert all(np.abs(of(bundle, user) - stranger).max() > 1e-3 for user in erased)
    deleted = erase_keys(store, bundle.live.definitions.keys[1], erased)
    assert deleted == pc.sum(pc.is_in(log["user"], pa.array(erased))).as_py()
    np.testing.assert_array_equal(of(bundle, "user3"), kept)
    assert not any(b"someone-secret" in entry.data for entry in store.read(0))
    files = [path for path in {*home.glob("live/*"), *tmp_path.rglob("appendonly*")} if path.is_file()]
    assert files
    wait_for(lambda: not any(b"someone-secret" in own.read_bytes() for own in files if own.exists()), 20)
    store.trim(store.marks().head)  # the erasure outlasts its own entry
    for own in (bundle, follow(news.bundle, store)[0]):
        for user in erased:
            np.testing.assert_array_equal(of(own, user), of(own, "nobody"))


def test_a_user_who_comes_back_after_an_erasure_is_known_to_the_next_version(
    news, follow, tmp_path, monkeypatch
):
    bundle, _ = follow(news.bundle, store := open_store("news", None))
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: DAYS[0]["shown_at"][-1].as_py() + 1)
        erase_keys(store, bundle.live.definitions.keys[1], ["user5"])
    post(store, bundle, DAYS[1])
    write_day(tmp_path, DAYS[0])
    newer, _ = follow(build_news(tmp_path, DAYS[1]).bundle, store)
    rows = [row | {"user": "user5"} for row in as_requests(LAST)]
    erased, whole = newer.score_rows(rows), Bundle(newer.folder).score_rows(rows)
    scores(bundle)  # waits for the events
    newer.live.state = bundle.live.state
    np.testing.assert_allclose(erased, newer.score_rows(rows), atol=1e-6)
    assert np.abs(erased - whole).max() > 1e-4


def test_a_null_is_no_key_to_erase(news):
    with pytest.raises(InputError, match="is a null in user"):
        erase_keys(store := open_store("news", None), Bundle(news.bundle).live.definitions.keys[1], ["a", ""])
    assert store.marks().head == 0


def test_requests_are_answered_while_the_store_is_down_and_a_wiped_store_is_followed_anew(
    news, follow, tmp_path
):
    port, expected = free_port(), replayed_scores(news.bundle, DAYS[1], tmp_path)[-len(LAST) :]
    bundle, follower = follow(news.bundle, store := open_store("news", f"redis://127.0.0.1:{port}"))
    assert not follower.is_up
    np.testing.assert_array_equal(scores(bundle), scores(Bundle(news.bundle)))
    for name, log in (("first", DAYS[1][:2000]), ("empty", DAYS[1][2000:])):
        (tmp_path / name).mkdir()
        with running_valkey(tmp_path / name, port):
            wait_for(lambda: follower.is_up, 20)
            post(open_store("news", str(store)), bundle, log)
            found = scores(bundle)
        np.testing.assert_array_equal(scores(bundle), found)
        assert not follower.is_up
    np.testing.assert_allclose(found, expected, atol=1e-6)
