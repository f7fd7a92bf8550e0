"""Batches, partitions and samples are cut by their bytes, and files that expand to nothing are refused."""

import gzip
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.config.data import FileFormat
from ctrflow.data.inference import sample
from ctrflow.data.readers import columnar, json_lines, parquet, text
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.locations import find_files
from ctrflow.data.storage import partitions
from ctrflow.data.storage.sizes import row_bytes
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine

ID, BAG = Column(name="x", role="categorical"), Column(name="x", role="multi_hot")
LONG = "a" * 8000
# Each way of storing them hides from the footer how long the rows are.
STORAGE = {
    "dictionary": {},
    "plain": {"use_dictionary": False},
    "delta": {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    "delta of lengths": {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"},
    "a dictionary that overflows": {"dictionary_pagesize_limit": 10_000, "write_batch_size": 4},
}


def batches(path, columns):
    file = RawFile(DataFile(str(path)), FileFormat(), [column.name for column in columns])
    return [table for table, _ in file.read(columns)]


def test_a_rows_bytes_are_those_of_its_decoded_values():
    texts = pa.array(["abc", None, "", "abc"])
    lists = pa.array([["ab", None], None, [], ["c"]])
    kinds = [pa.large_string(), pa.binary(), pa.string_view()]
    for cells in (
        texts,
        texts.dictionary_encode(),
        pa.StructArray.from_arrays([texts], "t"),
        *map(texts.cast, kinds),
    ):
        assert row_bytes(pa.table({"x": cells, "n": range(4)})[1:]).tolist() == [0, 0, 3]
    for cells in (lists, pa.ListArray.from_arrays(lists.offsets, lists.values.dictionary_encode())):
        assert row_bytes(pa.concat_tables([pa.table({"x": cells})] * 2)[3:]).tolist() == [5, 10, 0, 0, 5]


@pytest.mark.parametrize("is_small", [True, False])
@pytest.mark.parametrize(
    ("form", "storage"), [*product(["id", "text bag", "list"], STORAGE), ("category", "dictionary")]
)
def test_long_parquet_rows_come_whole_in_batches_of_few_bytes(tmp_path, monkeypatch, storage, is_small, form):
    for module in (columnar, parquet):
        monkeypatch.setattr(module, "MAX_BATCH_BYTES", 100_000)
    if not is_small:
        monkeypatch.setattr(parquet, "MAX_DICTIONARY_BYTES", 0)
    ids = [f"{LONG * (n >= 100)}{n % 7}" for n in range(300)]
    bags = [[value, "b"] for value in ids]
    cells, column, expected = {
        "id": (ids, ID, ids),
        "category": (pa.array(ids).dictionary_encode(), ID, ids),
        "text bag": (list(map("|".join, bags)), BAG, bags),
        "list": (pa.array(bags, pa.large_list(pa.large_string())), BAG, bags),
    }[form]
    pq.write_table(pa.table({"x": cells}), tmp_path / "a", row_group_size=250, **STORAGE[storage])
    tables = batches(tmp_path / "a", [column])
    assert [value for table in tables for value in table[column.key].to_pylist()] == expected
    assert max(row_bytes(table).sum() for table in tables) < 101_000
    assert len(tables) < 30


@pytest.mark.parametrize("storage", ["dictionary", "delta"])
def test_a_small_file_of_long_rows_is_never_decoded_at_once(tmp_path, storage):
    rows = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), [LONG]).dictionary_decode()
    table = pa.table({"x": pa.chunked_array([rows] * 30)})
    pq.write_table(table, tmp_path / "a", store_schema=False, compression="zstd", **STORAGE[storage])
    file, before = RawFile(DataFile(str(tmp_path / "a")), FileFormat(), ["x"]), pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in file.raw_rows([BAG], Quarantine())]
    assert max(held) < table.nbytes / 3


def test_short_rows_that_are_read_in_steps_take_long_steps(tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(parquet, "row_bytes", lambda table: steps.append(len(table)) or row_bytes(table))
    pq.write_table(pa.table({"x": ["a"] * 20_000}), tmp_path / "a", **STORAGE["delta"])
    assert list(map(len, batches(tmp_path / "a", [ID]))) == [20_000]
    assert max(steps) == parquet.MAX_STEP_ROWS


def test_sparse_json_comes_in_batches_of_few_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_BATCH_CELLS", 1000)
    (tmp_path / "a").write_text("".join(f'{{"c{n % 50}": 1}}\n' for n in range(110)))
    columns = [Column(name=f"c{n}", role="dense") for n in range(50)]
    assert list(map(len, batches(tmp_path / "a", columns))) == [20] * 5 + [10]


@pytest.mark.parametrize("column", [ID, BAG])
def test_long_ids_make_partitions_shorter_however_the_rows_arrive(monkeypatch, column):
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 85_000)
    table = read_rows({"x": [LONG] * 35}, [column])
    for pieces in ([table], [table[:3], table[3:24], table[24:]]):
        assert list(map(len, partitions.regroup(pieces))) == [10, 10, 10, 5]


def test_inits_sample_of_long_rows_is_small_and_spread_over_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MAX_BYTES", 400_000)
    for module in (columnar, parquet):
        monkeypatch.setattr(module, "MAX_BATCH_BYTES", 800_000)
    pq.write_table(pa.table({"x": [LONG] * 1000, "y": range(1000)}), tmp_path / "a")
    rows = sample.draw_sample([DataFile(str(tmp_path / "a"))], FileFormat(), "y").columns["y"]
    assert len(rows) == 50
    assert np.mean(rows) == pytest.approx(500, abs=120)


@pytest.mark.parametrize(
    ("start", "line"),
    [
        (b"x,y\n", line)
        for line in (b"\n", b"\r\n", b",\n", b" \t\n", b'"",""\n', b"x,y\n", b" " * 50_000 + b"\n")
    ]
    + [(b'{"x": 1}\n', line) for line in (b"\n", b" " * 50_000 + b"\n")],
    ids=lambda value: repr(value[:6]),
)
def test_a_file_that_expands_to_nothing_is_refused_before_its_end(tmp_path, monkeypatch, start, line):
    monkeypatch.setattr(text, "MAX_EMPTY_LINES", 1000)
    monkeypatch.setattr(text, "MAX_EMPTY_BYTES", 100_000)
    monkeypatch.setattr(text.read_lines, "__defaults__", (1 << 16, None, 0, None))
    (tmp_path / "a.gz").write_bytes(gzip.compress(start + line * (2_000_000 // len(line))) + b"damaged")
    with pytest.raises(InputError, match=r"a\.gz is almost empty.*Remove those lines"):
        batches(tmp_path / "a.gz", [ID])


def test_a_spreadsheet_may_end_in_a_million_empty_rows(tmp_path):
    (tmp_path / "a").write_bytes(b"x,y\n7,1\n" + b",\n" * (1 << 20))
    assert list(map(len, batches(tmp_path / "a", [ID]))) == [1]


@pytest.mark.parametrize("start", [b"x,y\n", b'{"x": 1, "y": 1}\n'])
def test_init_gives_up_on_a_file_of_malformed_rows_before_its_end(tmp_path, monkeypatch, start):
    monkeypatch.setattr(sample, "MAX_MALFORMED", 100)
    monkeypatch.setattr(json_lines, "MAX_BAD_ROWS_FOR_NAMES", 100)
    (tmp_path / "a").write_bytes(start + b"?\n" * 1000)
    with pytest.raises(InputError, match=r"row [12]: .*(1 cell,|not a JSON object)"):
        sample.draw_sample([DataFile(str(tmp_path / "a"))], FileFormat(), "y")


@pytest.mark.parametrize("path", ["広" * 100, "広" * 100 + "/*.csv", "a/" * 3000])
def test_a_path_too_long_for_the_file_system_is_bad_input(tmp_path, path):
    with pytest.raises(InputError, match="longer than the file system allows"):
        find_files(path, tmp_path)
