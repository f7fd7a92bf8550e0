"""Reading the rows of a SQL query, all of them or only those from some time on."""

import hashlib
import json
import math
import os
import re
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from ctrflow.config.data import TIME_UNITS
from ctrflow.config.location import SqlConfig
from ctrflow.data.notices import tell_once
from ctrflow.data.sources.tables.part import TablePart, require_extra
from ctrflow.data.types.time import EARLIEST, read_time
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import Column, require_columns
from ctrflow.environment import home

BATCH_CELLS = 500_000  # each is a Python object until its batch is converted
_DAY = 86_400


@dataclass(frozen=True)
class QueryResult(TablePart):
    """The rows of a query.

    A run reads its rows several times, and a database may change in between. So `digest` saves the rows in a
    temporary file, from which they are read afterwards. Before that, they are streamed from the database.
    """

    config: SqlConfig
    base: Path  # the folder that a SQLite file's path is relative to
    since: tuple[Column, float] | None = None  # the time column, and the seconds from which rows are needed

    @classmethod
    def of(cls, config: SqlConfig, base: Path) -> "QueryResult":
        """Returns the whole result. The database is not asked yet."""
        require_extra("sqlalchemy", "sql", "from a database")
        return cls(config.title, "", config, base)

    def after(self, time: Column | None, seconds: float | None) -> "QueryResult":
        """Returns the rows from `lookback` before this time on, or all rows if either argument is None."""
        if time is None or seconds is None:
            return replace(self, url=self.config.title, since=None)
        start = seconds - self.config.lookback.seconds
        shown = (
            f"{datetime.fromtimestamp(start, UTC):%Y-%m-%d %H:%M:%S}" if EARLIEST < start < 1e11 else start
        )
        return replace(self, url=f"{self.config.title} from {shown} on", since=(time, start))

    @property
    def name(self) -> str:
        return self.url

    def names(self) -> list[str]:
        return list(self._names)

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        if "_saved" not in vars(self):
            yield from self._fetch()
            return
        file, ends, _ = self._saved
        for start, end in zip([0, *ends], ends, strict=False):
            yield pa.ipc.open_stream(os.pread(file.fileno(), end - start, start)).read_all()

    def digest(self) -> str:
        return self._saved[2]

    @cached_property
    def _saved(self) -> tuple[IO[bytes], list[int], str]:
        """A file with one Arrow stream for each batch, whose types may differ, their ends, and its digest."""
        home().mkdir(parents=True, exist_ok=True)
        file, ends = tempfile.TemporaryFile(dir=home()), []  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, file.close)
        for table in self._fetch():
            with pa.ipc.new_stream(file, table.schema) as stream:
                stream.write(table)
            ends.append(file.tell())
        file.seek(0)
        return file, ends, hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def _names(self) -> list[str]:
        from ctrflow.data.sources.tables.database import connect

        with connect(self.config.url, self.base) as connection:
            return list(connection.execute(self._select().limit(0)).keys())

    def _select(self) -> Any:
        """Returns `select * from (QUERY)`. Its colons are escaped, since they would mark bound values."""
        import sqlalchemy as sa

        query = self.config.query.strip().rstrip(";").replace(":", r"\:")
        return sa.select(sa.text("*")).select_from(sa.text(f"({query}\n) as logged"))

    def _fetch(self) -> Iterator[pa.Table]:
        import sqlalchemy as sa

        from ctrflow.data.sources.tables.database import connect

        select, names = self._select(), self._names
        with connect(self.config.url, self.base) as connection:
            if self.since:
                time, start = self.since
                name = names[require_columns([time.name], names, str(self))[time.name]]
                column = sa.column(sa.quoted_name(name, quote=True))
                example = connection.scalar(
                    select.with_only_columns(column).where(column.is_not(None)).limit(1)
                )
                if (bound := spelt_like(example, time, start)) is not None:
                    is_recent = column >= sa.bindparam("since", bound)
                    if isinstance(bound, str) and connection.dialect.name == "sqlite":
                        is_recent |= column < ""  # there a column may also hold numbers, which sort first
                    select = select.where(is_recent)
                else:
                    tell_once(f"the database cannot compare the times in {name}, so all rows are fetched")
            size = max(BATCH_CELLS // max(len(names), 1), 1)
            for rows in connection.execute(select, execution_options={"yield_per": size}).partitions(size):
                yield pa.table(list(map(_as_array, zip(*rows, strict=True))), names)


def spelt_like(example: object, time: Column, seconds: float) -> object:
    """Returns a value of the same kind as `example`, which no time from `seconds` on is less than.

    The result is None if such values do not sort by time, as 31/01/2024 does not.
    """
    pattern = "" if time.time_format in (None, *TIME_UNITS) else str(time.time_format)
    if not (pattern or isinstance(example, date | str | None)):
        try:
            number, read = float(example), read_time(time, example)  # type: ignore[arg-type]
        except (BadValue, TypeError):
            return None
        unit = TIME_UNITS.get(time.time_format or "") or (round(number / read) if read else 1)
        return math.floor(seconds * unit)
    moment = datetime.fromtimestamp(seconds, UTC)
    if isinstance(example, datetime):
        return moment if example.tzinfo else moment.replace(tzinfo=None)
    if isinstance(example, date):
        return moment.date()
    if pattern and ("%Y%m%d%H%M%S".startswith(pattern) or pattern == "%y%m%d%H"):
        return moment.strftime(pattern) if isinstance(example, str) else int(moment.strftime(pattern))
    if (pattern or "%Y-%m-%d").startswith("%Y-%m-%d") and re.match(r"\d{4}-\d\d-\d\d", str(example)):
        return f"{datetime.fromtimestamp(seconds - _DAY, UTC):%Y-%m-%d}"  # a day earlier, for any zone
    return None


def _as_array(values: Sequence[Any]) -> pa.Array:
    """Returns a column in the Arrow type that holds it exactly. Mixed types and JSON objects become text."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1 and dict not in kinds:
        try:
            return pa.array(values)
        except (OverflowError, TypeError, pa.ArrowException):
            pass
    texts = (
        json.dumps(v, default=str) if isinstance(v, dict | list) else v if v is None else str(v)
        for v in values
    )
    return pa.array(texts, pa.string())
