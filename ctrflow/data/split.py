"""The split stage: raw files in, checked train, validation and test rows out."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.config.schema import DataConfig
from ctrflow.data.columns import Column
from ctrflow.data.copies import find_copy
from ctrflow.data.files import check_header, find_files, read_file
from ctrflow.data.parts import PARTS, Part, assign
from ctrflow.errors import CtrflowError, InputError
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import digest, file_digest, run_stage

PARTITION_ROWS = 131_072
PREVIEW_CELLS = 10_000_000


class SourceFile(Record):
    name: str
    sha256: str


class SplitSummary(StoredRecord):
    FILE: ClassVar[str] = "split.json"

    files: tuple[SourceFile, ...]
    label: Column
    time: Column | None
    rows: dict[Part, int]
    clicks: dict[Part, int]
    tuned_until: float | None  # the latest time among train and validation rows

    @property
    def fingerprint(self) -> str:
        return digest([file.sha256 for file in self.files])


@dataclass(frozen=True)
class Source:
    """The raw files as they were at one moment, and how to split them."""

    config: DataConfig
    paths: tuple[Path, ...]
    digests: tuple[str, ...]
    stamps: tuple[tuple[int, int], ...]

    @classmethod
    def open(cls, config: DataConfig, base: Path) -> "Source":
        paths = tuple(find_files(config.path, base))
        stamps = tuple(map(_stamp, paths))
        return cls(config, paths, tuple(map(file_digest, paths)), stamps)


def preview(config: DataConfig, base: Path, columns: Sequence[Column]) -> None:
    """Find bad input within seconds: check every header and the first rows, and split small data on trial."""
    paths = find_files(config.path, base)
    label, time, columns = _with_label_and_time(config, columns)
    for path in paths:
        check_header(path, columns)
    tables, cells = [], 0
    for table in (table for path in paths for table in read_file(path, columns)):
        tables.append(table.select([column.key for column in (label, time) if column]))
        cells += len(table) * len(columns)
        if cells > PREVIEW_CELLS:
            return
    assign(tables, config, label, time)


def split_data(source: Source, columns: Sequence[Column]) -> Path:
    """A folder with `<part>/<n>.parquet`. Within a part, rows keep the order of the files."""
    config = source.config
    label, time, columns = _with_label_and_time(config, columns)

    def build(folder: Path) -> None:
        # Where the cuts fall is known only after the last row, so checked rows wait on disk.
        file_rows = dict.fromkeys(source.paths, 0)
        _write(folder / "all", _read_counting(file_rows, columns))
        for path, stamp in zip(source.paths, source.stamps, strict=True):
            if _stamp(path) != stamp:
                raise CtrflowError(f"{path} changed during the run. Run again once it is complete.")
        unsplit = sorted((folder / "all").iterdir())
        keys = [column.key for column in (label, time) if column]
        assigned = assign((_read(path, keys) for path in unsplit), config, label, time)
        if not time and (rows := find_copy(map(_read, unsplit), columns, label, assigned.part)):
            original, copy = (_place(row, file_rows) for row in rows)
            raise InputError(
                f"{copy}: the rows from here repeat those from {original}, so the model would be tested on "
                "rows that it has learnt. Remove the copy, or set data.time."
            )
        for number, part in enumerate(PARTS):
            _write(folder / part, _select(unsplit, assigned.part == number))
        shutil.rmtree(folder / "all")
        SplitSummary(
            files=tuple(
                SourceFile(name=p.name, sha256=d) for p, d in zip(source.paths, source.digests, strict=True)
            ),
            label=label,
            time=time,
            rows=assigned.rows,
            clicks=assigned.clicks,
            tuned_until=assigned.tuned_until,
        ).write(folder)

    return run_stage("split", [source.digests, columns, config.time, config.split], build)


def partitions(split: Path, part: Part) -> list[Path]:
    return sorted((split / part).glob("*.parquet"))


def read_part(split: Path, *parts: Part) -> Iterator[pa.Table]:
    return (_read(path) for part in parts for path in partitions(split, part))


def _with_label_and_time(
    config: DataConfig, columns: Sequence[Column]
) -> tuple[Column, Column | None, list[Column]]:
    label = Column(name=config.label, role="label")
    time = Column(name=config.time, role="time") if config.time else None
    return label, time, sorted({label, *([time] if time else []), *columns}, key=lambda column: column.key)


def read_column(split: Path, part: Part, column: Column) -> np.ndarray:
    return np.concatenate([_read(path, [column.key])[0].to_numpy() for path in partitions(split, part)])


def _read_counting(file_rows: dict[Path, int], columns: Sequence[Column]) -> Iterator[pa.Table]:
    for path in file_rows:
        for table in read_file(path, columns):
            file_rows[path] += len(table)
            yield table


def _place(row: int, file_rows: dict[Path, int]) -> str:
    for path, rows in file_rows.items():
        if row < rows:
            return f"{path}, row {row + 1}"
        row -= rows
    raise IndexError(row)


def _select(paths: Sequence[Path], chosen: np.ndarray) -> Iterator[pa.Table]:
    start = 0
    for path in paths:
        stop = start + pq.read_metadata(path).num_rows
        if chosen[start:stop].any():
            yield _read(path).filter(chosen[start:stop])
        start = stop


def _read(path: Path, keys: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(path).read(keys)


def _write(folder: Path, tables: Iterable[pa.Table]) -> None:
    folder.mkdir()
    for number, table in enumerate(_regroup(tables)):
        pq.write_table(table, folder / f"{number:06}.parquet")


def _regroup(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Partitions of one size, so that results do not depend on how the raw rows were cut into files."""
    waiting = None
    for table in tables:
        waiting = table if waiting is None else pa.concat_tables([waiting, table])
        while len(waiting) >= PARTITION_ROWS:
            yield waiting[:PARTITION_ROWS]
            waiting = waiting[PARTITION_ROWS:]
    if waiting:
        yield waiting


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
