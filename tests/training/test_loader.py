from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrflow import CtrflowError
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.shards.files import Shard, shard_path, shard_paths, write_shard
from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.loading import loader
from ctrflow.training.loading.loader import Loader

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def write(folder, sizes):
    """Every value of a row follows from its number."""
    (folder / "train").mkdir()
    for number, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        bags = [Bags.from_lengths(np.repeat(rows + n, rows % n), rows % n) for n in (3, 1)]
        inputs = Inputs.stack(len(rows), [rows], [rows, 2 * rows], bags)
        shard = Shard(inputs, (rows[:, None] % 2).astype(np.int8), (rows[:, None] + 1).astype(np.float32))
        write_shard(shard, shard_path(folder, "train", number))
    return shard_paths(folder, "train")


def ids_of(row, feature):
    return [[row], [2 * row], [row + 3] * (row % 3), []][feature]


def listed(batches):
    return [[tensor.tolist() for tensor in batch[:3]] for batch in batches]


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=6),
    st.integers(1, 12),
    st.lists(st.integers(0, 3), max_size=5),
    st.integers(0, 40),
)
def test_an_epoch_holds_every_row_once_and_can_start_anywhere(tmp_path_factory, sizes, size, features, start):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "WINDOW_SHARDS", 2)
        source = Loader(write(tmp_path_factory.mktemp("shards"), sizes), features, size, DEVICE)
    batches = list(islice(source.shuffled(5), start + 2 * source.steps))
    for epoch in (batches[: source.steps], batches[source.steps : 2 * source.steps], list(source.in_order())):
        rows, weights = np.hstack([torch.stack([b.dense[:, 0], b.weights[:, 0]]).cpu() for b in epoch])
        assert sorted(rows[: source.rows]) == list(range(source.rows))
        expected = (rows + 1) / ((source.rows + 1) / 2) / source.batch_size
        np.testing.assert_allclose(weights[: source.rows], expected[: source.rows], rtol=1e-6)
        assert not weights[source.rows :].any()
    assert rows[: source.rows].tolist() == list(range(source.rows))
    for batch in batches:
        rows = batch.dense[:, 0].long().tolist()
        assert len(rows) == min(size, source.rows)
        assert batch.labels[:, 0].tolist() == [row % 2 for row in rows]
        bags = [ids_of(row, feature) for feature in features for row in rows]
        assert batch.indices.tolist() == [item for bag in bags for item in bag]
        assert batch.offsets.tolist() == np.cumsum([0, *map(len, bags)]).tolist()
    assert listed(islice(source.shuffled(5, start), 2 * source.steps)) == listed(batches[start:])


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=6),
    st.integers(1, 12),
    st.integers(2, 5),
    st.integers(0, 9),
)
def test_processes_share_out_the_batches_of_one(tmp_path_factory, sizes, size, count, start):
    paths = write(tmp_path_factory.mktemp("shards"), sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "WINDOW_SHARDS", 2)
        sources = [
            Loader(paths, [2], size, DEVICE, ProcessGroup(*at))
            for at in [(0, 1), *((n, count) for n in range(count))]
        ]
    for whole, *shares in islice(zip(*(source.shuffled(5, start) for source in sources), strict=True), 8):
        assert {len(share.numbers) for share in shares} == {-(-len(whole.numbers) // count)}
        joined = torch.cat([share.numbers for share in shares])
        assert sorted(joined[joined[:, -1] > 0].tolist()) == sorted(
            whole.numbers[whole.weights[:, 0] > 0].tolist()
        )
        # A copy from another batch would step rows that one process leaves alone.
        assert {n for share in shares for n in share.indices.tolist()} == set(whole.indices.tolist())


def test_a_process_reads_little_more_than_its_share_of_the_shards(tmp_path, monkeypatch):
    source, read = Loader(write(tmp_path, [1000] * 16), [0], 2000, DEVICE, ProcessGroup(0, 4)), []
    monkeypatch.setattr(source, "_read", lambda shard, real=source._read: read.append(shard) or real(shard))
    assert len(list(source._windows((0, 0), 0))) == 2 and 4 <= len(read) <= 6


def test_rows_mix_across_shards_and_differ_by_epoch_and_seed(tmp_path):
    source = Loader(write(tmp_path, [50] * 20), [0], 100, DEVICE)
    first, second = (listed(islice(source.shuffled(seed), 20)) for seed in (0, 1))
    assert len({row // 50 for row in first[0][1]}) == loader.WINDOW_SHARDS
    assert first[0] != first[10] and first[0] != second[0]


def test_it_reads_only_a_bounded_way_ahead(tmp_path, monkeypatch):
    source, read = Loader(write(tmp_path, [4] * 200), [0], 4, DEVICE), []
    monkeypatch.setattr(source, "_read", lambda shard: read.append(shard) or Loader._read(source, shard))
    for step, _ in enumerate(source.in_order()):
        assert len(read) <= step + 3 * loader.WINDOW_SHARDS + 1
    assert sorted(read) == list(range(200))


def test_a_shard_that_is_cut_short_is_an_error(tmp_path):
    (path,) = paths = write(tmp_path, [9])
    source = Loader(paths, [0], 4, DEVICE)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CtrflowError, match="cut short"):
        list(source.in_order())
