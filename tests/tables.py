"""Real tables in a lake or a database, which all take the same changes. The column `row` names a row."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from tests.processes import free_port, program, wait_for

PASSWORD = "p@ss/w:rd of the test"


class Delta:
    def __init__(self, folder, name="logs"):
        self.path = folder / name
        self.location = {"path": name}

    @property
    def table(self):
        from deltalake import DeltaTable

        return DeltaTable(self.path)

    def append(self, rows, **options):
        from deltalake import write_deltalake

        write_deltalake(self.path, rows, mode="append", **options)

    def compact(self):
        self.table.optimize.compact()

    def delete(self, rows):
        self.table.delete(f'"row" in ({", ".join(map(str, rows))})')

    def flip(self, rows):
        self.table.update({"clicked": "1 - clicked"}, predicate=f'"row" in ({", ".join(map(str, rows))})')

    def version(self):
        return self.table.version()


class Iceberg:
    def __init__(self, folder, monkeypatch):
        from pyiceberg.catalog import load_catalog

        settings = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}/lake"}
        for key, value in settings.items():
            monkeypatch.setenv(f"PYICEBERG_CATALOG__LAKE__{key.upper()}", value)
        self.catalog = load_catalog("lake", **settings)
        self.catalog.create_namespace("web")
        self.location = {"iceberg": {"catalog": "lake", "table": "web.logs"}}

    @property
    def table(self):
        return self.catalog.load_table("web.logs")

    def append(self, rows):
        self.catalog.create_table_if_not_exists("web.logs", rows.schema).append(rows)

    def compact(self):
        self.table.overwrite(self.table.scan().to_arrow())

    def delete(self, rows):
        self.table.delete(f"row in ({', '.join(map(str, rows))})")

    def flip(self, rows):
        old = self.table.scan(chosen := f"row in ({', '.join(map(str, rows))})").to_arrow()
        new = old.set_column(old.column_names.index("clicked"), "clicked", pc.subtract(1, old["clicked"]))
        self.table.overwrite(new, chosen)

    def version(self):
        return self.table.current_snapshot().snapshot_id


class Database:
    def __init__(self, url, monkeypatch):
        monkeypatch.setenv("WAREHOUSE_URL", url)
        self.engine = sa.create_engine(
            url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool
        )
        self.location = {"sql": {"url": "${WAREHOUSE_URL}", "query": "select * from logs"}}
        self.run("drop table if exists logs")

    def run(self, statement):
        with self.engine.begin() as connection:
            connection.exec_driver_sql(statement)

    def append(self, rows):
        kinds = {pa.int64(): sa.BigInteger, pa.float64(): sa.Double, pa.string(): sa.Text}
        table = sa.Table("logs", sa.MetaData(), *(sa.Column(f.name, kinds[f.type]) for f in rows.schema))
        with self.engine.begin() as connection:
            table.create(connection, checkfirst=True)
            connection.execute(table.insert(), rows.to_pylist())

    def compact(self):
        """Writes the rows again in another order."""
        self.run('create table sorted as select * from logs order by "row" desc')
        self.run("drop table logs")
        self.run("alter table sorted rename to logs")

    def delete(self, rows):
        self.run(f'delete from logs where "row" in ({", ".join(map(str, rows))})')

    def flip(self, rows):
        self.run(f'update logs set clicked = 1 - clicked where "row" in ({", ".join(map(str, rows))})')


def new_table(kind, folder, monkeypatch, request):
    if kind in ("delta", "iceberg"):
        return Delta(folder) if kind == "delta" else Iceberg(folder, monkeypatch)
    url = f"sqlite:///{folder}/logs.db" if kind == "sqlite" else request.getfixturevalue("postgres")
    return Database(url, monkeypatch)


@contextmanager
def postgres_server(password, port):
    """PostgreSQL on loopback, with the user ctrflow. It refuses to run as root, or in pytest's folders."""
    initdb, postgres, is_ready = map(program, ("initdb", "postgres", "pg_isready"))
    with tempfile.TemporaryDirectory() as folder:
        options = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}
        Path(folder, "password").write_text(password)
        if options:
            shutil.chown(folder, "nobody")
        setup = f"-D {folder}/db -U ctrflow -A scram-sha-256 --pwfile {folder}/password -E UTF8 -N"
        subprocess.run([initdb, *setup.split()], check=True, capture_output=True, **options)
        address = ["-h", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(
            [postgres, "-D", f"{folder}/db", "-k", folder, "-F", *address], **options
        ) as server:
            try:
                wait_for(lambda: not subprocess.run([is_ready, "-q", *address]).returncode)
                yield
            finally:
                server.send_signal(signal.SIGQUIT)


@contextmanager
def warehouse():
    """Yields the URL of a new PostgreSQL database."""
    with postgres_server(PASSWORD, port := free_port()):
        url = sa.URL.create("postgresql", "ctrflow", PASSWORD, "127.0.0.1", port, "postgres")
        yield url.render_as_string(hide_password=False)
