"""Reading a source's logs with their side tables joined."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ctrflow.data.side_tables import Join, SideTable, store
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.storage.keyed_table import ABSENT
from ctrflow.data.values.checking import CheckedRows
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.environment import home


@contextmanager
def stored_joins(
    source: Source, tables: Sequence[SideTable], quarantine: Quarantine, folder: Path | None = None
) -> Iterator[list[Join]]:
    """Checks and stores the side tables, and opens them. Without a `folder`, they last only for the block."""
    with ExitStack() as stack:
        if tables and not folder:
            home().mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home(), prefix=".joins-")))
        joins = []
        for table in tables:
            assert folder
            store(table, source.sides[table.number], folder, quarantine)
            joins.append(Join(table, folder))
        yield joins


def joined_rows(
    source: Source,
    columns: Sequence[Column],
    quarantine: Quarantine,
    folder: Path | None = None,
) -> Iterator[tuple[DataFile, CheckedRows]]:
    """Yields the logs' checked rows in order, with `columns` from the logs or from the side tables.

    The labels of `data.events` are left out, and copies are not. If a `folder` is given, the stored side
    tables stay in it.
    """
    tables = source.plan_joins(columns)
    with stored_joins(source, tables, quarantine, folder) as joins:
        yield from with_joins(source, columns, tables, joins, quarantine)


def with_joins(
    source: Source,
    columns: Sequence[Column],
    tables: Sequence[SideTable],
    joins: Sequence[Join],
    quarantine: Quarantine,
    matched: Counter[SideTable] | None = None,
) -> Iterator[tuple[DataFile, CheckedRows]]:
    """Yields `joined_rows` for tables that are stored. `matched` counts the rows that find a row of each."""
    for file, (rows, numbers) in source.read_logs(columns, tables, quarantine):
        for table, join in zip(tables, joins, strict=True):
            if matched is not None:
                matched[table] += int((join.find(rows) != ABSENT).sum())
            rows = join.complete(rows)
        yield file, CheckedRows(rows, numbers)
