"""The split's first step: reading, checking and joining the logs, and writing their rows to partitions.

Large logs are cut into *excerpts*, which worker processes read side by side. An excerpt is some whole files,
or a piece of a large one. The cuts depend on the files alone, so every machine writes the same partitions.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Lock

import pyarrow as pa

from ctrflow.data.clicks.matching import Clicks
from ctrflow.data.notices import tell_once
from ctrflow.data.readers.pieces import Piece
from ctrflow.data.readers.raw_file import refuse_mixed_non_clicks
from ctrflow.data.side_tables import Join, SideTable
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.joining import stored_joins, with_joins
from ctrflow.data.sources.row_estimate import RowEstimate
from ctrflow.data.sources.source import FILE_CELLS, Source
from ctrflow.data.splitting.clocks import show_time
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.storage.histogram import Histogram
from ctrflow.data.storage.partitions import regroup, write_partition
from ctrflow.data.tasks import with_implied_labels
from ctrflow.data.values.columns import Column, label_columns, time_column
from ctrflow.data.values.quarantine import BadRow, HeldRows, Quarantine
from ctrflow.errors import InputError, quote
from ctrflow.progress import progress
from ctrflow.stages import start_flushing
from ctrflow.threads import in_threads
from ctrflow.workers import Workers, tell_parent

log = logging.getLogger(__name__)

ROW = "row"  # each row's number in its file, kept for messages
EXCERPT_BYTES = 32 << 20  # an excerpt of whole files ends once it has this many
# Times in a wrong unit, and dates written as digits, read as seconds before this, which is early in 1980.
MISREAD_BEFORE = 3.2e8


@dataclass
class LogsRead:
    """What was found in some log files."""

    rows: dict[DataFile, int] = field(default_factory=dict)
    times: dict[DataFile, Histogram] = field(default_factory=dict)
    matched: Counter[SideTable] = field(default_factory=Counter)  # the rows that found a row of each table
    bad_rows: list[BadRow] = field(default_factory=list)
    error: InputError | None = None  # what stopped the reading, after those bad rows
    non_clicks: dict[Column, dict[int, int]] = field(default_factory=dict)  # of the last file's pieces so far

    def add(self, other: "LogsRead", excerpt: Source) -> None:
        """Takes in what was found in the next excerpt."""
        for file, rows in other.rows.items():
            self.rows[file] = self.rows.get(file, 0) + rows
            self.times[file] = (
                other.times[file].merge(self.times[file]) if file in self.times else other.times[file]
            )
        self.matched.update(other.matched)
        if not (excerpt.piece and excerpt.piece.before):
            self.non_clicks = {}
        for label, first_rows in other.non_clicks.items():
            self.non_clicks[label] = first_rows | self.non_clicks.get(label, {})
            refuse_mixed_non_clicks(self.non_clicks[label], label, str(excerpt.logs[0]))


def read_logs(
    source: Source,
    columns: Sequence[Column],
    clicks: Sequence[Clicks],
    quarantine: Quarantine,
    workers: Workers,
    folder: Path,
    unsplit: Path,
) -> LogsRead:
    """Writes the logs' checked and joined rows to partitions in `unsplit`, and side tables to `folder`."""
    tables, total = source.plan_joins(columns), LogsRead()
    # Clicks remember which rows they have met, and a table's parts need their connection.
    is_cut = sum(source.sizes.values()) > EXCERPT_BYTES and not (clicks or source.is_table)
    excerpts = source.excerpts(list(_cuts(source, columns, tables))) if is_cut else [source]
    estimate, lock = RowEstimate(source.sizes), Lock()
    with stored_joins(source, tables, quarantine, folder), progress("split: reading", None) as advance:

        def listen(what: DataFile | str, rows: int = 0) -> None:
            """Takes a notice, or a number of rows of a file."""
            with lock:
                tell_once(what) if isinstance(what, str) else advance(rows, total=estimate.add(what, rows))

        reader = _ExcerptReader(columns, tables, clicks, folder, unsplit)
        if workers.count and len(excerpts) > 1 and all(file.opens_in_any_process for file in source.logs):
            reading = workers.map(partial(reader.read, tell_parent), list(enumerate(excerpts)), listen)
        else:
            reading = map(partial(reader.read, listen), enumerate(excerpts))
        for excerpt, found in zip(excerpts, reading, strict=True):
            for bad_row in found.bad_rows:
                quarantine.add(*bad_row)
            total.add(found, excerpt)  # first, since its error about mixed labels names the earlier row
            if found.error:
                raise found.error
    _check_joins(source, total, folder)
    return total


def _cuts(
    source: Source, columns: Sequence[Column], tables: Sequence[SideTable]
) -> Iterator[tuple[list[DataFile], Piece | None]]:
    """Checks every header, and yields each excerpt's files, with its piece if it is a part of one file."""
    files, size = list[DataFile](), 0
    for raw, _ in source.open_logs(columns, tables):
        pieces = raw.pieces(EXCERPT_BYTES) if source.sizes[raw.file] >= 2 * EXCERPT_BYTES else []
        if files and (pieces[1:] or size >= EXCERPT_BYTES):
            yield files, None
            files, size = [], 0
        if pieces[1:]:
            yield from (([raw.file], piece) for piece in pieces)
        else:
            files.append(raw.file)
            size += source.sizes[raw.file]
    if files:
        yield files, None


@dataclass(frozen=True)
class _ExcerptReader:
    """All that a worker needs to read any excerpt."""

    columns: Sequence[Column]
    tables: Sequence[SideTable]  # which are stored in `folder`
    clicks: Sequence[Clicks]
    folder: Path
    unsplit: Path

    def read(self, report: Callable[[DataFile, int], object], excerpt: tuple[int, Source]) -> LogsRead:
        """Writes the partitions of one numbered excerpt, and reports each batch's file and number of rows."""
        number, source = excerpt
        files, piece, held = source.logs, source.piece, HeldRows(source.config.max_bad_rows)
        found = LogsRead(dict.fromkeys(files, 0), {file: Histogram(FILE_CELLS) for file in files})
        time, joins = time_column(source.config), [Join(table, self.folder) for table in self.tables]

        def batches() -> Iterator[pa.Table]:
            for file, (rows, numbers) in with_joins(
                source, self.columns, self.tables, joins, held, found.matched
            ):
                for own in self.clicks:
                    rows = own.add_label(rows)
                rows = with_implied_labels(rows, label_columns(source.config), source.config.given)
                found.rows[file] += len(rows)
                if time:
                    found.times[file].add(rows[time.key].to_numpy()).shrink()
                yield rows.append_column(ROW, pa.array(numbers))
                report(file, len(rows))

        numbered = (
            (rows, self.unsplit / f"{number:06}-{n:06}.arrow") for n, rows in enumerate(regroup(batches()))
        )
        try:
            for path in in_threads(write_compacted, numbered):
                if not time:  # then the split keeps all but two partitions as they are
                    start_flushing(path)
        except InputError as error:
            found.error = error
        found.bad_rows, found.non_clicks = held.take(), piece.non_clicks if piece else {}
        return found


def write_compacted(item: tuple[pa.Table, Path]) -> Path:
    """Writes rows to a partition at a path, without their unused ids, and returns that path."""
    write_partition(compact(item[0]), item[1])
    return item[1]


def _check_joins(source: Source, found: LogsRead, folder: Path) -> None:
    """Raises InputError if a side table fits no row, and logs how many rows each table leaves null."""
    total = sum(found.rows.values())
    start = min((own.bounds[0] for own in found.times.values() if own.bounds), default=0)
    for table, count in {table.number: (table, count) for table, count in found.matched.items()}.values():
        config = source.sides[table.number].config
        if total and not count:
            when, keys = (
                (" by the row's time", "table_key, time, time_format and as_of")
                if table.time
                else ("", "table_key")
            )
            raise InputError(
                f"No {quote(table.key.name)} of the logs is a key of {config.origin}{when}. Check its {keys}."
            )
        last = Join(table, folder).last_change if table.time and not config.time_format else None
        if last is not None and last < MISREAD_BEFORE < start - last:
            raise InputError(
                f"The times of {config.origin} read as {show_time(last)} at the latest, so every row "
                "would get the newest values. Set the table's time_format to their unit or their pattern."
            )
        if count < total:
            message = "%-9s %s of %s rows have no %s in %s%s, and get nulls"
            when = " by their time" if table.time else ""
            log.info(message, "join", f"{total - count:,}", f"{total:,}", table.key.name, config.origin, when)
