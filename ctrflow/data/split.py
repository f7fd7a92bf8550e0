"""The split stage: raw files in, checked train, validation and test rows out."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.config.schema import DataConfig
from ctrflow.data.columns import Column
from ctrflow.data.files import check_header, find_files, read_file
from ctrflow.errors import CtrflowError, InputError
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import digest, file_digest, run_stage

Part = Literal["train", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "validation", "test")

MIN_PART_ROWS = 10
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
    _assign(tables, config, label, time)


def split_data(source: Source, columns: Sequence[Column]) -> Path:
    """A folder with `<part>/<n>.parquet`. Within a part, rows keep the order of the files."""
    config = source.config
    label, time, columns = _with_label_and_time(config, columns)

    def build(folder: Path) -> None:
        # Where the cuts fall is known only after the last row, so checked rows wait on disk.
        _write(folder / "all", (table for path in source.paths for table in read_file(path, columns)))
        for path, stamp in zip(source.paths, source.stamps, strict=True):
            if _stamp(path) != stamp:
                raise CtrflowError(f"{path} changed during the run. Run again once it is complete.")
        unsplit = sorted((folder / "all").iterdir())
        keys = [column.key for column in (label, time) if column]
        assigned = _assign((_read(path, keys) for path in unsplit), config, label, time)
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


@dataclass(frozen=True)
class _Assignment:
    part: np.ndarray  # each row's position in PARTS
    rows: dict[Part, int]
    clicks: dict[Part, int]
    tuned_until: float | None


def _assign(
    tables: Iterable[pa.Table], config: DataConfig, label: Column, time: Column | None
) -> _Assignment:
    if not (tables := list(tables)):
        raise InputError(f"{config.path} has too few rows: there are none.")
    table = pa.concat_tables(tables)
    cuts = np.rint(np.cumsum(config.split[:2]) * len(table)).astype(np.int64)
    sizes = np.diff([0, *cuts, len(table)])
    if sizes.min() < MIN_PART_ROWS:
        raise InputError(
            f"{config.path} has too few rows: {len(table):,}. Each part of the split needs {MIN_PART_ROWS}, "
            f"so give at least {round(MIN_PART_ROWS / min(config.split)):,}, or change data.split."
        )
    part, tuned_until = np.repeat(np.arange(3, dtype=np.int8), sizes), None
    if time:
        times = table[time.key].to_numpy()
        last = _last_times(times, cuts, config)
        part, tuned_until = np.searchsorted(last, times).astype(np.int8), float(last[1])
    rows = np.bincount(part, minlength=3).tolist()
    clicks = np.bincount(part[table[label.key].to_numpy() == 1], minlength=3).tolist()
    for name, part_rows, part_clicks in zip(PARTS, rows, clicks, strict=True):
        if part_clicks in (0, part_rows):
            raise InputError(
                f"{config.path}, column {label.name}: all {part_rows:,} {name} rows are of one class "
                f"({int(part_clicks > 0)}), so AUC is undefined. Add data or change data.split; "
                "if the rows are sorted by label, shuffle them or set data.time."
            )
    return _Assignment(
        part, dict(zip(PARTS, rows, strict=True)), dict(zip(PARTS, clicks, strict=True)), tuned_until
    )


def _last_times(times: np.ndarray, cuts: np.ndarray, config: DataConfig) -> np.ndarray:
    """The last time in train and in validation. Rows of one time stay together, so each cut moves to the
    nearest change of time that leaves no part empty.
    """
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < 3:
        raise InputError(
            f"{config.path}, column {config.time}: {len(distinct)} different times cannot be split into "
            "three parts. Use a finer time column, or leave out data.time to split in file order."
        )
    ends = np.cumsum(counts)
    first = int(np.abs(ends[:-2] - cuts[0]).argmin())
    second = first + 1 + int(np.abs(ends[first + 1 : -1] - cuts[1]).argmin())
    return distinct[[first, second]]


def _with_label_and_time(
    config: DataConfig, columns: Sequence[Column]
) -> tuple[Column, Column | None, list[Column]]:
    label = Column(name=config.label, role="label")
    time = Column(name=config.time, role="time") if config.time else None
    return label, time, sorted({label, *([time] if time else []), *columns}, key=lambda column: column.key)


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
