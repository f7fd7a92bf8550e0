"""Delta Lake and Iceberg tables give the live rows of their newest version."""

import importlib.util
import json
import struct
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyroaring import BitMap

from ctrflow import InputError
from ctrflow.config.data import FileFormat
from ctrflow.config.location import Location
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.locations import NoFiles, find_data
from ctrflow.data.values.columns import Column
from tests.tables import Delta, Iceberg, new_table

ROWS = pa.table({"row": range(10), "user": [{"city": f"c{n % 2}"} for n in range(10)], "clicked": [0, 1] * 5})
Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def read(location, folder, *names):
    columns = [Column(name=name, role="group") for name in names or ["row"]]
    files = (RawFile(file, FileFormat(), names) for file in find_data(Location(**location), folder))
    rows = [
        tuple(row.values()) for file in files for table, _ in file.read(columns) for row in table.to_pylist()
    ]
    return rows if names else [int(row) for (row,) in rows]


def commit(table, *actions):
    """Writes the next version by hand, as another engine would."""
    text = "".join(json.dumps(action) + "\n" for action in actions)
    (table.path / "_delta_log" / f"{table.version() + 1:020}.json").write_text(text)


def action(table, kind, version=0):
    lines = (table.path / "_delta_log" / f"{version:020}.json").read_text().splitlines()
    return next(found[kind] for found in map(json.loads, lines) if kind in found)


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_only_live_rows_are_read_in_the_order_of_their_commits(kind, tmp_path, monkeypatch, request):
    table = new_table(kind, tmp_path, monkeypatch, request)
    for row in range(10):
        table.append(ROWS[row : row + 1])
    assert read(table.location, tmp_path) == list(range(10))
    table.compact()
    table.delete([2, 3])
    table.flip([4])
    found = sorted(read(table.location, tmp_path, "row", "user.city", "clicked"))
    assert (len(found), found[1:3]) == (8, [("1", "c1", "1"), ("4", "c0", "1")])
    table.delete(range(10))
    with pytest.raises(NoFiles, match="has no rows"):
        read(table.location, tmp_path)


def test_deltas_partition_columns_and_columns_that_were_added(tmp_path):
    keys = ["a b%2:c", None, "é/="]
    rows = pa.table({"row": [0, 1, 2], "key": keys, "day": [date(2024, 1, 31)] * 3})
    table = Delta(tmp_path, "my logs")
    table.append(rows, partition_by=["key", "day"])
    table.append(rows[:1].append_column("later", [["x"]]), schema_mode="merge")
    assert sorted(read(table.location, tmp_path, "key", "day", "later"), key=str) == sorted(
        [*((key, "2024-01-31", None) for key in keys), (keys[0], "2024-01-31", "x")], key=str
    )


def test_deltas_files_may_spell_a_column_in_another_case(tmp_path):
    (table := Delta(tmp_path)).append(ROWS)
    metadata = action(table, "metaData")
    metadata["schemaString"] = metadata["schemaString"].replace('"name":"row"', '"name":"ROW"')
    commit(table, {"metaData": metadata})
    assert read(table.location, tmp_path) == list(range(10))


def test_deltas_column_mapping(tmp_path):
    table = Delta(tmp_path)
    table.append(ROWS, partition_by=["clicked"], configuration={"delta.columnMapping.mode": "name"})
    metadata = action(table, "metaData")
    metadata["schemaString"] = metadata["schemaString"].replace('"name":"city"', '"name":"town"')
    commit(table, {"metaData": metadata})
    assert sorted(read(table.location, tmp_path, "row", "user.town", "clicked"))[:2] == [
        ("0", "c0", "0"),
        ("1", "c1", "1"),
    ]


def test_deltas_deletion_vectors(tmp_path, monkeypatch):
    monkeypatch.setattr("ctrflow.data.readers.parquet.batch_rows", lambda _: 3)
    table = Delta(tmp_path, "my logs")
    rows = ROWS.append_column("key", [["a b"] * 10])
    table.append(rows, partition_by=["key"], configuration={"delta.enableDeletionVectors": "true"})
    (before,) = find_data(Location(**table.location), tmp_path)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + BitMap([1, 4, 5]).serialize()
    words = struct.iter_unpack(">I", bitmap + bytes(-len(bitmap) % 4))
    text = "".join(Z85[word // 85**power % 85] for (word,) in words for power in range(4, -1, -1))
    vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(bitmap), "cardinality": 3}
    add = action(table, "add")
    commit(
        table,
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": vector}},
    )
    assert read(table.location, tmp_path) == [0, 2, 3, 6, 7, 8, 9]
    assert find_data(Location(**table.location), tmp_path)[0].digest() != before.digest()


@pytest.mark.parametrize("feature", ["madeUpFeature", "catalogManaged"])
def test_a_delta_feature_that_is_not_honoured_is_refused(tmp_path, feature):
    (table := Delta(tmp_path)).append(ROWS)
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(InputError, match=r"logs.*cannot be read"):
        read(table.location, tmp_path)


def test_a_damaged_delta_table_is_named(tmp_path):
    (table := Delta(tmp_path)).append(ROWS)
    next(table.path.glob("*.parquet")).unlink()
    with pytest.raises(InputError, match=r"logs/part-.*No such file"):
        read(table.location, tmp_path)
    (table.path / "_delta_log" / f"{1:020}.json").write_text("not JSON")
    with pytest.raises(InputError, match=r"The Delta Lake table .*logs cannot be read"):
        read(table.location, tmp_path)


def test_icebergs_renamed_and_added_columns(tmp_path, monkeypatch):
    from pyiceberg.types import StringType

    (table := Iceberg(tmp_path, monkeypatch)).append(ROWS)
    with table.table.update_schema() as schema:
        schema.rename_column("clicked", "y").add_column("later", StringType())
    assert read(table.location, tmp_path, "y", "later")[:2] == [("0", None), ("1", None)]
    assert read(table.location, tmp_path, "later") == [(None,)] * 10


def add_delete_file(table, content, rows):
    """Commits a delete file, which pyiceberg reads but does not write."""
    from pyiceberg import manifest
    from pyiceberg.table.update import snapshot

    (task,) = table.scan().plan_files()
    pq.write_table(
        rows(task.file.file_path), path := f"{table.location()}/deletes.parquet".removeprefix("file://")
    )
    deletes = manifest.DataFile.from_args(
        content=content,
        file_path=path,
        file_format=manifest.FileFormat.PARQUET,
        partition=task.file.partition,
        record_count=2,
        file_size_in_bytes=1,
    )
    with table.transaction() as transaction, pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest.ManifestWriterV2, "content", lambda _: manifest.ManifestContent.DELETES)
        patch.setattr(snapshot.SnapshotSummaryCollector, "add_file", lambda *_, **__: None)
        with transaction.update_snapshot().fast_append() as append:
            append.append_data_file(deletes)


def test_icebergs_position_deletes_are_honoured_and_equality_deletes_refused(tmp_path, monkeypatch):
    from pyiceberg.manifest import DataFileContent

    (table := Iceberg(tmp_path, monkeypatch)).append(ROWS)
    (before,) = find_data(Location(**table.location), tmp_path)
    positions = DataFileContent.POSITION_DELETES
    add_delete_file(table.table, positions, lambda path: pa.table({"file_path": [path] * 2, "pos": [1, 8]}))
    assert read(table.location, tmp_path) == [0, 2, 3, 4, 5, 6, 7, 9]
    assert find_data(Location(**table.location), tmp_path)[0].digest() != before.digest()
    add_delete_file(table.table, DataFileContent.EQUALITY_DELETES, lambda _: pa.table({"row": [2, 3]}))
    with pytest.raises(InputError, match=r"lake\.web\.logs cannot be read.*equality deletes"):
        read(table.location, tmp_path)


def test_a_catalogs_wrong_password_is_no_outage(postgres, tmp_path, monkeypatch):
    address = postgres.rpartition("@")[2]
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", f"postgresql+psycopg://ctrflow:wrong@{address}")
    with pytest.raises(InputError, match="authentication failed"):
        read({"iceberg": {"catalog": "lake", "table": "web.logs"}}, tmp_path)


def test_an_iceberg_table_or_catalog_that_is_missing(tmp_path, monkeypatch):
    table = Iceberg(tmp_path, monkeypatch)
    with pytest.raises(InputError, match=r"lake\.web\.logs cannot be read: Table does not exist"):
        read(table.location, tmp_path)
    with pytest.raises(InputError, match="PYICEBERG_CATALOG__POND__URI"):
        read({"iceberg": {"catalog": "pond", "table": "web.logs"}}, tmp_path)


@pytest.mark.parametrize(
    ("location", "extra"),
    [
        ({"path": "logs"}, "delta"),
        ({"iceberg": {"catalog": "lake", "table": "web.logs"}}, "iceberg"),
        ({"sql": {"url": "sqlite:///logs.db", "query": "select 1"}}, "sql"),
    ],
)
def test_without_its_extra_the_message_names_it(tmp_path, monkeypatch, location, extra):
    (tmp_path / "logs/_delta_log").mkdir(parents=True)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=rf"pip install 'ctrflow\[{extra}\]'"):
        read(location, tmp_path)
