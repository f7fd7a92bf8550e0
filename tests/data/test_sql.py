"""Rows from SQLite and from a real PostgreSQL."""

import traceback
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from ctrflow import InputError
from ctrflow.config.data import FileFormat
from ctrflow.config.loading import load_config
from ctrflow.config.location import SqlConfig
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.tables import query
from ctrflow.data.sources.tables.query import QueryResult
from ctrflow.data.values.columns import Column
from ctrflow.errors import TransientError
from tests.processes import free_port
from tests.tables import PASSWORD, Database, new_table

NOON = datetime(2024, 1, 31, 12, tzinfo=UTC).timestamp()


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path, monkeypatch):
    return new_table(request.param, tmp_path, monkeypatch, request)


def result(folder, text="select * from logs", url="${WAREHOUSE_URL}"):
    return QueryResult.of(SqlConfig(url=url, query=text, lookback="1h"), folder)


def read(part, **roles):
    columns = [Column(name=name, role=role) for name, role in roles.items()]
    batches = RawFile(part, FileFormat(), list(roles)).read(columns)
    return [tuple(row.values()) for table, _ in batches for row in table.to_pylist()]


def test_the_query_is_run_as_it_is_written(database, tmp_path):
    database.run("create table logs (id text)")
    database.run("insert into logs values ('a:b'), (':since'), ('${HOME}'), ('c')")
    text = (
        "with t as (select * from logs) select id from t where id like '%:%' or id = '${HOME}' -- a note\n;"
    )
    assert read(result(tmp_path, text), id="categorical") == [("a:b",), (":since",), ("${HOME}",)]
    assert read(result(tmp_path, "select id from logs where id = ':since'; "), ID="group") == [(":since",)]


def test_rows_stay_as_they_were_once_they_have_a_digest(database, tmp_path, monkeypatch):
    monkeypatch.setattr(query, "BATCH_CELLS", 2)
    database.run("create table logs (n integer)")
    database.run("insert into logs values (null), (null), (1), (2), (3)")
    digest = (part := result(tmp_path)).digest()
    assert result(tmp_path).digest() == digest
    database.run("delete from logs where n = 2")
    assert read(part, n="dense") == read(part, n="dense") == [(None,), (None,), (1,), (2,), (3,)]
    assert result(tmp_path).digest() != digest


def test_sqlites_mixed_types_keep_their_values_and_a_bad_one_has_its_row(tmp_path, monkeypatch):
    database = Database(f"sqlite:///{tmp_path}/logs.db", monkeypatch)
    database.run("create table logs (id)")
    database.run("insert into logs values (9007199254740993), (1.5), ('a'), (null)")
    part = result(tmp_path, url="sqlite:///logs.db")
    assert read(part, id="categorical") == [("9007199254740993",), ("1.5",), ("a",), (None,)]
    with pytest.raises(
        InputError, match=r'the query "select \* from logs", row 3, column id: "a" is not a number'
    ):
        read(part, id="dense")
    with pytest.raises(InputError, match=r"no SQLite file is at .*other\.db"):
        read(result(tmp_path, url="sqlite:///other.db"), id="dense")
    assert not (tmp_path / "other.db").exists()


def test_postgresqls_types(postgres, tmp_path, monkeypatch):
    monkeypatch.setenv("WAREHOUSE_URL", postgres)
    uuid = "0b0e8f3c-8f0a-4c56-9d3e-5a1d2c3b4a59"
    text = f"""select 1.10::numeric a, 'NaN'::numeric b, '{uuid}'::uuid c, true d, array[1, null, 2] e,
        '["x", 3]'::jsonb f, '2024-01-31 13:00+01'::timestamptz g, 18446744073709551617::numeric h,
        '{{"unused": 1}}'::jsonb i, '1 day'::interval j, '127.0.0.1'::inet k"""
    roles = {"a": "dense", "b": "dense", "c": "group", "d": "label", "e": "multi_hot", "f": "multi_hot"}
    assert read(result(tmp_path, text), **roles, g="time", h="group", k="group") == [
        (1.1, None, uuid, 1, ["1", "2"], ["x", "3"], NOON, "18446744073709551617", "127.0.0.1")
    ]


@pytest.mark.parametrize(
    ("kind", "values", "time_format", "left_out"),
    [
        ("bigint", [int(NOON) - 3601, int(NOON) - 3600], None, 1),
        ("bigint", [int(NOON - 3601) * 1000, int(NOON - 3600) * 1000], None, 1),
        ("bigint", [int(NOON - 3601) * 10**9, int(NOON - 3600) * 10**9], "ns", 1),
        ("bigint", [2024013110, 2024013111], "%Y%m%d%H", 1),
        ("timestamp", ["2024-01-29 10:59:59", "2024-01-31 11:00:00"], None, 1),
        ("timestamptz", ["2024-01-29 10:59:59+00", "2024-01-30 23:00:00-12"], None, 1),
        ("date", ["2024-01-29", "2024-01-31"], None, 1),
        ("text", ["2024-01-29T10:59:59Z", "2024-01-30T23:00:00-12:00"], None, 1),
        ("text", ["31/12/2023", "01/02/2024"], "%d/%m/%Y", 0),
        ("text", ["999999999", str(int(NOON))], None, 0),
    ],
)
def test_a_time_is_bound_in_the_columns_own_form(database, tmp_path, kind, values, time_format, left_out):
    database.run(f'create table logs (n integer, "Shown: ""At""" {kind})')
    database.run(f"insert into logs values (0, {values[0]!r}), (1, {values[1]!r})")
    time = Column(name='shown: "at"', role="time", time_format=time_format)
    sent = []

    def note(connection, cursor, statement, parameters, *_):
        sent.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        assert read(result(tmp_path).after(time, NOON), n="dense") == [(0,), (1,)][left_out:]
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    assert not any(character.isdigit() for character in sent[-1])


def test_sqlites_times_may_change_from_text_to_numbers(tmp_path, monkeypatch):
    database = Database(f"sqlite:///{tmp_path}/logs.db", monkeypatch)
    database.run("create table logs (n, t)")
    database.run(f"insert into logs values (0, '2024-01-01'), (1, '2024-01-31'), (2, {int(NOON)})")
    assert read(result(tmp_path).after(Column(name="t", role="time"), NOON), n="dense") == [(1,), (2,)]


def test_a_query_cannot_write(postgres, tmp_path, monkeypatch):
    Database(postgres, monkeypatch).run("create sequence if not exists counter")
    with pytest.raises(InputError, match="read-only"):
        read(result(tmp_path, "select nextval('counter') n"), n="dense")


def test_a_bad_query_is_bad_input(database, tmp_path):
    with pytest.raises(InputError, match=r"The SQL query failed: .*lgos"):
        read(result(tmp_path, "select * from lgos"), n="dense")


def test_no_error_shows_the_password(postgres, tmp_path, monkeypatch):
    port = sa.make_url(postgres).port
    monkeypatch.setenv("PASSWORD", PASSWORD)
    url = f"postgresql://ctrflow:${{PASSWORD}}@127.0.0.1:{port}/postgres"
    assert read(result(tmp_path, "select 1 n", url), n="dense") == [(1,)]
    url = f"postgresql://ctrflow@127.0.0.1:{port}/postgres?password=${{PASSWORD}}"
    assert read(result(tmp_path, "select 1 n", url), n="dense") == [(1,)]
    secret = "hunter" + "2"
    for url, kind, message in (
        (f"postgresql://ctrflow:{secret}@127.0.0.1:{port}/postgres", InputError, "authentication failed"),
        (f"postgresql://ctrflow:{secret}@127.0.0.1:{free_port()}/postgres", TransientError, "refused"),
        (f"postgresql://ctrflow:a@{secret}@127.0.0.1:{port}/postgres", InputError, "%40"),
        (f"postgresql://ctrflow:a@127.0.0.1/{secret}@127.0.0.1:{port}/postgres", InputError, "%40"),
        (f"ctrflow:{secret}", InputError, "is not a URL"),
        (f"nodb://ctrflow:{secret}@127.0.0.1/logs", InputError, "driver for nodb"),
        ("", InputError, "variable WAREHOUSE_URL, which is not set"),
    ):
        monkeypatch.setenv("WAREHOUSE_URL", url)
        with pytest.raises(kind, match=message) as caught:
            read(result(tmp_path), n="dense")
        assert secret not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("sql: {url: 'postgresql://me:hunter2@db/logs', query: q}", "data.sql.url: this holds a secret"),
        ("sql: {url: 'postgresql://me@srv:hunter2@db/logs', query: q}", "this holds a secret"),
        ("sql: {url: 'postgresql://db/logs?password=hunter2', query: q}", "this holds a secret"),
        ("sql: {url: '${URL}', query: q}, path: logs", "exactly one of path, iceberg and sql"),
        ("time: t", "exactly one of path, iceberg and sql"),
    ],
)
def test_a_config_names_one_place_and_no_secret(tmp_path, data, message):
    (path := tmp_path / "a.yaml").write_text(f"name: a\ndata: {{label: y, {data}}}\nfeatures: {{dense: [x]}}")
    with pytest.raises(InputError, match=message) as caught:
        load_config(path)
    assert "hunter2" not in str(caught.value)
