"""Measuring an A/B test: joining the request log with its labels, and summing the rows up by user.

Memory holds a hash of each label and a few numbers for each user, but only a few of the log's files.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import partial
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrflow.config.operations import AbMetric
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.request_logs import ID, ROLE
from ctrflow.data.tasks import NO_LABEL
from ctrflow.data.types.id import to_ids
from ctrflow.data.values.cells import BadCells
from ctrflow.evaluation.ab_test import draws
from ctrflow.evaluation.ab_test.comparison import UserSums, compare_arms
from ctrflow.evaluation.ab_test.result import AbTest
from ctrflow.evaluation.drift.request_labels import ROW, RequestLabels, row_keys
from ctrflow.evaluation.drift.request_log_format import check_format
from ctrflow.evaluation.metrics.scoreboard import row_losses
from ctrflow.threads import in_threads

_TIME, _SCORE = "ctrflow_time", "ctrflow_score"
_USER = ["is_challenger", "user"]
_SUMS = ["rows", "clicks", "losses", "keyed_rows"]
MERGE_ROWS = 1_000_000  # the sums of single files are merged when they have about this many rows


class Contenders(NamedTuple):
    """The versions that a test compares."""

    champion: int
    twins: Collection[int]  # the versions that count as the champion, since they have its weights
    challenger: int


def measure_ab_test(
    versions: Contenders,
    files: Sequence[DataFile],
    label: str,
    read_labels: Callable[[], RequestLabels],
    metric: AbMetric,
) -> AbTest | None:
    """Compares the arms of the canary between these versions, or returns None if no row of it has a label.

    `files` are the request log's, newest first. Only the rows since the last change of the canary's
    percentage count: it moves users between the arms, and mixing two splits would compare different days with
    each other. `read_labels` reads the values of `label`, and is called only if the canary has drawn a row.
    """
    parquet = [file for file in files if file.name.endswith(".parquet")]
    tables = filter(None, in_threads(partial(_drawn_rows, versions, label), parquet))
    if not (newest := next(tables, None)):
        return None
    # A file is one worker's, so all its rows have one percentage.
    percent, tally, labels = newest[draws.PERCENT][0].as_py(), _Tally(), read_labels()
    same_split = takewhile(lambda rows: rows[draws.PERCENT][0].as_py() == percent, tables)
    for rows in _in_large_tables(chain([newest], same_split)):
        tally.add(rows, labels)
    if not tally.labelled_times:
        return None
    users = tally.by_user()
    champion, challenger = (_user_sums(users, is_challenger) for is_challenger in (False, True))
    comparison = compare_arms(champion, challenger, percent, metric)
    has_keys = 2 * pc.sum(users["keyed_rows"]).as_py() > pc.sum(users["rows"]).as_py()
    return AbTest(
        **comparison._asdict(),
        metric=metric,
        champion=champion.summary(versions.champion, tally.logged_rows - tally.challengers_rows),
        challenger=challenger.summary(versions.challenger, tally.challengers_rows),
        percent=percent,
        unit="users" if has_keys else "requests",
        start=min(tally.labelled_times),
        end=max(tally.labelled_times),
        days=len(tally.labelled_days),
        fallback_rows=tally.fallback_rows,
        last_fallback=max(tally.fallback_times, default=None),
    )


class _Tally:
    """The sums over the rows that have been read so far."""

    def __init__(self) -> None:
        self._parts: list[pa.Table] = []
        self.labelled_times: list[datetime] = []  # the first and the last of each table
        self.fallback_times: list[datetime] = []
        self.labelled_days: set[date] = set()
        self.logged_rows = self.challengers_rows = self.fallback_rows = 0

    def add(self, rows: pa.Table, labels: RequestLabels) -> None:
        self.logged_rows += len(rows)
        self.challengers_rows += pc.sum(pc.equal(rows[draws.ARM], "challenger")).as_py()
        fallbacks = rows[_TIME].filter(pc.not_equal(rows[draws.ARM], rows[ROLE.name]))
        self.fallback_rows += len(fallbacks)
        self.fallback_times += _first_and_last(fallbacks)
        found = labels.of(rows[ID.name], rows[ROW.name].to_numpy())
        rows, clicks = rows.filter(found != NO_LABEL), found[found != NO_LABEL].astype(np.int64)
        self.labelled_times += _first_and_last(rows[_TIME])
        self.labelled_days.update(rows[_TIME].cast(pa.date32()).unique().to_pylist())
        requests = row_keys(rows[ID.name], np.zeros(len(rows))).view(np.int64)
        by_row = {
            "is_challenger": pc.equal(rows[draws.ARM], "challenger"),
            "user": pc.coalesce(rows[draws.KEY], pa.array(requests)),
            "rows": np.ones(len(rows), np.int64),
            "clicks": clicks,
            "losses": row_losses(clicks, rows[_SCORE].to_numpy()),
            "keyed_rows": rows[draws.KEY].is_valid().cast(pa.int64()),
        }
        self._parts.append(_summed(pa.table(by_row)))
        if sum(map(len, self._parts[1:])) > max(len(self._parts[0]), MERGE_ROWS):
            self._parts = [self.by_user()]

    def by_user(self) -> pa.Table:
        return _summed(pa.concat_tables(self._parts))


def _drawn_rows(versions: Contenders, label: str, file: DataFile) -> pa.Table | None:
    """Reads a log file's rows that the canary between these versions drew, with the scores of `label`."""
    check_format(file)
    with file.seekable() as opened:
        parquet = pq.ParquetFile(opened)
        if draws.ARM not in (names := parquet.schema_arrow.names):
            return None
        # With several labels, the two versions may differ in which is the main one.
        score = f"{_SCORE}_{label}" if f"{_SCORE}_{label}" in names else _SCORE
        own = [ID.name, ROW.name, ROLE.name, _TIME, *draws.TYPES]
        rows = parquet.read([*own, score], use_threads=False).rename_columns([*own, _SCORE])
    with suppress(BadCells):  # label files may not hold such an id, so its row simply has no label
        spelt = to_ids(ID, rows[ID.name].combine_chunks()).cast(pa.string())  # as the labels' ids are read
        rows = rows.set_column(0, ID.name, spelt)
    is_against_champion = pc.is_in(rows[draws.CHAMPION], pa.array(versions.twins, pa.int32()))
    return rows.filter(pc.and_(is_against_champion, pc.equal(rows[draws.CHALLENGER], versions.challenger)))


def _in_large_tables(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins the files' rows into tables of about `MERGE_ROWS`, since a file holds only one minute."""
    waiting, rows = [], 0
    for table in tables:
        waiting.append(table)
        if (rows := rows + len(table)) >= MERGE_ROWS:
            yield pa.concat_tables(waiting, promote_options="permissive")
            waiting, rows = [], 0
    if waiting:
        yield pa.concat_tables(waiting, promote_options="permissive")


def _summed(rows: pa.Table) -> pa.Table:
    sums = rows.group_by(_USER, use_threads=False).aggregate([(name, "sum") for name in _SUMS])
    return sums.rename_columns({f"{name}_sum": name for name in _SUMS})


def _user_sums(users: pa.Table, is_challenger: bool) -> UserSums:
    arm = users.filter(pc.equal(users["is_challenger"], is_challenger))
    return UserSums(*(arm[name].to_numpy() for name in UserSums._fields))


def _first_and_last(times: pa.ChunkedArray) -> list[datetime]:
    return [time.astimezone(UTC) for time in pc.min_max(times).as_py().values() if time]
