"""Measuring an A/B test: joining the request log with its labels, and summing the rows up by user.

Memory holds nine bytes for each label and a few numbers for each user, but only a few of the log's files.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrflow.config.operations import AbMetric
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.request_logs import ID, ROLE
from ctrflow.data.tasks import NO_LABEL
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
    versions: Contenders, files: Sequence[DataFile], labels: RequestLabels, metric: AbMetric
) -> AbTest | None:
    """Compares the arms of the canary between these versions, or returns None if no row of it has a label.

    `files` are the request log's, newest first. Only the rows under the canary's latest percentage count: a
    change moves users between the arms, and mixing two splits would compare different days with each other.
    """
    parquet = [file for file in files if file.name.endswith(".parquet")]
    tables = filter(None, in_threads(partial(_drawn_rows, versions, labels.label.name), parquet))
    if not (newest := next(tables, None)):
        return None
    percent, tally = newest[draws.PERCENT][-1].as_py(), _Tally()
    for rows in _in_large_tables(chain([newest], tables)):
        tally.add(rows.filter(pc.equal(rows[draws.PERCENT], percent)), labels)
    if not tally.labelled_times:
        return None
    users = tally.by_user()
    champion, challenger = (_user_sums(users, is_challenger) for is_challenger in (False, True))
    comparison = compare_arms(champion, challenger, percent, metric)
    has_keys = 2 * pc.sum(users["keyed_rows"]).as_py() > pc.sum(users["rows"]).as_py()
    return AbTest(
        **comparison._asdict(),
        metric=metric,
        champion=champion.summary(versions.champion),
        challenger=challenger.summary(versions.challenger),
        percent=percent,
        unit="users" if has_keys else "requests",
        start=min(tally.labelled_times),
        end=max(tally.labelled_times),
        fallback_rows=tally.fallback_rows,
        last_fallback=max(tally.fallback_times, default=None),
    )


class _Tally:
    """The sums over the rows that have been read so far."""

    def __init__(self) -> None:
        self._parts: list[pa.Table] = []
        self.labelled_times: list[datetime] = []  # the first and the last of each table
        self.fallback_times: list[datetime] = []
        self.fallback_rows = 0

    def add(self, rows: pa.Table, labels: RequestLabels) -> None:
        fallbacks = rows[_TIME].filter(pc.not_equal(rows[draws.ARM], rows[ROLE.name]))
        self.fallback_rows += len(fallbacks)
        self.fallback_times += _first_and_last(fallbacks)
        found = labels.of(row_keys(rows[ID.name], rows[ROW.name].to_numpy()))
        rows, clicks = rows.filter(found != NO_LABEL), found[found != NO_LABEL].astype(np.int64)
        self.labelled_times += _first_and_last(rows[_TIME])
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
