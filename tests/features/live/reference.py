"""Live features computed in the plainest way, from a list of all rows, as a check on the live state."""

import math

import numpy as np
import pyarrow as pa

from ctrflow.config.schema import Config
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.values.columns import click_time_key
from ctrflow.features.live.definitions import Definitions

START = 1_700_000_000
FROZEN_AFTER = 3 * 86_400
LIVE = {
    "lag": "10s",
    "expiry": "2h",
    "smoothing": 2,
    "counters": [
        {"by": "item", "windows": ["2min", "20min", "all"]},
        {"by": ["user", "item"], "windows": ["1h"]},
    ],
    "histories": {
        "liked": {"of": "item", "by": "user", "where": "clicked", "last": 3},
        "seen": {"of": "item", "by": "user", "last": 4},
    },
}


def config_of(data=None, **live):
    data = {"path": "logs", "label": ["clicked", "bought"], "time": "time"} | (data or {})
    return Config.model_validate(
        {"name": "ads", "data": data, "features": {"categorical": ["item"], "live": LIVE | live}}
    )


def definitions_of(data=None, **live):
    config = config_of(data, **live)
    return Definitions.of(config.features, config.data)


def random_rows(rng, count, click_times=False):
    """Rows in order of time: with ties, nulls, bursts, and pauses beyond the expiry and beyond three days."""
    pauses = rng.choice([0, 1, 10, 40, 900, 8000, 400_000], count, p=[0.2, 0.2, 0.1, 0.4, 0.08, 0.015, 0.005])
    rows = []
    for number, time in enumerate((START + pauses.cumsum()).tolist()):
        row = {
            "id": number,
            "time": time,
            "clicked": int(rng.random() < 0.4),
            "bought": int(rng.random() < 0.2),
        }
        row |= {
            name: None if rng.random() < 0.05 else f"{name}{rng.zipf(1.6) % 9}" for name in ("user", "item")
        }
        if click_times:
            row["clicked_at"] = time + int(rng.integers(0, 100)) if row["clicked"] else None
        rows.append(row)
    return rows


def checked(rows, definitions):
    table = read_rows(rows, [*definitions.event_columns, *definitions.labels])
    if definitions.separate_clicks:
        times = pa.array([row["clicked_at"] for row in rows], pa.float64())
        table = table.append_column(click_time_key("clicked"), times)
    return table


def expected(rows, row, definitions, outage=0):
    """Returns the numbers of `row` after all `rows`, and each history's times, values and details."""
    config, labels = definitions.config, [label.name for label in definitions.labels]
    cutoff = row["time"] - config.lag.seconds
    happenings = [(other["time"], "row", other) for other in rows]
    happenings += [
        (other.get(f"{label}_at") or other["time"], label, other)
        for other in rows
        for label in labels
        if other[label]
    ]
    seen = sorted((one for one in happenings if one[0] < cutoff - outage), key=lambda one: one[0])
    age = min(cutoff - seen[-1][0], FROZEN_AFTER) if seen else FROZEN_AFTER
    cutoff = seen[-1][0] + age if seen else cutoff

    def count(some, what):
        return sum(one[1] == what for one in some)

    def details(time, other, history):
        """Rows of one key, time and value cannot be told apart, so the first of them get all their clicks."""
        names = ["time", history.of, *history.by]
        alike = [one for one in seen if all(one[2][name] == other[name] for name in names)]
        rank = 0 if history.where else [one[2] for one in alike if one[1] == "row"].index(other)
        clicked = [count(alike, label) > rank for label in labels if not history.where]
        return int(4 * math.log2(1 + cutoff - time) + 0.5) + sum(
            128 * bit << n for n, bit in enumerate(clicked)
        )

    def spell(by, wanted=lambda one: True):
        """The key's events since its last pause of more than the expiry."""
        own = [one for one in seen if wanted(one) and all(one[2][name] == row[name] for name in by)]
        kept, later = [], cutoff
        for one in reversed(own):
            if later - one[0] > config.expiry.seconds:
                break
            kept, later = [one, *kept], one[0]
        return kept

    numbers, histories = [age], []
    for counter in config.counters:
        events, own = spell(counter.by), []
        for window in counter.windows:
            start = -math.inf
            if window != "all":
                step = window.seconds / 24
                start = (cutoff - window.seconds) // step * step
            inside = [one for one in events if one[0] >= start]
            own.append(count(inside, "row"))
            for label in labels:
                usual = count(inside, "row") * (count(seen, label) + 1) / (count(seen, "row") + 2)
                own.append((count(inside, label) + config.smoothing) / (usual + config.smoothing))
        own += [cutoff - events[0][0], cutoff - events[-1][0]] if events else [np.nan] * 2
        numbers += [np.nan] * len(own) if any(row[name] is None for name in counter.by) else own
    for history in config.histories.values():
        events = spell(history.by, lambda one, h=history: one[1] == (h.where or "row") and one[2][h.of])
        has_key = all(row[name] is not None for name in history.by)
        histories.append(
            [(time, other[history.of], details(time, other, history)) for time, _, other in events if has_key]
        )
    return numbers, histories


def assert_features(table, rows, asked, definitions, outages=None):
    """Compares a table of live features for the rows in `asked` with what all of `rows` should give."""
    assert len(table) == len(asked)
    histories = list(definitions.config.histories.values())
    found = list(zip(*(table[column.key].to_pylist() for column in definitions.outputs), strict=True))
    for number, (row, own) in enumerate(zip(asked, found, strict=True)):
        numbers, events = expected(rows, row, definitions, 0 if outages is None else outages[number])
        np.testing.assert_allclose(np.array(own[: len(numbers)], float), numbers, rtol=1e-6, err_msg=str(row))
        bags = own[len(numbers) : -len(histories) or None], own[len(own) - len(histories) :]
        for history, values, codes, timed in zip(histories, *bags, events, strict=True):
            # Values of one moment may come in any order, so each place need only hold a value of its moment.
            last = timed[-history.last :]
            assert len(values) == len(last), row
            for value, code, (time, *_) in zip(values, codes, last, strict=True):
                timed.remove((time, value, int(code)))
