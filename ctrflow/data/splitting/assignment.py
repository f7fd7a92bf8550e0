"""Assigning rows to the three *parts* of a split: train, validation and test.

The rows are read a few times over, and are never all in memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctrflow.config.data import DataConfig, HeldOut
from ctrflow.config.values import Duration
from ctrflow.data.splitting.clocks import end_of_log, latest_before, show_time, unit_changes
from ctrflow.data.splitting.default_sizes import default_sizes
from ctrflow.data.storage.dictionaries import tally
from ctrflow.data.storage.histogram import Histogram
from ctrflow.data.tasks import Part
from ctrflow.data.types.time import EARLIEST, LATEST, may_be_digit_dates
from ctrflow.data.values.columns import label_column, label_columns, time_column, weight_column
from ctrflow.errors import InputError, TooFewRows
from ctrflow.threads import in_threads

PARTS: tuple[Part, ...] = ("train", "validation", "test")

MIN_PART_ROWS = 10
ONE_CLASS_ROWS = 1000  # a part with fewer rows may lack a click by chance
# A run of one label shows sorting if it is longer than this share of a part, and this unlikely by chance.
SORTED_SHARE, SORTED_CHANCE = 0.1, 1e-20

Tables = Callable[[], Iterable[pa.Table]]  # each call starts again from the first row


@dataclass(frozen=True)
class Assignment:
    """Where the parts of a split begin, and what each part holds."""

    cuts: tuple[float, float, float]  # the first time, or position, of validation, test and withheld rows
    rows: dict[Part, int]
    clicks: dict[Part, int]
    click_rates: dict[Part, float]  # weighted
    withheld: int  # rows whose clicks may still come
    trained_until: float | None  # the latest time among the train rows
    tuned_until: float | None  # the latest time among the train and validation rows
    tested_until: float | None  # the latest time among the test rows


def assign_parts(tables: Tables, config: DataConfig, closed_until: float = math.inf) -> Assignment:
    """Finds the cuts that `data.split` and `data.label_delay` ask for.

    Rows after the time `closed_until` are withheld too, since their windows under `data.events` are open.
    Raises TooFewRows if more rows could make the split usable, and InputError for any other unusable split.
    """
    total = sum(map(len, tables()))
    sizes = config.split or default_sizes(tables(), label_columns(config))
    shares = [size for size in (sizes.validation, sizes.test) if isinstance(size, float)]
    least = round(MIN_PART_ROWS / min([*shares, 1 - sum(shares), 1 / 3]))
    if total < least:
        raise TooFewRows(
            f"{config.origin} has too few rows: {total:,}. Each part of the split needs {MIN_PART_ROWS}, "
            f"so give at least {least:,}, or change data.split."
        )
    if config.time:
        cuts = _time_cuts(
            lambda: (times for _, times in with_split_order(tables(), config)), sizes, config, closed_until
        )
    else:
        cuts = (round(total * (1 - sum(shares))), round(total * (1 - shares[1])), math.inf)

    label, weight = label_column(config), weight_column(config)

    def sums(item: tuple[pa.Table, np.ndarray]) -> tuple[np.ndarray, np.ndarray, list[float]]:
        """Returns the rows and their weights by part and class, and the latest row before each cut."""
        table, order = item
        cells = 2 * parts_of(order, cuts) + table[label.key].to_numpy()
        rows = tally(cells, 8)
        latest = [float(order[order < cut].max(initial=-math.inf)) for cut in cuts]
        return rows, np.bincount(cells, table[weight.key].to_numpy(), 8) if weight else rows, latest

    *by_class, latest = zip(*in_threads(sums, with_split_order(tables(), config)), strict=True)
    counts, weights = (np.sum(some, axis=0).reshape(4, 2) for some in by_class)
    trained_until, tuned_until, tested_until = np.max(latest, axis=0).tolist()
    rows, clicks = counts.sum(axis=1).tolist(), counts[:, 1].tolist()
    for name, part_rows, part_clicks in zip(PARTS, rows, clicks, strict=False):
        if part_clicks in (0, part_rows):
            advice = "Add data or change data.split."
            if label.positive and not any(clicks):
                advice = "No row has a value in data.positive: check its spelling."
            elif not config.time:
                advice += " If the rows are sorted by label, shuffle them or set data.time."
            raise (TooFewRows if part_rows < ONE_CLASS_ROWS else InputError)(
                f"{config.origin}, column {label.name}: all {part_rows:,} {name} rows are of one class "
                f"({int(part_clicks > 0)}), so AUC is undefined. {advice}"
            )
    _refuse_weightless(counts, weights, config)
    if not config.time:
        _refuse_sorted_labels(tables, cuts, counts, config)
    return Assignment(
        cuts,
        dict(zip(PARTS, rows, strict=False)),
        dict(zip(PARTS, clicks, strict=False)),
        {name: float(weights[n, 1] / weights[n].sum()) for n, name in enumerate(PARTS)},
        withheld=rows[3],
        trained_until=trained_until if config.time else None,
        tuned_until=tuned_until if config.time else None,
        tested_until=tested_until if config.time else None,
    )


def parts_of(order: np.ndarray, cuts: tuple[float, float, float]) -> np.ndarray:
    """Returns [rows] int32: each row's index in PARTS, or 3 if it is withheld. `order` is what is cut."""
    return (order >= cuts[0]).astype(np.int32) + (order >= cuts[1]) + (order >= cuts[2])


def with_split_order(tables: Iterable[pa.Table], config: DataConfig) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yields each table with the numbers that its rows are split by: their times, or else their positions."""
    time, start = time_column(config), 0
    for table in tables:
        yield table, table[time.key].to_numpy() if time else np.arange(start, start + len(table), dtype=float)
        start += len(table)


def _refuse_sorted_labels(
    tables: Tables, cuts: tuple[float, ...], counts: np.ndarray, config: DataConfig
) -> None:
    """Raises InputError if a cut falls in a long run of one label. `counts` is [parts, classes].

    A cut through rows that are sorted by label gives the parts different click rates, and the model would be
    calibrated to the wrong one.
    """
    label, edges = label_column(config), np.array(cuts[:2], np.int64)
    # The nearest change of label before each cut and after it, and the label between them.
    starts, ends, values = np.zeros(2, np.int64), np.full(2, counts.sum()), np.zeros(2, np.int64)
    position, last = 0, -1
    for labels in (table[label.key].to_numpy() for table in tables()):
        changes = position + np.flatnonzero(np.diff(labels, prepend=last))
        for number, edge in enumerate(edges):
            starts[number] = changes[changes <= edge].max(initial=starts[number])
            ends[number] = changes[changes > edge].min(initial=ends[number])
            if position <= edge < position + len(labels):
                values[number] = labels[edge - position]
        position, last = position + len(labels), labels[-1]
    shares = counts.sum(axis=0) / counts.sum()
    for part, start, end, value in zip((1, 2), starts, ends, values, strict=True):
        if end - start > SORTED_SHARE * counts[part].sum() and shares[value] ** (end - start) < SORTED_CHANCE:
            raise InputError(
                f"{config.origin}, column {label.name}: {end - start:,} successive rows have the label "
                f"{value}, and the {PARTS[part]} rows begin among them, so they have the wrong click "
                "rate. If the files are sorted by label, shuffle the rows of each or set data.time."
            )


def _refuse_weightless(counts: np.ndarray, weights: np.ndarray, config: DataConfig) -> None:
    """Raises InputError if a part has no weight in some class. Both arrays are [parts, classes]."""
    for name, rows, is_zero in zip(PARTS, counts, weights == 0, strict=False):
        if is_zero.any():
            kind = "rows" if is_zero.all() else "clicks" if is_zero[1] else "non-clicks"
            result = "nothing can be learnt" if name == "train" else "AUC is undefined"
            raise InputError(
                f"{config.origin}, column {config.weight}: all {rows[is_zero].sum():,} {name} {kind} have "
                f"weight 0, so {result}. Fix the weights, or change data.split."
            )


def _time_cuts(
    times: Callable[[], Iterable[np.ndarray]], sizes: HeldOut, config: DataConfig, closed_until: float
) -> tuple[float, float, float]:
    """Returns the first time of the validation, test and withheld rows, counting back from the log's end.

    Rows of one time stay together, so a share's cut moves to the nearest change of time that leaves no part
    empty.
    """
    where, histogram = f"{config.origin}, column {config.time}", Histogram().add_all(times())
    newest = max(float(some.max()) for some in times())
    starts = histogram.starts
    _check_times(starts, newest, may_be_digit_dates(times()), config, where)

    def rows_before(cut: float) -> int:
        return sum(int(np.count_nonzero(some < cut)) for some in times())

    # Stragglers after the end of the log are withheld if any rows are, and are otherwise tested on.
    has_duration = config.label_delay or sizes.has_durations
    end = (end_of_log(times) if has_duration else newest) - (
        config.label_delay.seconds if config.label_delay else 0
    )
    cuts = [math.nextafter(min(end if config.label_delay else math.inf, closed_until), math.inf)]
    end = min(end, closed_until)
    total = later = rows_before(cuts[0])
    for name, size, parts_before in (("test", sizes.test, 2), ("validation", sizes.validation, 1)):
        if isinstance(size, Duration):
            end -= size.seconds
            cut = math.nextafter(end, math.inf)
        else:
            edges, before = _changes_near(later - size * total, histogram, times)
            usable = np.flatnonzero((before < later) & (np.arange(len(edges)) >= parts_before))
            cut = (
                edges[usable[np.abs(before[usable] - (later - size * total)).argmin()]]
                if len(usable)
                else -math.inf
            )
            end = latest_before(cut, times) if has_duration else end
        earlier = rows_before(cut)
        if not earlier or earlier == later:
            short = f"no {name} rows" if earlier else "no rows to train on"
            keys = "data.split or data.label_delay" if config.label_delay else "data.split"
            span = f"{show_time(starts[0])} to {show_time(newest)}"
            if closed_until < newest:
                span += f", and the rows after {show_time(closed_until)} wait for their clicks"
                keys += " or the window in data.events"
            raise TooFewRows(f"{where}: times run from {span}, which leaves {short}. Change {keys}.")
        cuts, later = [float(cut), *cuts], earlier
    return cuts[0], cuts[1], cuts[2]


def _changes_near(
    rank: float, histogram: Histogram, times: Callable[[], Iterable[np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns times at which a part could start, and the count of rows before each.

    The times are coarse, except around the row of this `rank`, where every distinct time is included.
    """
    edges, before = histogram.starts, histogram.before
    while not histogram.is_exact:
        cell = max(int(np.searchsorted(before, rank, "right")) - 1, 0)
        low, high = edges[cell], edges[cell + 1] if cell + 1 < len(edges) else math.inf
        histogram = Histogram()
        for some in times():
            histogram.add(some[(low <= some) & (some < high)])
        edges = np.concatenate([edges[: cell + 1], histogram.starts[1:], edges[cell + 1 :]])
        before = np.concatenate([before[:cell], before[cell] + histogram.before, before[cell + 1 :]])
    return edges, before


def _check_times(times: np.ndarray, newest: float, is_packed: bool, config: DataConfig, where: str) -> None:
    """Raises InputError if the times are too few to split by, or if their unit is mixed or unknown."""
    if len(times) < 3:
        raise TooFewRows(
            f"{where}: {len(times)} different times cannot be split into three parts. "
            "Use a finer time column, or leave out data.time to split in file order."
        )
    if len(jumps := np.flatnonzero(unit_changes(times[:-1], times[1:]))):
        raise InputError(
            f"{where}: times jump from {show_time(times[jumps[0]])} to {show_time(times[jumps[0] + 1])}, "
            "so they mix units. Write them all in one way."
        )
    if config.time_format:
        return
    # Numbers of some sizes were scaled to seconds. If a counter runs through those sizes, its order is lost.
    if newest > 5e10 and ((times >= EARLIEST) & (times < LATEST)).any():
        raise InputError(f"{where}: the times' unit cannot be told. Set data.time_format to s, ms, us or ns.")
    if not config.needs_clock:
        return
    if not EARLIEST <= newest < LATEST or is_packed:
        raise InputError(
            f"{where}: a duration needs real times, and {newest:.15g} is not clearly one. "
            'Set data.time_format to its unit (s, ms, us, ns), or to its pattern, such as "%Y%m%d%H".'
        )
