import mmh3
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrflow.data.storage.hashing import hash_all
from ctrflow.data.storage.keyed_table import KeyedTable, write_keyed_table


def test_the_hash_is_the_published_murmurhash3():
    texts = ["", "hello", "The quick brown fox jumps over the lazy dog"]
    assert hash_all(pa.array(texts)).tolist() == [0, 0x248BFA47, 0x2E4FF723]


@given(st.lists(st.text(max_size=20)))
def test_arrays_hash_as_single_ids_do(texts):
    sliced = pa.array(["before", *texts])[1:]
    assert hash_all(sliced).tolist() == [mmh3.hash(text, signed=False) for text in texts]


@given(st.lists(st.text("abé", max_size=4), unique=True), st.lists(st.text("abé", max_size=4)))
def test_keys_are_found_and_their_neighbours_are_not(tmp_path_factory, keys, others):
    stem = tmp_path_factory.mktemp("index") / "keys"
    write_keyed_table(stem, pa.table({"value": pa.array(keys, pa.string())}))
    index, asked = KeyedTable(stem), keys + others
    expected = [keys.index(key) if key in keys else -1 for key in asked]
    assert index.find(pa.array(asked, pa.string())).tolist() == expected


@pytest.mark.parametrize("pattern", ["{}", "{}-and-a-long-end", "a-long-start-{}", "start-{}-end"])
def test_keys_with_equal_hashes_are_told_apart(tmp_path, pattern):
    texts = pa.array([pattern.format(n) for n in np.random.default_rng(0).choice(10**9, 300_000, False)])
    order = np.argsort(hashes := hash_all(texts), kind="stable")
    twins = np.flatnonzero(np.diff(hashes[order]) == 0)
    assert len(twins) > 3
    for kept in (order[twins], np.arange(len(texts))):  # one of each pair, and then both
        write_keyed_table(stem := tmp_path / str(len(kept)), pa.table({"value": texts.take(kept)}))
        expected = np.full(len(texts), -1)
        expected[kept] = np.arange(len(kept))
        np.testing.assert_array_equal(KeyedTable(stem).find(texts), expected)


@pytest.mark.parametrize("count", [2**bits + step for bits in (1, 4, 8) for step in (-1, 0, 1)])
def test_the_last_row_fits_beside_its_hash(tmp_path, count):
    texts = pa.array([str(n) for n in range(2 * count)])
    write_keyed_table(tmp_path / "keys", pa.table({"value": texts[:count]}))
    assert KeyedTable(tmp_path / "keys").find(texts).tolist() == [*range(count), *[-1] * count]
