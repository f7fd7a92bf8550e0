"""Side tables, such as users or items, whose columns are joined to the logs' rows by key.

In a table with a time column, a key may have several *versions*, and a row gets the newest one up to its own
time. Such a table is stored as each key's newest version, which the hash table finds, and then the older
versions in order of key and time. Every stored table ends with a blank row, for a key that is not there.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.config.data import JoinConfig
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.notices import tell_once
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.storage.arrow_files import read_table
from ctrflow.data.storage.dictionaries import compact, positions, whole
from ctrflow.data.storage.keyed_table import ABSENT, KEY, KeyedTable, write_keyed_table
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import OF_EVERY_ROW, Column, Role, fold
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError, quote
from ctrflow.records import Record

SIDE_TABLES = "side-tables"  # the subfolder that holds them, in the split stage and in a bundle
# A stored table with versions has these columns too: each version's time in seconds, and for a newest
# version, the first row of its key's older versions and the row after their last.
_SINCE, _OLDER_START, _OLDER_STOP = "since", "older start", "older stop"


class SideTable(Record):
    """One planned join: a side table's key, and the columns that are taken from it."""

    number: int  # its index in data.join
    key: Column  # in the logs, or in an earlier side table
    columns: tuple[Column, ...]  # the columns that the table gives
    bundle: bool  # whether the bundle carries the table
    time: Column | None = None  # the logs' time column, if the table is joined as of each row's time

    def stem(self, folder: Path) -> Path:
        """Returns the path of the stored table under `folder`, without a suffix."""
        return folder / SIDE_TABLES / f"{self.number}{'-groups' if self.key.role == 'group' else ''}"


class SideFiles(NamedTuple):
    """One entry of data.join, with the raw files that it names."""

    config: JoinConfig
    files: tuple[DataFile, ...]
    log_time: Column | None  # the column of data.time

    def open(self, file: DataFile, columns: Sequence[Column]) -> RawFile:
        """Opens one of the files, to read its key and these columns."""
        return RawFile(file, self.config, [self.key_name, *(column.name for column in columns)])

    @property
    def key_name(self) -> str:
        """The name of the key column in the side table's own files."""
        return self.config.table_key or self.config.key

    def find_time(self) -> Column | None:
        """Returns the column of the versions' times, or None if the table has no versions.

        Unless the config names it, that is a column named as the logs' time, so that no table leaks the
        future by default.
        """
        config, log_time = self.config, self.log_time
        if not (log_time and config.as_of):
            return None
        time_format = config.time_format or log_time.time_format
        time = Column(name=config.time or log_time.name, role="time", time_format=time_format)
        if config.time:
            return time
        if fold(time.name) == fold(self.key_name) or not self.open(self.files[0], []).present([time]):
            return None
        tell_once(f"{config.origin} has the column {quote(time.name)}, so it is joined as of each row's time")
        return time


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
        time = side.log_time if side.find_time() else None
        if (take := side.config.take) is None:
            # A feature that is named as the logs' time means the row's own time, and not a version's.
            wanted = [column for column in wanted if not (time and fold(column.name) == fold(time.name))]
            taken = side.open(side.files[0], wanted).present(wanted)
        else:
            taken = [column for column in wanted if column.name in take]
        if taken:
            key = Column(name=side.config.key, role=key_role, nulls=nulls)
            is_carried = side.config.bundle and key_role != "group"
            tables.insert(
                0, SideTable(number=number, key=key, columns=tuple(taken), bundle=is_carried, time=time)
            )
    return tables


def own_columns(columns: Sequence[Column], tables: Sequence[SideTable]) -> list[Column]:
    """Returns the columns that rows must hold themselves, for `tables` to complete them to `columns`.

    Live features are left out, since they are computed.
    """
    columns = [column for column in columns if not column.live]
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

    A row whose key is empty, or repeats with other values at the same time, goes to `quarantine`.
    """
    key = table.key.model_copy(update={"name": side.key_name})
    time = side.find_time() if table.time else None
    columns = [key, *table.columns, *filter(None, [time])]
    batches = [
        (file, rows) for file in side.files for rows in side.open(file, columns).read(columns, quarantine)
    ]
    if not batches:
        raise InputError(f"The side table {side.config.origin} has no rows.")
    rows = compact(pa.concat_tables([rows.table for _, rows in batches]))
    keys, hashes = whole(rows[key.key]), row_hashes(rows, table.columns)
    versions = positions(keys)  # a number for each key, or for each key and time, which sorts by both
    if time:
        ranks = np.unique(rows[time.key].to_numpy(), return_inverse=True)[1]
        versions = versions.astype(np.int64) * len(rows) + ranks
    _, firsts, kinds = np.unique(versions, return_index=True, return_inverse=True)
    has_key = keys.is_valid().to_numpy(zero_copy_only=False)
    ends = np.cumsum([len(rows.numbers) for _, rows in batches])

    def place(position: int) -> tuple[str, int]:
        batch = int(np.searchsorted(ends, position, "right"))
        return str(batches[batch][0]), int(batches[batch][1].numbers[position - ends[batch]])

    for position in np.flatnonzero(~has_key | (hashes != hashes[firsts[kinds]])):
        file, row = place(firsts[kinds[position]])
        error = InputError("the key is empty.", "Fill it, or remove the row.")
        if has_key[position]:
            cause = f"{quote(keys[position])} is also the key of {file}, row {row}, with other values"
            error = InputError(f"{cause} at the same time." if time else f"{cause}.", _remedy(side, time))
        raw = {column.name: rows[column.key][position].as_py() for column in columns}
        quarantine.add(error.at(*place(position), key.name), raw)

    chosen, keyed_rows, version_columns = firsts[has_key[firsts]], None, dict[str, np.ndarray]()
    if time:
        chosen, keyed_rows, version_columns = _lay_out(chosen, positions(keys), rows[time.key].to_numpy())
    stored = [key, *table.columns]
    kept = rows.select([column.key for column in stored]).take(chosen if time else np.sort(chosen))
    # One more row, of nulls and empty bags, stands for a key that is not there.
    blank = pa.table({column.key: type_of(column).read_many(column, [None]) for column in stored})
    kept = compact(pa.concat_tables([kept, blank]))
    kept = kept.drop_columns(key.key).append_column(KEY, kept[key.key].cast(pa.string()).fill_null(""))
    for name, values in version_columns.items():
        kept = kept.append_column(name, pa.array(values))
    table.stem(folder).parent.mkdir(exist_ok=True)
    write_keyed_table(table.stem(folder), kept, keyed_rows)


def has_same_rows(table: SideTable, folder: Path, other: Path) -> bool:
    """Returns whether `store` has written the same rows under two folders, in whatever order."""

    def in_order(stem: Path) -> pa.Table:
        rows = read_table(stem.with_suffix(".arrow"))
        keys = {name: rows[name] for name in (KEY, _SINCE) if name in rows.column_names}
        values = {column.key: type_of(column).to_raw(rows[column.key]) for column in table.columns}
        return pa.table(keys | values).sort_by([(name, "ascending") for name in keys])

    return bool(in_order(table.stem(folder)).equals(in_order(table.stem(other))))


def _remedy(side: SideFiles, time: Column | None) -> str:
    """Returns what to do about a key that repeats with other values."""
    if time:
        return "Keep one."
    needs = "" if side.log_time else ", which needs data.time"
    return f"Keep one. If they are versions, set time in the table's data.join entry{needs}."


def _lay_out(
    rows: np.ndarray, keys: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, int, dict[str, np.ndarray]]:
    """Returns the rows in their stored order, the count of keys, and the columns that describe versions.

    `rows` index `keys` and `times`, in order of key and then time. The columns include the blank row.
    """
    is_newest = np.diff(keys[rows], append=-1) != 0
    newest = np.flatnonzero(is_newest)
    order, count = np.append(rows[is_newest], rows[~is_newest]), len(newest)
    edges = count + np.append(0, newest - np.arange(count))
    starts, stops = np.zeros((2, len(rows) + 1), np.int32)
    starts[:count], stops[:count] = edges[:-1], edges[1:]
    return order, count, {_SINCE: np.append(times[order], -np.inf), _OLDER_START: starts, _OLDER_STOP: stops}


class Join:
    """A stored side table, opened for look-ups."""

    def __init__(self, table: SideTable, folder: Path) -> None:
        self.key, self.columns, self._keyed_table = table.key, table.columns, KeyedTable(table.stem(folder))
        self.time, stored = table.time, self._keyed_table.table
        self._columns = {column.key: whole(stored[column.key]) for column in table.columns}
        self._blank = len(stored) - 1
        if self.time:
            self._since, self._older_start, self._older_stop = (
                whole(stored[name]).to_numpy() for name in (_SINCE, _OLDER_START, _OLDER_STOP)
            )

    def keys_at(self, time: float) -> pa.Array:
        """Returns the text of every key that has a row at this time, once each."""
        keys = whole(self._keyed_table.table[KEY])
        if not self.time:
            return keys[: self._blank]
        newest = np.arange(np.count_nonzero(self._older_stop))  # each key's newest version is stored first
        return keys.take(newest[self._as_of(newest, np.array([time])) != ABSENT])

    @property
    def last_change(self) -> float | None:
        """The time of the newest version, or None if no key has more than one."""
        has_versions = self.time and (self._older_stop > self._older_start).any()
        return float(self._since.max()) if has_versions else None

    def find(self, rows: pa.Table) -> np.ndarray:
        """Returns the side table's row for each of `rows`, or ABSENT. With a `time`, they must have that."""
        keys = whole(rows[self.key.key])
        found = np.append(self._keyed_table.find(keys.dictionary), ABSENT)[positions(keys)]
        return self._as_of(found, rows[self.time.key].to_numpy()) if self.time else found

    def _as_of(self, newest: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns the row of each key's version at each time, or ABSENT, given that of its newest version.

        Either array may have one value that stands for all.
        """
        is_earlier = times < self._since[newest]  # never for ABSENT, which reads the blank row
        found = np.broadcast_to(newest, is_earlier.shape).copy()
        if is_earlier.any():
            times, keys = np.broadcast_to(times, found.shape)[is_earlier], found[is_earlier]
            # A binary search, in all the keys' older versions at once, for the first that is too new.
            low, high = self._older_start[keys], self._older_stop[keys]
            while (is_open := low < high).any():
                middle = low + (high - low) // 2
                is_valid = is_open & (self._since[middle] <= times)
                low, high = np.where(is_valid, middle + 1, low), np.where(is_valid, high, middle)
            found[is_earlier] = np.where(low > self._older_start[keys], low - 1, ABSENT)
        return found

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

    def look_up(self, keys: list[str | None], times: np.ndarray | None = None) -> list[Any]:
        """Returns the values of each column for these checked keys: Python lists, but an Arrow array for
        vectors.

        `times` are float64 seconds, without which a key gives its newest version. Either `keys` or `times`
        may have one value that stands for all rows. A table without a time ignores `times`.
        """
        found = self._keyed_table.find(pa.array([key or "" for key in keys], pa.large_string()))
        if self.time and times is not None:
            found = self._as_of(found, np.asarray(times, np.float64))
        rows = pa.array(np.where(found == ABSENT, self._blank, found))
        return [_values(cells.take(rows)) for cells in self._columns.values()]


def _values(cells: pa.Array) -> Any:
    """Dictionaries are decoded first, since Arrow is slow to make Python values from them."""
    if pa.types.is_fixed_size_list(cells.type):
        return cells
    if pa.types.is_list(cells.type):
        return pa.ListArray.from_arrays(cells.offsets, cells.values.dictionary_decode()).to_pylist()
    return (cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells).to_pylist()
