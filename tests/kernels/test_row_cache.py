import numpy as np
import pytest
import torch

from ctrflow.bundle.pinned import pinned


@pytest.fixture
def device(on_triton, monkeypatch):
    from ctrflow.kernels import row_cache

    if on_triton["device"] == "cpu":  # so that there are several hands, blocks and turns
        for name, value in {"SLOT_BLOCK": 16, "HANDS": 2, "ID_BLOCK": 16, "ID_PROGRAMS": 2}.items():
            monkeypatch.setattr(row_cache, name, value)
    return on_triton["device"]


def open_cache(device, rows, slots, dim, wide=1, narrow=1):
    """Two features read it, from tables of `rows` each. Every value starts as its own place."""
    from ctrflow.kernels.row_cache import RowCache

    count = 2 * rows * (wide * dim + narrow)
    memory = pinned(count, np.dtype("f4")) if device == "cuda" else torch.empty(count)
    records = memory[:count].copy_(torch.arange(count) % 9973).view(2 * rows, -1)
    parts = [torch.zeros(shape, device=device) for shape in [(slots, dim)] * wide + [(slots,)] * narrow]
    return RowCache(records, parts, [(0, 0, rows), (2, rows, rows)]), records, parts, memory


def admit(cache, device, first, second):
    """The slots of both features' ids. Between them lies one that the cache must leave alone."""
    indices = torch.tensor(np.concatenate([first, [77], second]), dtype=torch.int32, device=device)
    offsets = torch.tensor([0, len(first), len(first) + 1, len(indices)], dtype=torch.int32, device=device)
    cache.admit(indices, offsets, 1)
    assert indices[len(first)] == 77
    return torch.cat([indices[: len(first)], indices[len(first) + 1 :]]).long()


@pytest.mark.parametrize(("dim", "wide", "narrow"), [(128, 1, 1), (5, 3, 2), (16, 1, 0)])
def test_every_change_to_a_slot_ends_in_its_own_record(device, dim, wide, narrow):
    ids, steps = (20_000, 60) if device == "cuda" else (20, 8)
    cache, records, parts, _memory = open_cache(device, 10 * ids, 4 * ids, dim, wide, narrow)
    rng, expected, before = np.random.default_rng(dim), records.clone(), None
    for _ in range(steps):
        first, second = (rng.zipf(1.1, rng.integers(ids + 1)) % (10 * ids) for _ in range(2))
        rows, slots = (
            torch.tensor(np.concatenate([first, second + 10 * ids])),
            admit(cache, device, first, second),
        )
        # The batch before is trained only now, as if its step had run beside the fetch.
        for its_rows, its_slots in [before] if before else []:
            expected[its_rows.unique()] += 1
            for part in parts:
                part[its_slots.unique()] += 1
        assert torch.equal(torch.column_stack([part[slots] for part in parts]).cpu(), expected[rows])
        before = rows, slots
    cache.write_back()
    traffic = cache.traffic()
    assert torch.equal(records, expected)
    assert traffic.stranded == 0 and 4 * ids < traffic.fetched < traffic.lookups


def test_rows_that_are_read_often_outlast_a_scan(device):
    size = 4096 if device == "cuda" else 8
    cache, *_memory = open_cache(device, 40 * size, 8 * size, 4)
    hot = np.arange(size)
    for _ in range(4):
        admit(cache, device, hot, [])
    for step in range(12):
        admit(cache, device, [], np.arange(size) + step * size)
    before = cache.traffic().fetched
    admit(cache, device, hot, [])
    assert cache.traffic().fetched == before == 13 * size


def test_bad_ids_and_those_without_a_slot_become_negative(device):
    cache, *_memory = open_cache(device, 50, 4, 4)
    assert (admit(cache, device, [-1, 50, 3], [2**31 - 1]) < 0).tolist() == [True, True, False, True]
    assert int((admit(cache, device, [4, 5, 6], [4, 5]) < 0).sum()) == cache.traffic().stranded == 2
