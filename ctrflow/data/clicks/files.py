"""Finding and reading the click files of one label."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctrflow.config.data import DataConfig, EventsConfig
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.values.checking import CheckedRows
from ctrflow.data.values.columns import Column, click_time_column, click_time_key, id_columns, label_columns
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError

_REMEDY = "Fill it, or set such rows aside with data.max_bad_rows."


@dataclass(frozen=True)
class ClickFiles:
    """One entry of `data.events`, with the raw files that it names. There may be no file yet."""

    label: str
    data: DataConfig  # without the secrets of its URLs
    files: tuple[DataFile, ...]
    # From this time on, clicks may be missing, since a file that is still being written was left out.
    missing_from: float = math.inf

    @property
    def config(self) -> EventsConfig:
        """The label's entry in `data.events`."""
        return self.data.events[self.label]

    @property
    def label_column(self) -> Column:
        """The label as a column of checked rows."""
        return next(column for column in label_columns(self.data) if column.name == self.label)

    @property
    def time(self) -> Column | None:
        """The files' column of click times, if they have one."""
        return click_time_column(self.data, self.label)

    @property
    def columns(self) -> list[Column]:
        """The columns that every click file must have."""
        return [*id_columns(self.data), *filter(None, [self.time])]

    def open(self, file: DataFile) -> RawFile | None:
        """Checks a file's header. Returns None for a file without columns, as an empty data frame gives."""
        raw = RawFile(file, self.config, [column.name for column in self.columns])
        if not raw.names:
            return None
        raw.require(self.columns)
        return raw

    def read(self, file: DataFile, quarantine: Quarantine) -> Iterator[CheckedRows]:
        """Yields a file's checked clicks: the columns of `data.id`, and any times under `click_time_key`.

        A click without an id, or without its time, goes to `quarantine`.
        """
        ids, time, raw = id_columns(self.data), self.time, self.open(file)
        groups = [column for column in ids if column.role == "group"]
        needed = [(groups, "data.id is empty."), ([time] if time else [], "the click has no time.")]
        for table, numbers in raw.read(self.columns, quarantine) if raw else ():
            is_good = np.ones(len(table), bool)
            for columns, cause in (pair for pair in needed if pair[0]):
                is_empty = np.all([table[column.key].is_null().to_numpy() for column in columns], axis=0)
                for row in np.flatnonzero(is_empty):
                    error = InputError(cause, _REMEDY).at(str(file), int(numbers[row]), columns[0].name)
                    quarantine.add(error, {c.name: table[c.key][row].as_py() for c in self.columns})
                is_good &= ~is_empty
            clicks = table.select([column.key for column in ids])
            if time:
                clicks = clicks.append_column(click_time_key(self.label), table[time.key])
            if is_good.any():
                yield CheckedRows(clicks if is_good.all() else clicks.filter(is_good), numbers[is_good])

    def read_labelled(self, file: DataFile, quarantine: Quarantine) -> Iterator[pa.Table]:
        """Yields the clicks that `read` gives, with the label's column set to 1."""
        for clicks, _ in self.read(file, quarantine):
            yield clicks.append_column(self.label_column.key, pa.array(np.ones(len(clicks), np.int8)))
