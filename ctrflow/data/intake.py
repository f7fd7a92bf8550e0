"""The first half of the split stage: raw files in; checked and joined rows that are yet to be learnt out."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ctrflow.data.columns import Column
from ctrflow.data.dictionaries import compact
from ctrflow.data.index import ABSENT
from ctrflow.data.locations import DataFile
from ctrflow.data.partitions import regroup, write_table
from ctrflow.data.quarantine import QUARANTINE, Quarantine
from ctrflow.data.side_tables import Join, SideTable, store
from ctrflow.data.sieve import Sieve
from ctrflow.data.source import Source
from ctrflow.errors import InputError, TooFewRows, quote
from ctrflow.stages import start_flushing
from ctrflow.threads import in_threads

log = logging.getLogger(__name__)

ROW = "row"  # without a time column: each row's number in its file, kept for messages


class Intake(NamedTuple):
    file_rows: dict[DataFile, int]
    bad_rows: int
    repeated_rows: int  # that an earlier model was trained on, and that were left out


def take_in(
    source: Source, columns: Sequence[Column], tables: Sequence[SideTable], folder: Path, waiting: Path
) -> Intake:
    """The rows go to partitions in `waiting`, and the side tables and the bad rows to `folder`."""
    config, past, cleared = source.config, source.past, set[str]()
    while True:
        waiting.mkdir()
        file_rows, sieve = dict.fromkeys(source.logs, 0), Sieve(past, cleared) if past else None
        with source.unchanged(), (folder / QUARANTINE).open("w", encoding="utf-8") as out:
            quarantine = Quarantine(config.max_bad_rows, out)
            for table in tables:
                store(table, source.sides[table.number], folder, quarantine)
            rows = _read(source, columns, tables, folder, quarantine, sieve, file_rows)
            numbered = ((table, waiting / f"{n:06}.arrow") for n, table in enumerate(regroup(rows)))
            for path in in_threads(_write_partition, numbered):
                if not config.time:  # then all but two are kept as they are
                    start_flushing(path)
        mistaken = sieve.mistaken() if sieve else set()
        if not mistaken:
            break
        cleared |= mistaken
        shutil.rmtree(waiting)
    if sieve:
        sieve.warn_of_losses()
        sieve.write(folder)
        if sum(file_rows.values()) <= sieve.carried(set(map(source.key, source.logs))):
            raise TooFewRows("the files that changed hold no new rows.")
    return Intake(file_rows, quarantine.rows, sieve.rows if sieve else 0)


def _read(
    source: Source,
    columns: Sequence[Column],
    tables: Sequence[SideTable],
    folder: Path,
    quarantine: Quarantine,
    sieve: Sieve | None,
    file_rows: dict[DataFile, int],
) -> Iterator[pa.Table]:
    joins, matched = [Join(table, folder) for table in tables], [0] * len(tables)
    for file, (rows, numbers) in source.read_logs(columns, tables, quarantine):
        if sieve and not (kept := sieve.untrained(source.key(file), str(file), rows)).all():
            if not kept.any():
                continue
            rows, numbers = rows.filter(kept), numbers[kept]
        for number, join in enumerate(joins):
            matched[number] += int((join.find(rows) != ABSENT).sum())
            rows = join.complete(rows)
        file_rows[file] += len(rows)
        yield rows if source.config.time else rows.append_column(ROW, pa.array(numbers))
    total = sum(file_rows.values())
    for number, (table, count) in {t.number: (t, n) for t, n in zip(tables, matched, strict=True)}.items():
        path = source.sides[number].config.path
        if total and not count:
            raise InputError(
                f"No {quote(table.key.name)} of the logs is a key of {path}. Check its table_key."
            )
        if count < total:
            message = "%-9s %s of %s rows have no %s in %s, and get nulls"
            log.info(message, "join", f"{total - count:,}", f"{total:,}", table.key.name, path)


def _write_partition(item: tuple[pa.Table, Path]) -> Path:
    write_table(compact(item[0]), item[1])
    return item[1]
