"""The profile's plots: the click rate through the data, and each column in train and test rows."""

import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctrflow.data.splitting.assignment import Part
from ctrflow.data.splitting.clocks import show_time
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.data.storage.dictionaries import counts, whole
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column
from ctrflow.errors import MAX_NAME, quote
from ctrflow.progress import progress

PAGE_COLUMNS = 20
MAX_COLUMNS = 60  # profile.json has them all
TITLE_WIDTH = 40  # how many characters fit above one column's plot
COMMONEST = 6  # how many of a categorical column's values are drawn
_COMPARED: tuple[Part, ...] = ("train", "test")
_COLOURS: dict[Part, str] = {"train": "C0", "validation": "C2", "test": "C1"}


def draw_profile(
    data: SplitSummary, columns: Sequence[Column], samples: Mapping[Part, pa.Table], folder: Path
) -> None:
    """Writes click-rate.png and columns-<n>.png to `folder`, from a sample of each part."""
    drawn = sorted(columns, key=lambda column: bool(column.live))[:MAX_COLUMNS]  # raw columns come first
    with progress("profile", len(drawn), unit="columns") as advance, warnings.catch_warnings():
        # Users' names and values may be in scripts that the font lacks.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        _click_rate(data, samples).savefig(folder / "click-rate.png", dpi=90)
        for page, start in enumerate(range(0, len(drawn), PAGE_COLUMNS), 1):
            on_page = drawn[start : start + PAGE_COLUMNS]
            _page(on_page, samples).savefig(folder / f"columns-{page}.png", dpi=90)
            advance(len(on_page))


def _click_rate(data: SplitSummary, samples: Mapping[Part, pa.Table]) -> Figure:
    figure = Figure(figsize=(9, 4))
    axes, start = figure.add_axes((0.08, 0.12, 0.9, 0.8)), 0
    for part, table in samples.items():
        order = table[data.time.key].to_numpy() if data.time else np.arange(len(table))
        share = data.rows[part] / sum(data.rows.values())
        bins = np.array_split(
            table[data.label.key].to_numpy()[np.argsort(order)], min(round(30 * share) + 1, len(table))
        )
        edges = start + np.linspace(0, data.rows[part], len(bins) + 1)
        label = f"{part}, {show_time(order.min())} to {show_time(order.max())}" if data.time else part
        rates = [rows.mean() for rows in bins]
        axes.stairs(rates, edges, baseline=None, color=_COLOURS[part], label=label, lw=2)
        start += data.rows[part]
    title = f"Click rate, in a sample{', without weights' if data.weight else ''}"
    axes.set(title=title, xlabel="Rows in the order of the split", ylim=(0, None))
    axes.legend()
    return figure


def _page(columns: Sequence[Column], samples: Mapping[Part, pa.Table]) -> Figure:
    rows = -(-len(columns) // 4)
    figure = Figure(figsize=(15, 2.6 * rows))
    grid = figure.add_gridspec(
        rows, 4, left=0.07, right=0.98, top=1 - 0.2 / rows, bottom=0.2 / rows, hspace=0.7, wspace=0.4
    )
    for number, column in enumerate(columns):
        axes = figure.add_subplot(grid[number])
        cells = {part: whole(samples[part][column.key]) for part in _COMPARED}
        kind = type_of(column)
        numbers = {part: own for part, some in cells.items() if (own := kind.numbers(some)) is not None}
        if numbers:
            _spread(axes, {part: own[~np.isnan(own)] for part, own in numbers.items()})
        else:
            _commonest(axes, cells)
        if column.role == "calendar":
            axes.xaxis.set_major_formatter(lambda seconds, _: show_time(seconds)[:10])
        (axes.set_ylabel if numbers else axes.set_xlabel)("share of rows", fontsize=7)
        nulls = ", ".join(f"{kind.is_missing(some).mean():.0%} of {part}" for part, some in cells.items())
        note = f"{kind.caption}; none in {nulls}" if kind.caption else f"null in {nulls}"
        name = textwrap.fill(quote(column.name, MAX_NAME), TITLE_WIDTH)
        axes.set_title(f"{name}\n{note}", fontsize=9, parse_math=False)
        axes.tick_params(labelsize=8)
        if number == 0:
            axes.legend(fontsize=8)
    return figure


def _commonest(axes: Axes, cells: Mapping[Part, pa.Array]) -> None:
    """Draws each part's share of rows for the commonest train values."""
    values = cells["train"].dictionary.take(np.argsort(-counts(cells["train"]), kind="stable")[:COMMONEST])
    for shift, (part, some) in zip((-0.2, 0.2), cells.items(), strict=True):
        places = pc.index_in(values, some.dictionary).fill_null(len(some.dictionary)).to_numpy()
        shares = np.append(counts(some), 0)[places] / len(some)
        axes.barh(np.arange(len(values)) + shift, shares, 0.4, color=_COLOURS[part], label=part)
    axes.set_yticks(range(len(values)), [quote(value, 12)[1:-1] for value in values], parse_math=False)
    axes.invert_yaxis()
    axes.locator_params("x", nbins=3)


def _spread(axes: Axes, numbers: Mapping[Part, np.ndarray]) -> None:
    """Draws each part's share of rows in 20 bins. A long tail gets a logarithmic axis."""
    both = np.concatenate(list(numbers.values())).astype(float)
    low, middle, high = np.quantile(both, [0.001, 0.5, 0.999]) if len(both) else (0.0, 0.0, 1.0)
    edges = np.linspace(
        low, max(high, low + 1e-6 * abs(low)) if high > low else low + max(1, abs(low) / 10), 21
    )
    if high > 20 * max(abs(middle), 1):
        edges = np.sinh(np.linspace(np.arcsinh(low), np.arcsinh(high), 21))
        axes.set_xscale("function", functions=(np.arcsinh, np.sinh))
        ticks = [float(f"{edge:.0e}") for edge in edges[::6]]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    else:
        axes.locator_params("x", nbins=3)
    for part, some in numbers.items():
        shares = np.histogram(some.clip(edges[0], edges[-1]), edges)[0] / max(len(some), 1)
        axes.stairs(shares, edges, color=_COLOURS[part], label=part, lw=1.5)
    axes.locator_params("y", nbins=3)
