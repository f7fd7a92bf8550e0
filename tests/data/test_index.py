import mmh3
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from ctrflow.data.hashing import hash_all
from ctrflow.data.index import Index, write_index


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
    write_index(stem, pa.table({"value": pa.array(keys, pa.string())}))
    index, asked = Index(stem), keys + others
    expected = [keys.index(key) if key in keys else -1 for key in asked]
    assert index.find(pa.array(asked, pa.string())).tolist() == expected
