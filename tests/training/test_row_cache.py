from collections import deque

import numpy as np
import pytest
import torch

from ctrflow import InputError
from ctrflow.training.tables.host_rows import HostRows


@pytest.fixture
def device(on_triton, monkeypatch):
    from ctrflow.training.tables import row_cache

    if on_triton["device"] == "cpu":  # so that there are several hands, blocks and turns
        for name, value in {
            "HAND_SLOTS": 32,
            "GROUPS": 2,
            "GROUP": 8,
            "HANDS": 2,
            "WRITTEN_VALUES": 4000,
            "ID_BLOCK": 16,
            "ID_PROGRAMS": 2,
        }.items():
            monkeypatch.setattr(row_cache, name, value)
    return on_triton["device"]


def open_cache(device, rows, slots, dim, wide=1, narrow=0):
    """Two features read it, from tables of `rows` each."""
    from ctrflow.training.tables.row_cache import RowCache

    host = HostRows(2 * rows, wide * dim, narrow)
    views = [host.vectors[:, : wide * dim].random_(10_000), host.scalars.random_(10_000)]
    parts = [torch.zeros(shape, device=device) for shape in [(slots, dim)] * wide + [(slots,)] * narrow]
    cache = RowCache(host, parts, [(0, 0, rows), (2, rows, rows)])
    return cache, views, parts


def planned(cache, device, first, second):
    """The slots of both features' ids. Between them lies one that the cache must leave alone."""
    indices = torch.tensor(np.concatenate([first, [77], second]), dtype=torch.int32, device=device)
    offsets = torch.tensor([0, len(first), len(first) + 1, len(indices)], dtype=torch.int32, device=device)
    swap = cache.plan(indices, offsets, 1)
    assert indices[len(first)] == 77
    cache.start(swap)
    return torch.cat([indices[: len(first)], indices[len(first) + 1 :]]).long(), swap


def admit(cache, device, first, second):
    slots, swap = planned(cache, device, first, second)
    cache.finish(swap)
    return slots


@pytest.mark.parametrize(("dim", "wide", "narrow"), [(128, 1, 1), (5, 3, 2), (16, 1, 0)])
def test_every_change_to_a_slot_ends_in_its_own_row(device, dim, wide, narrow):
    ids, steps = (20_000, 40) if device == "cuda" else (12, 14)
    cache, views, parts = open_cache(device, 10 * ids, 6 * ids, dim, wide, narrow)
    rng, expected, waiting = np.random.default_rng(dim), torch.hstack(views), deque()

    def train(rows, slots, swap):
        cache.finish(swap)
        assert torch.equal(torch.column_stack([part[slots] for part in parts]).cpu(), expected[rows])
        expected[rows.unique()] += 1
        for part in parts:
            part[slots.unique()] += 1

    for _ in range(steps):
        first, second = (rng.zipf(1.1, rng.integers(ids + 1)) % (10 * ids) for _ in range(2))
        rows = torch.tensor(np.concatenate([first, second + 10 * ids]))
        waiting.append((rows, *planned(cache, device, first, second)))
        if len(waiting) == 3:
            train(*waiting.popleft())
    for batch in waiting:
        train(*batch)
    cache.write_back()
    assert torch.equal(torch.hstack(views), expected)
    assert 6 * ids < cache.fetched < cache.lookups


def test_rows_that_are_read_often_outlast_a_scan(device):
    size = 4096 if device == "cuda" else 8
    cache, hot = open_cache(device, 40 * size, 8 * size, 4)[0], np.arange(size)
    for _ in range(4):
        admit(cache, device, hot, [])
    for step in range(12):
        admit(cache, device, [], np.arange(size) + step * size)
    admit(cache, device, hot, [])
    assert cache.fetched == 13 * size


def test_rows_that_are_no_longer_read_make_way(device):
    size = 4096 if device == "cuda" else 8
    cache = open_cache(device, 40 * size, 8 * size, 4)[0]
    for first in range(0, 8 * size, size):
        admit(cache, device, np.arange(size) + first, [])
    for step in range(18):
        before = cache.fetched
        admit(cache, device, [], np.arange(size) + step % 5 * size)
    assert cache.fetched == before


def test_bad_ids_stay_bad_and_too_many_are_refused(device):
    cache = open_cache(device, 50, 4, 4)[0]
    assert (admit(cache, device, [-1, 50, 3], [2**31 - 1]) < 0).tolist() == [True, True, False, True]
    with pytest.raises(InputError, match="2 of a batch's rows"):
        admit(cache, device, [4, 5, 6], [4, 5])
