"""The geometry of a plot over time, which templates/plot.html draws as SVG."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from ctrflow.serving.observability.traffic_history import DAY
from ctrflow.serving.status.exchange import Span
from ctrflow.wording import moment

WIDTH, HEIGHT = 360, 170  # about a phone's width in pixels, so that the labels keep their size
LEFT, RIGHT, TOP, BOTTOM = 44, 354, 14, 150  # the edges of the area that has the data
MIN_MARK_GAP = 26  # between the labels of two marks


class Series(NamedTuple):
    """One line, or one layer of the bars."""

    title: str
    colour: str  # a class of the page's style sheet
    values: dict[int, float]  # by the start of their interval, in seconds since 1970


class Label(NamedTuple):
    """A text at a position along one axis."""

    at: float
    text: str


class Box(NamedTuple):
    """One bar's layer."""

    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class Plot:
    """Lines, or stacked bars, over a span of time that ends with the interval that holds `now`."""

    title: str
    series: Sequence[Series]
    span: Span
    now: float
    write: Callable[[float], str]  # writes a value with its unit
    if_empty: str  # the text that stands in for a plot without values
    changes: Mapping[float, str]  # the changes of the champion, by time
    has_bars: bool = False
    reference: Label | None = None  # a value to draw a dashed line at, and its title
    starts_at_zero: bool = True
    joins_gaps: bool = False  # whether a line goes on through the intervals that have no value

    @cached_property
    def shown(self) -> list[Series]:
        """The series that have values in the span, without their other values."""
        cut = (s._replace(values={t: v for t, v in s.values.items() if self._holds(t)}) for s in self.series)
        return [series for series in cut if series.values]

    @property
    def value_labels(self) -> list[Label]:
        """The labels of the vertical axis."""
        return [Label(self.y(value), self.write(value)) for value in self._ticks]

    @property
    def time_labels(self) -> list[Label]:
        """The labels of the time axis, in UTC."""
        tick, form = self.span.tick, "%H:%M" if self.span.tick < DAY else "%b %-d"
        times = range(math.ceil(self._start / tick) * tick, self._start + self.span.seconds, tick)
        labels = (Label(self._x(time), f"{datetime.fromtimestamp(time, UTC):{form}}") for time in times)
        return [label for label in labels if label.at < RIGHT - 10]

    @property
    def marks(self) -> list[Label]:
        """The changes of the champion. Where they crowd, only the newest has its text."""
        marks, free_until = [], math.inf
        for time, text in sorted(self.changes.items(), reverse=True):
            if self._holds(time):
                has_room = (x := self._x(time)) < free_until
                marks.append(Label(x, text * has_room))
                free_until = x - MIN_MARK_GAP if has_room else free_until
        return marks

    def bars(self) -> Iterator[tuple[Series, Box]]:
        """Yields each layer of each bar. A bar is at least a pixel high, so that one request shows."""
        tops = dict[int, float]()
        for series in self.shown:
            for time, value in series.values.items():
                height = max(BOTTOM - self.y(value), 0 if time in tops else 1)
                tops[time] = round(tops.get(time, BOTTOM) - height, 1)
                yield (
                    series,
                    Box(self._x(time), tops[time], round(0.8 * self.step_width, 1), round(height, 1)),
                )

    def line(self, series: Series) -> str:
        """Returns a series as SVG path data."""
        return "".join("M" + "L".join(points) for points in self._stretches(series))

    def dots(self, series: Series) -> str:
        """Returns SVG path data for the last value of each unbroken stretch, so that a lone value shows."""
        return "".join(f"M{points[-1]}h0" for points in self._stretches(series))

    @property
    def tooltips(self) -> list[Label]:
        """For each interval that has values: its left edge, and its values in words."""
        labels = []
        for time in sorted({time for series in self.shown for time in series.values}):
            lines = [f"{s.title}: {self.write(s.values[time])}" for s in self.shown if time in s.values]
            labels.append(
                Label(self._x(time), "\n".join([moment(datetime.fromtimestamp(time, UTC)), *lines]))
            )
        return labels

    @property
    def step_width(self) -> float:
        """The width of one interval."""
        return round((RIGHT - LEFT) * self.span.step / self.span.seconds, 2)

    def y(self, value: float) -> float:
        """Returns the height at which a value is drawn."""
        low, high = self._ticks[0], self._ticks[-1]
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    def _stretches(self, series: Series) -> list[list[str]]:
        stretches: list[list[str]] = []
        for time, value in sorted(series.values.items()):
            if not (stretches and (self.joins_gaps or time - self.span.step in series.values)):
                stretches.append([])
            stretches[-1].append(f"{self._x(time + self.span.step / 2)} {self.y(value)}")
        return stretches

    def _x(self, time: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (time - self._start) / self.span.seconds, 1)

    def _holds(self, time: float) -> bool:
        return self._start <= time < self._start + self.span.seconds

    @cached_property
    def _start(self) -> int:
        return self.span.start(self.now)

    @cached_property
    def _ticks(self) -> list[float]:
        """Three to five round values that cover the data. Bars count things, so theirs are whole."""
        values = [value for series in self.shown for value in series.values.values()]
        if self.has_bars:
            times = {time for series in self.shown for time in series.values}
            values = [sum(series.values.get(time, 0) for series in self.shown) for time in times]
        values += [self.reference.at] if self.reference else []
        low, high = (0, max(values)) if self.starts_at_zero else (min(values) - 0.005, max(values) + 0.005)
        rough = max((high - low) / 3, 1 if self.has_bars else 1e-9)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        return [step * number for number in range(first, max(math.ceil(high / step), first + 1) + 1)]
