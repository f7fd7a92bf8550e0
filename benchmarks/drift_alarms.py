"""How often the monitor raises an alarm, on simulated traffic with and without drift.

    python benchmarks/drift_alarms.py [--baselines 100] [--windows 20]

Rows come alone, or in sessions whose rows share a user, a device and a mood. Every baseline is drawn anew,
since one unlucky baseline would spoil all its windows. `--distance 0.0001` leaves only the test of chance.
"""

import argparse
import json
from itertools import product

import numpy as np

from ctrflow.config.operations import MonitorConfig
from ctrflow.evaluation.drift.baseline import SCORE, Baseline, fit_signals, measure_auc
from ctrflow.evaluation.drift.detection import Drift, find_drift

SIZES = ((1000, 200), (1000, 50_000), (20_000, 1000), (50_000, 50_000))  # of a baseline, and of a window
SESSIONS = (1, 10, 100)  # mean rows in each
DRIFTS = ("mean", "nulls", "unknown ids", "devices", "labels")


def traffic(
    rng: np.random.Generator, rows: int, session: int, drift: str | None = None
) -> tuple[dict, np.ndarray]:
    """The signals of the rows, and their labels."""
    of_row = np.cumsum(rng.random(rows) < 1 / session)
    count = of_row[-1] + 1
    mood, price = rng.normal(size=count)[of_row], rng.normal(0.5 * (drift == "mean"), size=rows)
    shares = [0.2, 0.3, 0.2, 0.3] if drift == "devices" else [0.5, 0.3, 0.15, 0.05]
    is_null = rng.random(rows) < (0.25 if drift == "nulls" else 0.05)
    is_unknown = (rng.random(count) < (0.3 if drift == "unknown ids" else 0.1))[of_row]
    logit = -1.5 + 0.7 * mood + 0.7 * price
    found = {
        ("price", "values"): np.where(is_null, np.nan, price),
        ("price", "nulls"): is_null.astype(float),
        ("mood", "values"): mood,
        ("device", "values"): rng.choice(4, count, p=shares)[of_row].astype(np.uint64),
        ("user", "values"): rng.zipf(1.2, count)[of_row].astype(np.uint64),
        ("user", "unknown ids"): is_unknown.astype(float),
        ("history", "lengths"): rng.geometric(0.1, count)[of_row].astype(float),
        (SCORE, "scores"): 1 / (1 + np.exp(-logit)),
    }
    found |= {(f"count {n}", "values"): rng.poisson(0.2 * 3**n, rows).astype(float) for n in range(5)}
    truth = -1.5 + 0.7 * mood if drift == "labels" else logit  # the price no longer matters
    return found, (rng.logistic(size=rows) < truth + rng.normal(0, 0.5, count)[of_row]).astype(np.int8)


def trial(
    rng: np.random.Generator,
    sizes: tuple[int, int],
    session: int,
    drifts: list[str | None],
    config: MonitorConfig,
) -> list[Drift]:
    """One baseline, and a window for each of `drifts`."""
    found, labels = traffic(rng, sizes[0], session)
    half = sizes[0] // 2
    baseline = Baseline(
        signals=fit_signals(found), auc=measure_auc(labels[half:], found[SCORE, "scores"][half:])
    )
    windows = (traffic(rng, sizes[1], session, drift) for drift in drifts)
    return [
        find_drift(baseline, now, measure_auc(clicks, now[SCORE, "scores"]), config)
        for now, clicks in windows
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baselines", type=int, default=100)
    parser.add_argument("--windows", type=int, default=10)
    parser.add_argument("--distance", type=float, default=MonitorConfig().distance)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    config, drifts = MonitorConfig(distance=options.distance), [*DRIFTS, *[None] * options.windows]
    for sizes, session in product(SIZES, SESSIONS):
        rng = np.random.default_rng([options.seed, *sizes, session])
        trials = (trial(rng, sizes, session, drifts, config) for _ in range(options.baselines))
        alarms = np.array([[bool(window.drifted) for window in windows] for windows in trials]).mean(axis=0)
        caught = dict(zip(DRIFTS, alarms.round(2).tolist(), strict=False))
        false = round(float(alarms[len(DRIFTS) :].mean()), 4)
        print(
            json.dumps(
                {"baseline": sizes[0], "window": sizes[1], "session": session, "false": false, **caught}
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
