"""Side tables, such as users or items, whose columns are joined to the logs' rows by key."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.config.data import JoinConfig
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.storage.dictionaries import compact, positions, whole
from ctrflow.data.storage.keyed_table import ABSENT, KEY, KeyedTable, write_keyed_table
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import OF_EVERY_ROW, Column, Role, fold
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError, quote
from ctrflow.records import Record

SIDE_TABLES = "side-tables"  # the subfolder that holds them, in the split stage and in a bundle


class SideTable(Record):
    """One planned join: a side table's key, and the columns that are taken from it."""

    number: int  # its index in data.join
    key: Column  # in the logs, or in an earlier side table
    columns: tuple[Column, ...]  # the columns that the table gives
    bundle: bool  # whether the bundle carries the table

    def stem(self, folder: Path) -> Path:
        """Returns the path of the stored table under `folder`, without a suffix."""
        return folder / SIDE_TABLES / f"{self.number}{'-groups' if self.key.role == 'group' else ''}"


class SideFiles(NamedTuple):
    """One entry of data.join, with the raw files that it names."""

    config: JoinConfig
    files: tuple[DataFile, ...]

    def open(self, file: DataFile, columns: Sequence[Column]) -> RawFile:
        """Opens one of the files, to read its key and these columns."""
        return RawFile(file, self.config, [self.key_name, *(column.name for column in columns)])

    @property
    def key_name(self) -> str:
        """The name of the key column in the side table's own files."""
        return self.config.table_key or self.config.key


def plan_joins(
    sides: Sequence[SideFiles], columns: Sequence[Column], nulls: tuple[str, ...]
) -> list[SideTable]:
    """Returns which of `columns` each side table gives. A table that gives none is left out.

    Groups are joined apart from features, so that no bundle carries them or asks for their keys.
    """
    features = [column for column in columns if column.role not in (*OF_EVERY_ROW, "group")]
    groups = [column for column in columns if column.role == "group"]
    return [*_plan(sides, features, "categorical", nulls), *_plan(sides, groups, "group", nulls)]


def _plan(
    sides: Sequence[SideFiles], columns: Sequence[Column], key_role: Role, nulls: tuple[str, ...]
) -> list[SideTable]:
    tables: list[SideTable] = []
    for number, side in reversed(list(enumerate(sides))):  # a table's key may come from an earlier one
        keys = {fold(side.key_name), fold(side.config.key)}
        wanted = [column for column in own_columns(columns, tables) if fold(column.name) not in keys]
        if not wanted:
            continue
        if (take := side.config.take) is None:
            taken = side.open(side.files[0], wanted).present(wanted)
        else:
            taken = [column for column in wanted if column.name in take]
        if taken:
            key = Column(name=side.config.key, role=key_role, nulls=nulls)
            is_carried = side.config.bundle and key_role != "group"
            tables.insert(0, SideTable(number=number, key=key, columns=tuple(taken), bundle=is_carried))
    return tables


def own_columns(columns: Sequence[Column], tables: Sequence[SideTable]) -> list[Column]:
    """Returns the columns that rows must hold themselves, for `tables` to complete them to `columns`."""
    for table in reversed(tables):
        if any(column in table.columns for column in columns):
            columns = [*(column for column in columns if column not in table.columns), table.key]
    return list(dict.fromkeys(columns))


def refuse_overlap(log: RawFile, table: SideTable, side: SideFiles) -> None:
    """Raises InputError if a log and a side table both have a column, and `take` does not settle it."""
    if side.config.take is None and (both := log.present(table.columns)):
        raise InputError(
            f"{quote(both[0].name)} is a column of both {log.file} and {side.files[0]}. "
            "List the columns that the side table gives under its key take."
        )


def store(table: SideTable, side: SideFiles, folder: Path, quarantine: Quarantine) -> None:
    """Checks a side table's raw files, and writes them under `folder` as a keyed table.

    A row whose key is empty, or repeats with other values, goes to `quarantine`.
    """
    key = table.key.model_copy(update={"name": side.key_name})
    columns = [key, *table.columns]
    batches = [
        (file, rows) for file in side.files for rows in side.open(file, columns).read(columns, quarantine)
    ]
    if not batches:
        raise InputError(f"The side table {side.config.path} has no rows.")
    rows = compact(pa.concat_tables([rows.table for _, rows in batches]))
    keys, hashes = whole(rows[key.key]), row_hashes(rows, table.columns)
    _, firsts, kinds = np.unique(positions(keys), return_index=True, return_inverse=True)
    has_key = keys.is_valid().to_numpy(zero_copy_only=False)
    ends = np.cumsum([len(rows.numbers) for _, rows in batches])

    def place(position: int) -> tuple[str, int]:
        batch = int(np.searchsorted(ends, position, "right"))
        return str(batches[batch][0]), int(batches[batch][1].numbers[position - ends[batch]])

    for position in np.flatnonzero(~has_key | (hashes != hashes[firsts[kinds]])):
        file, row = place(firsts[kinds[position]])
        error = InputError("the key is empty.", "Fill it, or remove the row.")
        if has_key[position]:
            cause = f"{quote(keys[position])} is also the key of {file}, row {row}, with other values."
            error = InputError(cause, "Keep one.")
        raw = {column.name: rows[column.key][position].as_py() for column in columns}
        quarantine.add(error.at(*place(position), key.name), raw)

    kept = rows.take(np.sort(firsts[has_key[firsts]]))
    # One more row, of nulls and empty bags, stands for a key that is not there.
    blank = pa.table({column.key: type_of(column).read_many(column, [None]) for column in columns})
    kept = compact(pa.concat_tables([kept, blank]))
    table.stem(folder).parent.mkdir(exist_ok=True)
    texts = kept[key.key].cast(pa.string()).fill_null("")
    write_keyed_table(table.stem(folder), kept.drop_columns(key.key).append_column(KEY, texts))


class Join:
    """A stored side table, opened for look-ups."""

    def __init__(self, table: SideTable, folder: Path) -> None:
        self.key, self.columns, self._keyed_table = table.key, table.columns, KeyedTable(table.stem(folder))
        self._columns = {column.key: whole(self._keyed_table.table[column.key]) for column in table.columns}
        self._blank = len(self._keyed_table.table) - 1

    def find(self, rows: pa.Table) -> np.ndarray:
        """Returns the side table's row for each of `rows`, or ABSENT."""
        keys = whole(rows[self.key.key])
        return np.append(self._keyed_table.find(keys.dictionary), ABSENT)[positions(keys)]

    def complete(self, rows: pa.Table) -> pa.Table:
        """Returns `rows` with the side table's columns. A row's own value wins, unless it is null."""
        found = self.find(rows)
        found[found == ABSENT] = self._blank
        joined = compact(pa.table({key: cells.take(found) for key, cells in self._columns.items()}))
        for column in self.columns:
            cells = whole(joined[key := column.key])
            if key in rows.column_names:
                own, rows = whole(rows[key]), rows.drop_columns(key)
                picks = np.arange(len(own)) + len(own) * type_of(column).is_missing(own)
                cells = whole(pa.chunked_array([own, cells])).take(picks)
            rows = rows.append_column(key, cells)
        return rows

    def look_up(self, keys: list[str | None]) -> list[Any]:
        """Returns the values of each column for these checked keys: Python lists, but an Arrow array for
        vectors.
        """
        found = self._keyed_table.find(pa.array([key or "" for key in keys], pa.large_string()))
        rows = pa.array(np.where(found == ABSENT, self._blank, found))
        return [_values(cells.take(rows)) for cells in self._columns.values()]


def _values(cells: pa.Array) -> Any:
    """Dictionaries are decoded first, since Arrow is slow to make Python values from them."""
    if pa.types.is_fixed_size_list(cells.type):
        return cells
    if pa.types.is_list(cells.type):
        return pa.ListArray.from_arrays(cells.offsets, cells.values.dictionary_decode()).to_pylist()
    return (cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells).to_pylist()
