"""Partitions are stored narrowly, and come back bit for bit."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrflow.data.storage.dictionaries import compact, positions
from ctrflow.data.storage.gathering import filled
from ctrflow.data.storage.partitions import read_narrowed, read_partition, write_partition

EDGES = [
    sign * (2**bits + step)
    for sign in (1, -1)
    for bits in (0, 7, 8, 15, 16, 24, 31, 32, 53)
    for step in (-1, 0, 1)
]
NUMBERS = st.none() | st.sampled_from([*map(float, EDGES), -0.0, 0.5, 0.1, 1e38, 5e-324])


def bits(column):
    return [None if value is None else np.float64(value).tobytes() for value in column.to_pylist()]


@given(
    st.lists(st.tuples(NUMBERS, st.none() | st.sampled_from(EDGES)), min_size=1, max_size=4),
    st.integers(0, 9),
)
def test_numbers_keep_every_bit(tmp_path_factory, rows, offset):
    floats, integers = zip(*[(None, None)] * offset, *rows, strict=True)
    table = pa.table({"x": pa.array(floats, pa.float64()), "n": pa.array(integers, pa.int64())})[offset:]
    write_partition(table, path := tmp_path_factory.mktemp("narrow") / "0.arrow")
    back = read_partition(path)
    assert back.schema.equals(table.schema, check_metadata=True)
    assert (bits(back["x"]), back["n"]) == (bits(table["x"]), table["n"])
    for cells in (table["x"].chunk(0), read_narrowed(path)["x"].chunk(0)):
        assert bits(pa.array(filled(cells, np.float64), from_pandas=True)) == bits(table["x"])


@pytest.mark.parametrize(("distinct", "width"), [(0, 1), (256, 1), (257, 2), (65_536, 2), (65_537, 4)])
def test_ids_take_the_bytes_that_their_dictionary_needs(tmp_path, distinct, width):
    ids = pa.array([None, *map(str, range(distinct)), None], pa.string()).dictionary_encode()
    bags = pa.ListArray.from_arrays([0] * len(ids) + [distinct], ids[1:-1])
    write_partition(table := compact(pa.table({"id": ids, "bag": bags})), tmp_path / "0.arrow")
    stored = read_narrowed(tmp_path / "0.arrow")
    assert (
        stored["id"].type.index_type.byte_width
        == stored["bag"].type.value_type.index_type.byte_width
        == width
    )
    assert positions(stored["id"].chunk(0)).tolist() == [distinct, *range(distinct), distinct]
    assert read_partition(tmp_path / "0.arrow") == table
    assert read_partition(tmp_path / "0.arrow", ["bag"]).column_names == ["bag"]
    assert len(read_partition(tmp_path / "0.arrow", [])) == len(ids)


def test_counts_take_one_or_two_bytes(tmp_path):
    write_partition(
        pa.table({"a": [0.0, None, 255.0], "b": [-300.0, 1.0, None], "c": [0.5, 1.0, 2.0]}), tmp_path / "0"
    )
    assert read_narrowed(tmp_path / "0").schema.types == [pa.uint8(), pa.int16(), pa.float32()]
