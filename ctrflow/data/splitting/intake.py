"""The first half of the split stage: reading the raw files, and leaving out their copies and bad rows."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.clicks.matching import Clicks
from ctrflow.data.clicks.report import ClickCounts, count_clicks, log_clicks
from ctrflow.data.dedup.compared_files import CurrentFile
from ctrflow.data.dedup.duplicates import Duplicates, find_duplicates
from ctrflow.data.dedup.identity import Identity
from ctrflow.data.dedup.late_labels import LateLabels
from ctrflow.data.dedup.matching import RowStatus
from ctrflow.data.dedup.near_copies import refuse_near_copies
from ctrflow.data.dedup.trained_labels import TrainedLabels
from ctrflow.data.incremental.ingest_log import RELABELLED, IngestedFile, Past
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.clocks import TimeLimits, find_time_limits, show_time
from ctrflow.data.splitting.reading import ROW, LogsRead, read_logs, write_compacted
from ctrflow.data.storage.dictionaries import tally
from ctrflow.data.storage.partitions import (
    copy_columns,
    list_partitions,
    partition_sizes,
    read_partition,
    read_partitions,
)
from ctrflow.data.values.columns import Column, label_column, label_columns, time_column
from ctrflow.data.values.quarantine import QUARANTINE, Quarantine
from ctrflow.errors import InputError, TooFewRows
from ctrflow.threads import in_threads
from ctrflow.wording import counted
from ctrflow.workers import Workers

log = logging.getLogger(__name__)

CORRECTIONS = "corrections"  # the subfolder of the unsplit rows that holds those with a corrected label
NAMED_OVERLAPS = 3  # how many pairs of overlapping files the log message names
_ID_FAULTS = {
    RowStatus.NO_ID: ("data.id is empty.", "Fill it, or set such rows aside with data.max_bad_rows."),
    RowStatus.REUSED_ID: (
        "an earlier row of this file has the same data.id and other values.",
        "Add a column to data.id, so that it makes a row unique.",
    ),
}


class NoNewRows(TooFewRows):
    """Every row of a retrain's files is known to the model that it would continue."""

    def __init__(self, has_corrections: bool) -> None:
        super().__init__("the files that changed hold no new rows.")
        self.has_corrections = has_corrections  # or may have, if the ingest log cannot tell


class IntakeSummary(NamedTuple):
    """What became of each log file's rows."""

    status_counts: np.ndarray  # [files, statuses]: how many of each file's rows have each RowStatus
    checksums: list[tuple[int, int]]  # of each file
    continued: list[IngestedFile | None]  # for each file, the entry of the ingest log that it takes over
    spans: list[tuple[float, float] | None]  # the earliest and the latest time of each file
    bad_rows: int  # how many were set aside
    events: dict[str, ClickCounts]  # for each label under data.events

    @property
    def kept(self) -> np.ndarray:
        """[files]: how many of each file's rows are left to be split."""
        return np.asarray(self.status_counts[:, RowStatus.KEPT] + self.status_counts[:, RowStatus.RELABELLED])


def read_and_deduplicate(
    source: Source,
    columns: Sequence[Column],
    identity: Identity,
    value_identity: Identity,
    workers: Workers,
    folder: Path,
    unsplit: Path,
) -> IntakeSummary:
    """Writes the rows that are to be split to partitions in `unsplit`, in the order of the files.

    The side tables, the bad rows and the corrected labels' indices go to `folder`. `value_identity` is the
    identity that the rows would have without `data.id`. Raises NoNewRows if a retrain has nothing to learn.
    """
    config, history, scratch = source.config, source.past, unsplit / "scratch"
    (scratch / "hashes").mkdir(parents=True)
    with (
        source.unchanged(),
        (folder / QUARANTINE).open("w", encoding="utf-8") as out,
        ThreadPoolExecutor(1) as pool,
    ):
        quarantine = Quarantine(config.max_bad_rows, out)
        clicks = [Clicks.read(files, quarantine) for files in source.clicks]
        read = read_logs(source, columns, clicks, quarantine, workers, folder, unsplit)
        paths = list_partitions(unsplit)
        finding_limits = pool.submit(_time_limits, source, read, paths, scratch / "times")
        files = [
            CurrentFile(
                source.key(file),
                str(file),
                read.rows[file],
                read.times[file].bounds,
                source.is_table,
                bool(config.sql),
            )
            for file in source.logs
        ]
        found = find_duplicates(
            paths,
            files,
            identity,
            value_identity,
            label_column(config),
            history,
            workers,
            scratch / "hashes",
            can_lose_clicks=config.labels[0] not in config.events,
        )
        if not identity.is_declared:
            refuse_near_copies(paths, files, found.statuses, identity, label_column(config), workers)
        time_limits = finding_limits.result()  # its thread reads the partitions, which are rewritten next
        labels, trained = label_columns(config), None
        if history and labels[1:]:
            trained = TrainedLabels(history, found.found_again, labels, config.events, source.is_table)
        status_counts = _apply_statuses(
            source, paths, files, found.statuses, time_limits, identity, columns, trained, quarantine
        )
    if trained:
        trained.write(folder)
    np.save(folder / RELABELLED, found.relabelled)
    shutil.rmtree(scratch)
    spans = [file.times for file in files]
    intake = IntakeSummary(status_counts, found.checksums, found.continued, spans, quarantine.rows, {})
    _log_copies(intake, found)
    if history:
        _log_trained(history, files, status_counts[:, RowStatus.TRAINED])
        _warn_of_losses(history, found)
        if source.needs_new_rows and intake.kept.sum() <= _held_out_before(history, files, found):
            # The ingest log cannot show changed values under data.id, or changed labels in format 1.
            is_rewritten = any(e and e.key != f.key for e, f in zip(found.continued, files, strict=True))
            may_differ = found.has_unknown_labels or (
                is_rewritten and identity.is_declared and not source.is_table
            )
            raise NoNewRows(bool(status_counts[:, RowStatus.CORRECTION].any()) or may_differ)

    def kept_rows() -> Iterator[pa.Table]:
        keys = {column.key for column in source.all_columns([])}
        return read_partitions(list_partitions(unsplit), keys)

    for own in clicks:
        intake.events[own.label.name] = count_clicks(own, kept_rows, history)
        log_clicks(own, intake.events[own.label.name], kept_rows)
    return intake


def _time_limits(source: Source, read: LogsRead, paths: Sequence[Path], scratch: Path) -> list[TimeLimits]:
    """Returns the range of times that each file's rows may have. `scratch` gets a copy of the times."""
    time = time_column(source.config)
    tables = copy_columns(paths, [time.key], scratch) if time else tuple
    return find_time_limits(
        list(read.times.values()),
        lambda: (rows[0].to_numpy() for rows in tables()),
        source.past,
        source.config,
    )


def _apply_statuses(
    source: Source,
    paths: Sequence[Path],
    files: Sequence[CurrentFile],
    all_statuses: np.ndarray,
    time_limits: Sequence[TimeLimits],
    identity: Identity,
    columns: Sequence[Column],
    trained: TrainedLabels | None,
    quarantine: Quarantine,
) -> np.ndarray:
    """Rewrites the partitions without their copies and bad rows. Returns [files, statuses] row counts."""
    label, time = label_column(source.config), time_column(source.config)
    ends, limits = (
        np.cumsum([file.rows for file in files]),
        np.array([(own.earliest, own.latest) for own in time_limits]),
    )
    counts = np.zeros((len(files), len(RowStatus)), np.int64)
    # A label from click files follows from the row's own id and time, so no copy overrules it.
    events = source.config.events
    others = [other for other in label_columns(source.config)[1:] if other.name not in events]
    late_labels = LateLabels(paths, all_statuses, identity, others)
    sizes = partition_sizes(paths)

    def look(number: int) -> tuple[np.ndarray, np.ndarray, pa.Table | None]:
        """Returns each row's file and status, and the whole partition unless it stays as it is."""
        start, path = sizes[:number].sum(), paths[number]
        table = read_partition(
            path, {c.key for c in (time, *(identity.needed if identity.is_declared else ())) if c}
        )
        in_files = np.diff(np.clip(ends - start, 0, len(table)), prepend=0)
        file = np.arange(len(files), dtype=np.int32).repeat(in_files)
        statuses = np.array(all_statuses[start : start + len(table)])
        statuses[identity.is_empty(table)] = RowStatus.NO_ID
        if time:
            times, (earliest, latest) = table[time.key].to_numpy(), limits.T.repeat(in_files, axis=1)
            statuses[(times < earliest) | (times > latest)] = RowStatus.WRONG_CLOCK
        return (
            file,
            statuses,
            read_partition(path) if trained or late_labels.has_copies or statuses.any() else None,
        )

    for path, (file, statuses, table) in zip(paths, in_threads(look, range(len(paths)), most=4), strict=True):
        table = trained.correct(table, statuses) if trained else table
        counts += tally(file * len(RowStatus) + statuses, counts.size).reshape(counts.shape)
        if table is None:
            continue
        for row in np.flatnonzero(statuses > RowStatus.CORRECTION):
            cells = {c.name: table[c.key][row].as_py() for c in columns if c.key in table.column_names}
            if time and statuses[row] == RowStatus.WRONG_CLOCK:
                name, error = time.name, time_limits[file[row]].explain(table[time.key][row].as_py())
                cells[name] = show_time(table[time.key][row].as_py())
            else:
                name, error = identity.needed[0].name, InputError(*_ID_FAULTS[statuses[row]])
            quarantine.add(error.at(files[file[row]].place, table[ROW][row].as_py(), name), cells)
        relabelled = late_labels.apply(table)
        if statuses.any() or relabelled is not None:
            table = table if relabelled is None else relabelled
            is_flipped = (statuses == RowStatus.RELABELLED) & (label.name not in events)
            labels = np.where(is_flipped, 1 - table[label.key].to_numpy(), table[label.key])
            table = table.set_column(
                table.column_names.index(label.key), label.key, pa.array(labels, pa.int8())
            )
            path.unlink()  # `table` maps it, so it must not be overwritten
            (path.parent / CORRECTIONS).mkdir(exist_ok=True)
            for chosen, target in (
                (statuses <= RowStatus.RELABELLED, path),
                (statuses == RowStatus.CORRECTION, path.parent / CORRECTIONS / path.name),
            ):
                if chosen.any():
                    write_compacted((table.filter(chosen), target))
    return counts


def _log_copies(intake: IntakeSummary, found: Duplicates) -> None:
    totals = intake.status_counts.sum(axis=0)
    if copies := totals[RowStatus.COPY] + totals[RowStatus.REPEAT]:
        named = [f"within {a}" if a == b else f"of {a} in {b}" for a, b in found.overlaps[:NAMED_OVERLAPS]]
        named += ["and more"] * (len(found.overlaps) > NAMED_OVERLAPS)
        rows = counted(copies, "row is a copy, and counts", "rows are copies, and count")
        log.info("%-9s %s once: %s", "copies", rows, "; ".join(named))
    if corrected := totals[RowStatus.CORRECTION]:
        rows = counted(corrected, "trained row has", "trained rows have")
        log.info("%-9s %s another label now, which is learnt", "", rows)


def _log_trained(history: Past, files: Sequence[CurrentFile], trained: np.ndarray) -> None:
    """Says which files have rows that are left out, and why they were read. `trained` counts them by file."""
    is_older = np.array([file.key in history.entries for file in files], bool)
    for chosen, text in (
        (is_older, "read %s again, for rows not yet trained on; left out %s already trained on"),
        (~is_older, "older rows turn up again in %s; left out %s already trained on"),
    ):
        if numbers := np.flatnonzero(chosen & (trained > 0)).tolist():
            more = f" and {counted(len(numbers) - 1, 'more file')}" * (len(numbers) > 1)
            log.info(
                "%-9s " + text, "", files[numbers[0]].place + more, counted(trained[chosen].sum(), "row")
            )


def _held_out_before(history: Past, files: Sequence[CurrentFile], found: Duplicates) -> int:
    """Returns about how many of the current rows were held out last time, and so are not new."""
    # A table's part may have had only held-out rows, which have no hashes by which to find them again.
    moved = found.found_again | {key for key, entry in history.entries.items() if entry.in_table}
    replaced = {key for key in moved - history.present.keys() if not history.entries[key].is_gone}
    again = {file.key for file in files} & history.entries.keys()
    return sum(history.entries[key].held_out for key in replaced | again)


def _warn_of_losses(history: Past, found: Duplicates) -> None:
    """Warns of each file that was deleted while it still had held-out rows."""
    places, keys = {*history.present.values(), *history.unfinished}, {*history.present, *found.found_again}
    for entry in history.ingest_log.entries:
        if entry.held_out and not (
            entry.is_gone or entry.in_table or entry.place in places or entry.key in keys
        ):
            log.warning(
                "Warning: %s is gone, with %s not yet trained on.",
                entry.place,
                counted(entry.held_out, "row"),
            )
