"""Checking the events that a client posts, as the rows of the training log were checked."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.dedup.identity import Identity
from ctrflow.data.readers.frames import SOURCE, read_rows
from ctrflow.data.side_tables import own_columns
from ctrflow.data.splitting.clocks import CLOCK_SLACK, show_time
from ctrflow.data.types.time import EARLIEST
from ctrflow.data.values.columns import Column, fold
from ctrflow.errors import InputError, quote
from ctrflow.features.encoder.selecting import ColumnSelector, Request, as_list
from ctrflow.features.live.definitions import Definitions
from ctrflow.features.live.events import Channel, with_clicks
from ctrflow.serving.live.entries import EventBatch
from ctrflow.serving.protocol.limits import check_rows, check_values

_BULK_ROWS = 64  # from this many rows on, Arrow checks a column of one type faster than Python does


class Fault(NamedTuple):
    """Why one event cannot be counted."""

    cause: str
    remedy: str
    column: str

    def at(self, file: str, row: int) -> InputError:
        """Returns the error for an event in this row of a file, counted from 1."""
        return InputError(self.cause, self.remedy, file=file, row=row, column=self.column)


class EventReader:
    """Checks posted events for bundles that have live features.

    An event needs the columns that the first bundle counts. Those of the others are kept if they are sent,
    and so are the model's other id columns, which a later version may count by.
    """

    def __init__(self, bundles: Sequence[Bundle]) -> None:
        assert bundles[0].live
        self._live = bundles[0].live
        definitions, main_label = self._live.definitions, self._live.definitions.labels[0]
        self.required = own_columns(definitions.event_columns, bundles[0].manifest.data.carried_tables)
        self.required += [main_label] * (main_label.name not in definitions.separate_clicks)
        wanted = [column for bundle in bundles for column in _kept_columns(bundle)]
        self.optional = [column for column in dict.fromkeys(wanted) if column not in self.required]
        self._click_times = definitions.own_click_times
        self._for_rows = _selector(self.required, [*self.optional, *self._click_times.values()])
        clicked = [label for label in definitions.labels if label.name in definitions.separate_clicks]
        timed = [clicks.time for clicks in definitions.separate_clicks.values() if clicks.time]
        self._of_clicks, self._for_clicks = clicked + timed, _selector(definitions.id, clicked + timed)
        # Only log rows need these columns, so a body with one of them is never read as clicks.
        in_clicks = {fold(column.name) for column in (*definitions.id, *self._of_clicks)}
        self._of_rows_alone = [column for column in self.required if fold(column.name) not in in_clicks]

    def read(self, rows: Any) -> EventBatch:
        """Returns the batch of a list of records or a dict of columns.

        The first bad event raises an InputError that names its row and its column.
        """
        definitions = self._live.definitions
        try:
            request = self._for_rows.select(rows)
        except InputError as error:
            if (clicks := self._read_clicks(rows, error)) is None:
                raise
            return clicks
        table = _checked(request, self.required, [*self.optional, *self._click_times.values()])
        newest = self._live.limits.newest / 1000
        _refuse_first(bad_rows(table, definitions, newest))
        for column in self._click_times.values():
            _refuse_first(_wrong_times(table, column, newest))
        table = with_clicks(table, definitions, self._click_times)
        return EventBatch.of("rows", Channel.POSTED, table, [*self.required, *self.optional])

    def _read_clicks(self, rows: Any, as_rows: InputError) -> EventBatch | None:
        """Returns the batch of clicks that came without their rows, or None if these are no such clicks.

        `as_rows` says why they are no log rows.
        """
        definitions = self._live.definitions
        if not self._of_clicks:
            return None
        try:
            request = self._for_clicks.select(rows)
            sent = _selector(definitions.id, self._of_rows_alone).select(rows).cells
        except InputError:
            return None
        given = [column for column in self._of_clicks if column.name in request.cells]
        if surplus := [quote(column.name) for column in self._of_rows_alone if column.name in sent]:
            if not given:
                return None
            raise InputError(
                f"{as_rows} If these are clicks and not log rows, leave out {', '.join(surplus)}."
            )
        table = _checked(request, definitions.id, self._of_clicks)
        # A time column that other labels or the log use too says when, but not what was clicked.
        times = {name: clicks.time for name, clicks in definitions.separate_clicks.items() if clicks.time}
        labels = [label.name for label in definitions.labels if label.key in table.column_names]
        times = {
            name: column for name, column in times.items() if name in labels or name in self._click_times
        }
        table = with_clicks(table, definitions, times)
        if not any(label.key in table.column_names for label in definitions.labels):
            named = " or ".join(map(quote, definitions.separate_clicks))
            raise InputError(f"{as_rows} If these are clicks and not log rows, add {named} with the value 1.")
        _refuse_first(_empty_ids(table, definitions))
        for column in times.values():
            _refuse_first(_wrong_times(table, column, self._live.limits.newest / 1000))
        is_blank = np.all([table[column.key].is_null().to_numpy() for column in given], axis=0)
        blank = Fault("the click has neither a time nor a label.", "Fill it.", given[0].name)
        _refuse_first(dict.fromkeys(np.flatnonzero(is_blank).tolist(), blank))
        return EventBatch.of("clicks", Channel.POSTED, table, [*definitions.id, *definitions.labels])


def bad_rows(table: pa.Table, definitions: Definitions, newest: float) -> dict[int, Fault]:
    """Returns the fault of each log row that has a wrong time or an empty id, by the row's index.

    `newest` is the time of the model's newest row, in seconds.
    """
    faults = _empty_ids(table, definitions) | _wrong_times(table, definitions.time, newest)
    return dict(sorted(faults.items()))


def _wrong_times(table: pa.Table, column: Column, newest: float) -> dict[int, Fault]:
    """Finds the times in a column that are no dates, or are far ahead of both the clock and `newest`.

    The table may lack the column.
    """
    if column.key not in table.column_names:
        return {}
    times, latest = table[column.key].to_numpy(), max(time.time(), newest) + CLOCK_SLACK
    # Seconds that are read as milliseconds fall in 1970. Only a log that is so early itself may have them.
    earliest = -np.inf if column.time_format and newest < EARLIEST else EARLIEST
    return {
        row: Fault(
            f"{show_time(times[row])} is in the future."
            if times[row] > latest
            else f"the time is read as {times[row]:.15g} seconds since 1970, which is far before the log.",
            "Check the sender's clock, and the time's unit.",
            column.name,
        )
        for row in np.flatnonzero((times < earliest) | (times > latest)).tolist()
    }


def _empty_ids(table: pa.Table, definitions: Definitions) -> dict[int, Fault]:
    identity = Identity.of_ids(definitions.id, definitions.time)
    rows = np.flatnonzero(identity.is_empty(table)).tolist()
    return {row: Fault("the event's id is empty.", "Fill it.", identity.columns[0].name) for row in rows}


def _refuse_first(faults: Mapping[int, Fault]) -> None:
    for row, fault in faults.items():
        raise fault.at(SOURCE, row + 1)


def _kept_columns(bundle: Bundle) -> list[Column]:
    assert bundle.live
    definitions, signature = bundle.live.definitions, bundle.signature
    ids = [column for column in signature.inputs if column.role == "categorical"]
    return [*definitions.event_columns, *definitions.labels, *ids]


def _selector(required: Sequence[Column], optional: Sequence[Column]) -> ColumnSelector:
    return ColumnSelector(required, [column.name for column in optional])


def _checked(request: Request, required: Sequence[Column], optional: Sequence[Column]) -> pa.Table:
    """Returns the checked table of a request's columns, in which a shared value is repeated."""
    check_rows(request.rows, "The request")
    check_values(request.rows * len(request.cells), "With its shared columns repeated, the request")
    cells = {}
    for name, given in request.cells.items():
        values = cells[name] = as_list(given) * (request.rows // max(len(given), 1))
        if len(values) >= _BULK_ROWS and set(map(type, values)) - {type(None)} in ({int}, {str}, {float}):
            with suppress(OverflowError, ValueError):  # Python names such a value's fault better
                cells[name] = pa.array(values)
    return read_rows(cells, required, optional)
