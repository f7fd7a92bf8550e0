"""Feeding log files and click files to the store, so that no file and no part of one is fed twice."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from ctrflow.data.clicks.files import ClickFiles
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.joining import joined_rows
from ctrflow.data.sources.source import Source
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.values.columns import Column, click_time_key
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.features.live.definitions import Definitions
from ctrflow.features.live.events import Channel
from ctrflow.records import Record
from ctrflow.serving.live.copies import AllClicks, CopiesByEvidence, CopiesById, CopyFilter, row_identities
from ctrflow.serving.live.entries import EventBatch
from ctrflow.serving.live.erasing import past_erasures, without_erased
from ctrflow.serving.live.fed_rows import FedRows
from ctrflow.serving.live.posted import bad_rows
from ctrflow.serving.live.store import Store

ENTRY_ROWS = 20_000  # the most rows in one entry, so that a server counts each entry quickly
_DONE, _PROGRESS = "files done", "file progress"  # the groups of notes, by a file's key and by its place


class _Progress(Record):
    """The start of a file that has been fed."""

    rows: int = 0
    digest: str = ""  # of those rows


def fed_files(store: Store) -> Collection[str]:
    """Returns the `Source.key` of each file that was fed whole. A click file's key follows its label."""
    return store.notes(_DONE).keys()


@dataclass
class FileFeed:
    """Feeds a source's files to a store.

    `kept` are columns to store beside those that the definitions read. `newest` is the time of the champion's
    newest row in seconds, or 0.
    """

    store: Store
    source: Source
    definitions: Definitions
    kept: Sequence[Column]
    newest: float
    events: Counter[str] = field(default_factory=Counter, init=False)  # how many were fed, by their `Kind`
    bad_rows: int = field(default=0, init=False)  # how many rows were set aside

    def feed_log(self, file: DataFile) -> None:
        """Feeds the rows of a log file that the store lacks, and with `data.id` the clicks that it lacks."""
        definitions, fed = self.definitions, FedRows(self.store)
        columns = list(dict.fromkeys([*definitions.event_columns, *definitions.labels, *self.kept]))
        read = partial(self._log_rows, file, columns)
        # A side table may have changed since a row was fed, so only the log's own columns are compared.
        compared = list(dict.fromkeys([definitions.time, *definitions.id, *definitions.identity]))
        if definitions.id:
            self._feed(file, read, CopiesById(fed, definitions), columns, [*compared, *definitions.labels])
        else:  # a row whose label has changed is not fed again, since it would count twice
            joined = {column for table in self.source.plan_joins(columns) for column in table.columns}
            own = [column for column in columns if column not in joined]
            copies = CopiesByEvidence(
                fed, definitions, own, read(Quarantine(self.source.config.max_bad_rows)), file
            )
            self._feed(file, read, copies, columns, compared)
        fed.forget_old_days()

    def feed_clicks(self, clicks: ClickFiles, file: DataFile) -> None:
        """Feeds the clicks of a click file that the store lacks."""
        ids, read = self.definitions.id, partial(clicks.read_labelled, file)
        self._feed(file, read, AllClicks(), [*ids, clicks.label_column], ids, clicks.label)

    def _log_rows(
        self, file: DataFile, columns: Sequence[Column], quarantine: Quarantine
    ) -> Iterator[pa.Table]:
        for _, (rows, numbers) in joined_rows(self.source.only([file]), columns, quarantine):
            wrong = bad_rows(rows, self.definitions, self.newest)
            for row, fault in wrong.items():
                quarantine.add(fault.at(str(file), int(numbers[row])), {})
            yield compact(rows.take(np.delete(np.arange(len(rows)), [*wrong]))) if wrong else rows

    def _feed(
        self,
        file: DataFile,
        read: Callable[[Quarantine], Iterator[pa.Table]],
        copies: CopyFilter,
        columns: Sequence[Column],
        compared: Sequence[Column],
        label: str = "",
    ) -> None:
        """Appends a file's rows, but not a start that was fed before, as when the file has grown since.

        Each entry is stored together with the progress up to it, so a feed that is killed goes on where it
        was. `label` is that of a click file, and is empty for a log file.
        """
        place, limit = f"{label}{file}", self.source.config.max_bad_rows
        note = self.store.notes(_PROGRESS).get(place)
        before = _Progress.model_validate_json(note) if note else _Progress()
        if before.rows and _digest_of_start(read(Quarantine(limit)), before.rows, compared) != before.digest:
            before = _Progress()
        digest, rows, quarantine = hashlib.sha256(), 0, Quarantine(limit)
        erasures = past_erasures(self.store)
        time_key = click_time_key(label) if label else self.definitions.time.key
        for whole in read(quarantine):
            for table in (whole[start : start + ENTRY_ROWS] for start in range(0, len(whole), ENTRY_ROWS)):
                digest.update(row_identities(table, compared).tobytes())
                first, rows = rows, rows + len(table)
                skipped = max(before.rows - first, 0)
                progress = _Progress(rows=rows, digest=digest.hexdigest()).model_dump_json().encode()
                parts = copies.unfed(table[skipped:], first + skipped) if skipped < len(table) else []
                for part in parts:
                    kept = without_erased(part.table, columns, time_key, erasures)
                    batch = EventBatch.of(part.kind, Channel.FILES, kept, columns)
                    notes = part.notes | ({_PROGRESS: {place: progress}} if part is parts[-1] else {})
                    self.store.append(batch.encode(), batch.time_span()[1], notes)
                    self.events[part.kind] += len(kept)
        if not self.source.has_changed(file):
            self.store.write_notes({_DONE: {label + self.source.key(file): b""}})
        self.bad_rows += quarantine.rows


def _digest_of_start(tables: Iterator[pa.Table], rows: int, columns: Sequence[Column]) -> str:
    digest = hashlib.sha256()
    for table in tables:
        digest.update(row_identities(table[:rows], columns).tobytes())
        if (rows := rows - len(table)) <= 0:
            break
    return digest.hexdigest()
