import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.shards import statistics
from ctrflow.features.shards.files import Shard, read_shard, shard_paths, shard_size, write_shard
from ctrflow.features.shards.packing import BLOCK, Packed, pack, unpack
from ctrflow.training.loading.loader import Loader
from tests.synthetic import click_log, prepare

LIMITS = st.sampled_from([0, 1, 255, 256, 2**16 - 1, 2**16, 2**24, 2**31 - 1])
SIZES = st.sampled_from([0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK])


def draw_ids(limit, count):
    """The last one is the limit, which may alone need its highest byte."""
    return np.append(np.random.default_rng(limit).integers(max(limit, 1), size=count), limit)[1:].astype(
        np.int32
    )


@given(st.lists(LIMITS, max_size=4), SIZES)
def test_arrays_and_tensors_unpack_to_what_was_packed(limits, size):
    numbers = np.array([draw_ids(limit, size) for limit in limits], np.int32).reshape(len(limits), size)
    packed = pack(numbers)
    np.testing.assert_array_equal(unpack(packed, numbers.shape, lambda n: np.zeros(n, np.int32)), numbers)
    tensors = Packed(*map(torch.from_numpy, packed))
    assert unpack(tensors, numbers.shape, torch.zeros(0).int().new_zeros).tolist() == numbers.tolist()


@given(
    st.lists(LIMITS, max_size=3), st.lists(st.tuples(LIMITS, st.sampled_from([0, 2, 300])), max_size=3), SIZES
)
def test_a_shard_is_read_as_it_was_written(tmp_path_factory, one_hot, bags, rows):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("shard") / "0.safetensors"
    lengths = [rng.integers(longest + 1, size=rows) for _, longest in bags]
    bags = [Bags.from_lengths(draw_ids(bag[0], n.sum()), n) for bag, n in zip(bags, lengths, strict=True)]
    inputs = Inputs.stack(rows, [rng.normal(size=rows)], [draw_ids(limit, rows) for limit in one_hot], bags)
    write_shard(written := Shard(inputs, rng.integers(2, size=(rows, 2), dtype=np.int8)), path)

    def arrays(shard):
        return [
            shard.labels,
            shard.inputs.dense,
            shard.inputs.ids,
            *(a for bag in shard.inputs.bags for a in bag),
        ]

    for read, expected in zip(arrays(read_shard(path)), arrays(written), strict=True):
        np.testing.assert_array_equal(read, expected, strict=True)


def test_ids_take_only_the_bytes_that_their_feature_needs(tmp_path):
    rows, path = 64 * BLOCK, tmp_path / "0.safetensors"
    inputs = Inputs.stack(rows, [], [draw_ids(limit, rows) for limit in (200, 10**6, 50_000)], [])
    write_shard(Shard(inputs, np.zeros((rows, 1), np.int8)), path)
    assert path.stat().st_size / rows == pytest.approx(1 + 1 + 3 + 2, abs=0.15)
    assert shard_size(path).unpacked_bytes / rows == 1 + 3 * 4


@pytest.mark.parametrize("most_bytes", [0, 500, 1 << 20])
def test_statistics_are_the_same_whether_they_are_stored_or_looked_up(tmp_path, monkeypatch, most_bytes):
    features = {"categorical": {name: {"count": True, "target": True} for name in ("user", "city")}}
    found = []
    for limit in (0, most_bytes):
        monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / f"home-{len(found)}"))
        monkeypatch.setattr(statistics, "MAX_BYTES", limit)
        shards = prepare(tmp_path, click_log(), features=features).shards
        paths = [shard_paths(shards, part)[0] for part in ("train", "validation")]
        loaded = [next(Loader([path], [0], 10**6, torch.device("cpu")).in_order()).dense for path in paths]
        found.append([*loaded, *(read_shard(path).inputs.dense for path in paths), shard_size(paths[0])])
    for stored, looked_up in zip(*found, strict=True):
        np.testing.assert_array_equal(stored, looked_up)
    assert load_file(paths[0])["dense"].shape[1] == {0: 5, 500: 3, 1 << 20: 1}[most_bytes]
