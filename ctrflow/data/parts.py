"""Which rows train, which validate and which test."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from ctrflow.config.schema import DataConfig
from ctrflow.data.columns import Column
from ctrflow.errors import InputError

Part = Literal["train", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "validation", "test")

MIN_PART_ROWS = 10


@dataclass(frozen=True)
class Assignment:
    part: np.ndarray  # each row's position in PARTS
    rows: dict[Part, int]
    clicks: dict[Part, int]
    tuned_until: float | None


def assign(tables: Iterable[pa.Table], config: DataConfig, label: Column, time: Column | None) -> Assignment:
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
    return Assignment(
        part, dict(zip(PARTS, rows, strict=True)), dict(zip(PARTS, clicks, strict=True)), tuned_until
    )


def unit_changes(before: np.ndarray | float, after: np.ndarray) -> np.ndarray:
    """Whether a time since 1970 grew as only a change of unit explains, as from seconds to milliseconds."""
    return (np.asarray(before) > 5e8) & (after > 500 * before)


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
    if len(jumps := np.flatnonzero(unit_changes(distinct[:-1], distinct[1:]))):
        raise InputError(
            f"{config.path}, column {config.time}: times jump from {distinct[jumps[0]]:.0f} to "
            f"{distinct[jumps[0] + 1]:.0f}, so they mix units. Use one throughout; dates count as seconds."
        )
    ends = np.cumsum(counts)
    first = int(np.abs(ends[:-2] - cuts[0]).argmin())
    second = first + 1 + int(np.abs(ends[first + 1 : -1] - cuts[1]).argmin())
    return distinct[[first, second]]
