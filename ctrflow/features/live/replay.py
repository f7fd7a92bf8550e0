"""Replaying a log: giving each row the live features that a server would have had at that row's time.

The rows may lie in any order, and are never all in memory. They are cut into *periods* of time, in three
steps.

1. Each partition is turned into events and into look-ups, and both are sorted by period. A look-up belongs to
   the period of its cutoff.
2. One pass goes through the periods in order. It adds a period's events to the state, and answers its
   look-ups.
3. Each partition's answers are put back into the order of its rows.

The first and the last step run on every thread or Dask worker, and the pass runs on one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.hashing import mix
from ctrflow.data.storage.partitions import PARTITION_BAG_IDS, read_partition, write_partition
from ctrflow.data.storage.shuffle import GroupedFile, read_group, write_grouped
from ctrflow.data.storage.sorting import inverse_order
from ctrflow.features.executors import Executor
from ctrflow.features.live.definitions import Definitions
from ctrflow.features.live.events import LONG_AGO, NEVER, Channel, Events, milliseconds
from ctrflow.features.live.state.counters import MAX_AGE
from ctrflow.features.live.state.state import NO_FEED, LiveState, LiveValues
from ctrflow.progress import Advance, progress
from ctrflow.stages import start_flushing
from ctrflow.threads import ahead, in_threads

T = TypeVar("T")

PERIOD_ROWS = 1 << 19  # about this many rows make a period
SAMPLED_TIMES = 64  # the periods' edges are chosen from this many times for each period
# This share of the training rows gets the features of a feed that had stopped, so that the model learns how
# far to trust a stale state. The outages' lengths are spread evenly on a log scale, from MIN_OUTAGE to
# MAX_AGE.
STALE_SHARE, MIN_OUTAGE = 0.1, 600_000
# This further share of the training rows sees no event at all, like a scored row from before the horizon.
NO_FEED_SHARE = 0.01


class Partition(NamedTuple):
    """One file of checked rows that is to be replayed."""

    path: Path
    output: Path | None  # where its live features are written, or None if its rows are only events
    is_training: bool = False  # training rows must be earlier than all others
    corrections: int = 0  # its last rows that are in the starting state already, and add only their clicks
    counted_clicks: Sequence[int] = ()  # the indices of the corrections whose main label that state has


class Sorted(NamedTuple):
    """The result of the first step for one partition."""

    events: GroupedFile
    look_ups: GroupedFile


@dataclass(frozen=True)
class Replay:
    """One replay's settings, which any thread or Dask worker can work from."""

    definitions: Definitions
    scratch: Path  # an empty folder, which the caller removes
    channel: Channel = Channel.TRAINING
    start: Path | None = None  # the file of the state to go on from. Without one, the state starts empty
    start_horizon: int = LONG_AGO  # that state's horizon, before which no outage is simulated
    unfinished_from: int = NEVER  # the time from which the rows' clicks are still to come
    trained_state: Path | None = None  # where to write the state of the training rows alone
    final_state: Path | None = None  # where to write the state of all rows

    def run(self, partitions: Sequence[Partition], executor: Executor) -> None:
        """Writes each partition's `output`, with a column for each of the definitions' outputs."""
        edges, cut, sizes = self._periods(partitions)
        sorting = executor.map(partial(self._sort, edges, cut), enumerate(partitions))
        files = _collect("replay: sorting", sorting, sizes)
        with progress("replay: computing", sum(int(file.look_ups.rows[-1]) for file in files)) as advance:
            report = None if executor.client else advance  # a Dask worker cannot call into this process
            [answers] = executor.map(partial(self._pass, edges, cut, report), [files])
        wanted = [
            (number, partition.output) for number, partition in enumerate(partitions) if partition.output
        ]
        writing = executor.map(partial(_put_back, answers), wanted)
        _collect("replay: writing", writing, [sizes[number] for number, _ in wanted])

    def _periods(self, partitions: Sequence[Partition]) -> tuple[np.ndarray, int, list[int]]:
        """Returns the times at which a new period begins, and among those the end of the training rows.

        The third result is the number of rows in each partition.
        """
        samples, cut, sizes = [], -LONG_AGO, []
        for partition in partitions:
            times = read_partition(partition.path, [self.definitions.time.key])[0].to_numpy()
            sizes.append(len(times))
            samples.append(milliseconds(times[:: max(PERIOD_ROWS // SAMPLED_TIMES, 1)]))
            cut = cut if partition.is_training else min(cut, int(milliseconds(times.min())))
        edges = np.union1d(np.sort(np.concatenate(samples))[SAMPLED_TIMES::SAMPLED_TIMES], [cut])
        return edges, cut, sizes

    def _sort(self, edges: np.ndarray, cut: int, item: tuple[int, Partition]) -> Sorted:
        number, partition = item
        table, definitions = read_partition(partition.path), self.definitions
        events = Events.of_rows(table, definitions)
        events.is_row[len(table) - partition.corrections :] = False
        events.clicks[0, list(partition.counted_clicks)] = NEVER
        moments, outages = events.times, np.zeros(len(table), np.int64)
        seen_until = events.times - milliseconds(definitions.config.lag.seconds)
        if partition.is_training:
            # A training row may share its time with the first held-out row, and must be in the trained state.
            moments = np.minimum(moments, cut - 1)
            drawn, has_no_feed = _draw_outages(events.ids)
            drawn = np.clip(seen_until - self.start_horizon - 1, 0, drawn)
            seen_until, outages = seen_until - drawn, np.where(has_no_feed, NO_FEED, drawn)
        look_ups = {
            "partition": np.full(len(table), number, np.int32),
            "row": np.arange(len(table), dtype=np.int32),
            "time": events.times,
            "outage": outages,
            **_named("hash", events.hashes[: len(definitions.keys)]),
        }
        rows = len(table) if partition.output else 0
        return Sorted(
            write_grouped(self._as_table(events, table), moments, edges, self._file("events", number)),
            write_grouped(
                pa.table(look_ups)[:rows], seen_until[:rows], edges, self._file("look-ups", number)
            ),
        )

    def _file(self, kind: str, number: int) -> Path:
        return self.scratch / f"{kind}-{number}.arrow"

    def _as_table(self, events: Events, rows: pa.Table) -> pa.Table:
        definitions = self.definitions
        valued = {definitions.place_of(history.of) for history in definitions.config.histories.values()}
        return pa.table(
            {
                "id": events.ids,
                "time": events.times,
                "is_row": events.is_row,
                **_named("hash", events.hashes),
                **_named("click", events.clicks),
                **{f"text {place}": rows[definitions.inputs[place].key] for place in sorted(valued)},
            }
        )

    def _pass(
        self, edges: np.ndarray, cut: int, advance: Advance | None, files: Sequence[Sorted]
    ) -> list[GroupedFile]:
        """Goes through the periods in order, and returns the files of answers, grouped by partition."""
        names = ["row", *(column.key for column in self.definitions.outputs)]

        def write(item: tuple[int, tuple[pa.Table, LiveValues]]) -> GroupedFile:
            number, (look_ups, found) = item
            if advance:
                advance(len(look_ups))
            table, partitions = (
                pa.table([look_ups["row"], *found.columns()], names),
                look_ups["partition"].to_numpy(),
            )
            return write_grouped(table, partitions, np.arange(1, len(files)), self._file("answers", number))

        return list(in_threads(write, enumerate(self._answers(edges, cut, files))))

    def _answers(
        self, edges: np.ndarray, cut: int, files: Sequence[Sorted]
    ) -> Iterator[tuple[pa.Table, LiveValues]]:
        """Yields look-ups with their features, period by period, and stores the states on the way."""
        state = LiveState.open(self.definitions, self.start) if self.start else LiveState(self.definitions)
        state.await_clicks_from(self.unfinished_from)
        # Each history is two bags: its values and their details.
        longest = 2 * sum(history.last for history in self.definitions.config.histories.values())
        most_rows = min(2 * PERIOD_ROWS, PARTITION_BAG_IDS // max(longest, 1))
        ends, rows_by_end = [*edges.tolist(), NEVER], np.sum([file.events.rows[1:] for file in files], axis=0)
        for period, (events, look_ups) in enumerate(ahead(_read_periods(files, len(ends)))):
            state.add(events, self.channel)
            for some in (look_ups[start : start + most_rows] for start in range(0, len(look_ups), most_rows)):
                times, outages = some["time"].to_numpy(), some["outage"].to_numpy()
                yield some, state.look_up(_matrix(some, "hash"), times, outages=outages)
            if path := {cut: self.trained_state, NEVER: self.final_state}.get(ends[period]):
                state.save(path, now=ends[period])
                start_flushing(path)
            else:
                stored_after = ends.index(cut) if self.trained_state and ends[period] < cut else -1
                state.tidy(now=ends[period], coming=rows_by_end[stored_after] - rows_by_end[period])


def _collect(title: str, results: Iterator[T], sizes: Sequence[int]) -> list[T]:
    """Waits for each partition's result, and reports its rows as progress. `sizes` has their numbers."""
    collected = []
    with progress(title, sum(sizes)) as advance:
        for result, rows in zip(results, sizes, strict=True):
            collected.append(result)
            advance(rows)
    return collected


def _draw_outages(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each training row's simulated outage or 0, and whether the row has no feed at all.

    The order of the rows plays no part in either.
    """
    draws = mix(mix(np.zeros_like(ids), ids), ids) / 2.0**64
    is_stale, outages = draws < STALE_SHARE, np.zeros(len(ids), np.int64)
    outages[is_stale] = MIN_OUTAGE * (MAX_AGE / MIN_OUTAGE) ** (draws[is_stale] / STALE_SHARE)
    return outages, draws >= 1 - NO_FEED_SHARE


def _named(prefix: str, matrix: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{prefix} {number}": row for number, row in enumerate(matrix)}


def _matrix(table: pa.Table, prefix: str) -> np.ndarray:
    """Returns the [columns, rows] matrix that `_named` put into a table."""
    return np.stack([table[name].to_numpy() for name in table.column_names if name.startswith(prefix)])


def _read_periods(files: Sequence[Sorted], periods: int) -> Iterator[tuple[Events, pa.Table]]:
    for period in range(periods):
        rows = read_group([file.events for file in files], period)
        ids, times, is_row = (np.array(rows[name]) for name in ("id", "time", "is_row"))
        texts = tuple(whole(rows[name]).dictionary for name in rows.column_names if name.startswith("text"))
        events = Events(ids, times, _matrix(rows, "hash"), _matrix(rows, "click"), is_row, texts)
        yield events, read_group([file.look_ups for file in files], period)


def _put_back(answers: Sequence[GroupedFile], item: tuple[int, Path]) -> None:
    number, output = item
    table = read_group(answers, number)
    rows = table["row"].to_numpy()
    if (np.diff(rows) < 0).any():
        table = table.take(inverse_order(rows))
    write_partition(table.drop_columns("row"), output)
    start_flushing(output)
