"""What both stores promise."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ctrflow import InputError
from ctrflow.serving.live.store import PAGE_BYTES, STORE, Entry, StoreDown, open_store
from tests.processes import free_port


def test_entries_keep_their_positions_through_replacing_and_trimming(store):
    assert store.marks()[1:] == (0, 0, 0, 0)
    for data, newest in ((b"one", 5.5), (b"\0two\xff", 1_700_000_000.25), (b"three", 7)):
        store.append(data, newest, is_urgent=newest > 7)
    assert store.read(3) == [Entry(8, b"\0two\xff"), Entry(13, b"three")]
    store.replace(Entry(8, b""))
    store.trim(3)
    store.trim(1)
    store.replace(Entry(3, b"back"))
    assert store.read(0) == [Entry(8, b""), Entry(13, b"three")]
    assert store.marks()[1:] == (13, 8, 3, 1_700_000_000.25)
    assert (store.read(13), open_store("other", None).read(0)) == ([], [])


def test_a_key_is_appended_once_until_its_entry_is_trimmed(store):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: open_store("news", None).append(b"a", 1, key="one"), range(8)))
    for data, key in ((b"b", "two"), (b"c", ""), (b"c", ""), (b"a", "one")):
        store.append(data, 1, key=key)
    store.trim(1)
    for data, key in ((b"a", "one"), (b"b", "two")):
        store.append(data, 1, key=key)
    assert store.read(0) == [Entry(2, b"b"), Entry(3, b"c"), Entry(4, b"c"), Entry(5, b"a")]


def test_a_long_log_is_read_in_pages_and_writers_lose_nothing(store):
    sent = [bytes([number]) * (PAGE_BYTES // 8) for number in range(24)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda data: open_store("news", None).append(data, 0), sent))
    pages = [store.read(0)]
    while pages[-1]:
        pages.append(store.read(pages[-1][-1].position))
    assert len(pages) == 4
    assert sorted(entry.data for page in pages for entry in page) == sent


def test_notes_are_set_with_an_entry_and_replaced_by_group(store):
    store.append(b"x", 0, {"a": {"ü 1": b"1", "2": b"2"}, "b": {"3": b""}})
    assert store.notes("a") == {"ü 1": b"1", "2": b"2"}
    store.write_notes({"a": {"4": b"4"}}, clear="a")
    assert [store.notes(group) for group in "abc"] == [{"4": b"4"}, {"3": b""}, {}]


def test_no_message_shows_a_password(monkeypatch):
    with pytest.raises(StoreDown) as down:
        open_store("news", f"redis://:hunter2@127.0.0.1:{free_port()}").append(b"event", 0)
    with pytest.raises(InputError) as unreadable:
        open_store("news", "redis://:hunter2/x@127.0.0.1:1")
    monkeypatch.setenv(STORE, "hunter2@127.0.0.1")
    with pytest.raises(InputError) as wrong:
        open_store("news", None)
    assert not any("hunter2" in str(error.value) for error in (down, unreadable, wrong))
