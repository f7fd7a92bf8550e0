"""How often the gate is wrong, on test rows drawn from a world in which the better model is known.

    python benchmarks/gate_simulation.py [STUDY ...] [--trials N] [--json FILE]

Scores go through the gate's own evidence, checks and conclusion. Parity and latency need a bundle, and are
left out. The study `retrain` takes its scores from real models of the demo's data, and needs the demo extra.
The tables are Markdown, for docs/benchmarks/reliability.md.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import cycle, islice, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from movielens_features import movielens

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.promotion import PromotionConfig
from ctrflow.config.schema import Config
from ctrflow.data.profiling.stage import profile_data
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import split_data
from ctrflow.data.values.columns import feature_columns
from ctrflow.evaluation.gate.evidence import Evidence, ScoredRows, SliceSums
from ctrflow.evaluation.gate.quality_checks import check_quality
from ctrflow.evaluation.gate.verdict import Verdict, conclude
from ctrflow.evaluation.metrics.resampling import BLOCKS
from ctrflow.evaluation.metrics.scoreboard import row_losses
from ctrflow.export.cache_stage import build_caches
from ctrflow.export.stage import export_bundle
from ctrflow.features.stage import encode_data
from ctrflow.training.resolving import resolve_config
from ctrflow.training.stage import train_model

MARGINS = ("0%", "0.2%", "0.5%", "1%", "2%")
SIZES = (400, 10_000, 100_000)
ROUNDS, CHAINS = 30, 100
LOG_SIZES, LOGS, HELD_OUT = (2500, 5000, 20_000), 4, 50_000
BANDS = {  # each with the largest true change in log loss that it holds
    "over 5% better": -0.05,
    "2 to 5% better": -0.02,
    "0.5 to 2% better": -0.005,
    "within 0.5%": 0.005,
    "0.5 to 2% worse": 0.02,
    "over 2% worse": np.inf,
}
SHARED_ERROR, OWN_ERROR = 0.3, 0.1  # of a model's logit: what all retrains miss, and what each misses alone
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(48)
GRID = np.linspace(-12, 12, 8001)


class Table(NamedTuple):
    title: str
    heads: Sequence[str]
    rows: Iterable[Sequence[str]]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


@cache
def calibrated_logits(missed: float) -> np.ndarray:
    means = sigmoid(GRID[:, None] + missed**0.5 * NODES) @ (NODE_WEIGHTS / NODE_WEIGHTS.sum())
    return np.log(means / (1 - means))


@dataclass(frozen=True)
class World:
    """A logit is the sum of independent normal parts. A model misses some, and is calibrated all the same."""

    rows: int
    worse: float = 0.0  # the challenger's true log loss, as a share above the champion's
    intercept: float = -1.8
    spread: float = 1.0  # of the logit that both models know
    user_share: float = 0.0  # of each part's variance, which all rows of a user have in common
    rows_per_user: int = field(default=20, repr=False)  # on average
    by_user: bool = False  # whether the gate is told the user
    slices: int = 0
    shift: float = 0.0  # added to the challenger's logits
    hurt: float = 0.0  # added to them in the second-largest slice only

    def true_loss(self, known: float, missed: float) -> float:
        """From the variances of the two, by quadrature."""
        weights = NODE_WEIGHTS / NODE_WEIGHTS.sum()
        p = sigmoid(self.intercept + known**0.5 * NODES[:, None] + missed**0.5 * NODES) @ weights
        return float(-(p * np.log(p) + (1 - p) * np.log1p(-p)) @ weights)

    @cached_property
    def variances(self) -> np.ndarray:
        """Of the parts known to both, to the challenger alone, to the champion alone, and to neither."""

        def split(extra: float) -> np.ndarray:
            alone = OWN_ERROR**2 + np.maximum([-extra, extra], 0)
            return np.array([self.spread**2 - abs(extra), *alone, SHARED_ERROR**2])

        low, high = -(self.spread**2), self.spread**2
        for _ in range(40):
            both, ours, theirs, neither = split(extra := (low + high) / 2)
            ratio = self.true_loss(both + ours, theirs + neither) / self.true_loss(
                both + theirs, ours + neither
            )
            low, high = (extra, high) if ratio < 1 + self.worse else (low, extra)
        return split(extra)

    def score(self, known: np.ndarray, missed: float) -> np.ndarray:
        """The logit of the mean over what is missed, from a table, since it is needed for every row."""
        places = np.rint((self.intercept + known - GRID[0]) / (GRID[1] - GRID[0])).astype(int)
        return calibrated_logits(missed).take(places, mode="clip")

    def draw(self, rng: np.random.Generator, has_champion: bool = True) -> Evidence:
        parts, units = rng.standard_normal((4, self.rows)), np.arange(self.rows)
        if self.user_share:
            activity = rng.lognormal(0, 1, self.rows // self.rows_per_user)
            users = rng.choice(len(activity), self.rows, p=activity / activity.sum())
            common = rng.standard_normal((4, len(activity)))[:, users]
            parts = (1 - self.user_share) ** 0.5 * parts + self.user_share**0.5 * common
            units = rng.integers(BLOCKS, size=len(activity))[users] if self.by_user else units
        both, ours, theirs, neither = parts * np.sqrt(self.variances)[:, None]
        labels = (rng.random(self.rows) < sigmoid(self.intercept + both + ours + theirs + neither)).astype(
            np.int8
        )
        challenger = self.score(both + ours, self.variances[[2, 3]].sum()) + self.shift
        champion = sigmoid(self.score(both + theirs, self.variances[[1, 3]].sum())) if has_champion else None
        sliced, members = [], []
        if self.slices:
            shares = 1 / np.arange(1, self.slices + 1)
            of_row = rng.choice(self.slices, self.rows, p=shares / shares.sum())
            challenger = challenger + self.hurt * (of_row == 1)
            sliced = [SliceSums("column", [str(number) for number in range(self.slices)])]
            members = [of_row == np.arange(self.slices)[:, None]]
        rate = float(
            sigmoid(self.intercept + self.variances.sum() ** 0.5 * NODES) @ NODE_WEIGHTS / NODE_WEIGHTS.sum()
        )
        rows = ScoredRows(labels, np.ones(self.rows), sigmoid(challenger), champion, units % BLOCKS)
        return Evidence(rate, self.by_user, sliced).add(rows, members)

    def trials(self, count: int, has_champion: bool = True) -> Iterator[Evidence]:
        rng = np.random.default_rng(list(repr(self).encode()))
        return (self.draw(rng, has_champion) for _ in range(count))


def decide(evidence: Evidence, margin: str | None = None, decay: float = 0.0) -> Verdict:
    config = PromotionConfig(margin=margin) if margin else PromotionConfig()
    return conclude(check_quality(evidence, config, decay), config.approval)


def share(events: Iterable[bool]) -> str:
    return f"{np.mean(list(events)):.1%}"


def comparison(trials: int) -> Table:
    def row(world: World) -> list[str]:
        passed = [[decide(each, margin).passed for margin in MARGINS] for each in world.trials(trials)]
        return [f"{world.rows:,}", f"{world.worse:+.1%}", *map(share, zip(*passed, strict=True))]

    gaps = {
        400: (0.01, 0.005, 0, -0.01, -0.05),
        10_000: (0.01, 0.005, 0, -0.002),
        100_000: (0.01, 0.005, 0.002, 0),
    }
    worlds = [World(rows, worse) for rows in SIZES for worse in gaps[rows]]
    return Table("Promoted, by margin", ["Test rows", "True log loss", *MARGINS], map(row, worlds))


def decay(trials: int) -> Table:
    """Each challenger is as much worse than the champion of its day, so rounds can share a pool of trials."""

    def row(world: World) -> list[str]:
        pool, rng = list(world.trials(trials)), np.random.default_rng(0)
        alone = np.array([decide(each).passed for each in pool])
        chains, counts = rng.integers(trials, size=(CHAINS, ROUNDS)), []
        for chain in chains:
            carried, count = 0.0, 0
            for number in chain[alone[chain]]:  # the check on decay only ever takes a promotion away
                if (verdict := decide(pool[number], decay=carried)).passed:
                    carried, count = verdict.decay, count + 1
            counts.append(count)
        lost, unchecked = world.worse * np.array(counts), world.worse * alone[chains].sum(axis=1)
        figures = (f"{value:+.2%}" for value in (lost.mean(), np.quantile(lost, 0.95), unchecked.mean()))
        return [f"{world.rows:,}", f"{world.worse:+.2%}", f"{np.mean(counts):.1f}", *figures]

    worlds = [World(rows, worse) for rows in SIZES for worse in (0, 0.0005, 0.001, 0.002, 0.004)]
    heads = [
        "Test rows",
        "Each challenger",
        "Promotions",
        "Change, mean",
        "95th percentile",
        "Without the check",
    ]
    return Table(f"After {ROUNDS} rounds", heads, map(row, worlds))


def first(trials: int) -> Table:
    def row(spread: float) -> list[str]:
        def draw(world: World, count: int) -> Iterator[Evidence]:
            rng = np.random.default_rng(list(repr(world).encode()))
            for _ in range(count):
                # Without a signal, the scores still vary.
                logits = -1 + max(spread, 0.05) * rng.standard_normal(world.rows)
                labels = (rng.random(world.rows) < sigmoid(logits if spread else -np.ones(1))).astype(np.int8)
                scores, blocks = sigmoid(logits), np.arange(world.rows) % BLOCKS
                yield Evidence(scores.mean()).add(
                    ScoredRows(labels, np.ones(world.rows), scores, None, blocks)
                )

        rates = [share(decide(each).passed for each in draw(World(rows), trials)) for rows in sizes]
        return [f"{next(draw(World(1_000_000), 1)).auc:.2f}", *rates]

    sizes = (100, 300, 1000, 10_000)
    heads = ["True AUC", *(f"{rows:,} rows" for rows in sizes)]
    return Table("First models promoted", heads, map(row, (0, 0.07, 0.37, 0.8, 1.4)))


def alarms(trials: int) -> Table:
    at_margin, users = World(10_000, 0.005), World(10_000, 0.005, user_share=0.5)
    rare = replace(at_margin, intercept=-5.2)
    cases = [
        ("Worse by the margin, 1% clicks", rare, "log loss", "passed"),
        ("Worse by the margin, 1% clicks, 1,000 rows", replace(rare, rows=1000), "log loss", "passed"),
        *(
            (
                f"Worse by the margin, {rows} rows a user, by {'user' if by_user else 'row'}",
                replace(users, rows_per_user=rows, by_user=by_user),
                "log loss",
                "passed",
            )
            for rows in (20, 200)
            for by_user in (True, False)
        ),
        ("Equal, 400 rows", World(400), "calibration", "failed"),
        ("Equal, 1% clicks", replace(rare, worse=0), "calibration", "failed"),
        ("Logits 0.3 too high", World(10_000, shift=0.3), "calibration", "failed"),
        ("Equal, 300 slices", World(10_000, slices=300), "slices", "failed"),
        ("Equal, 300 slices, 1% clicks", replace(rare, worse=0, slices=300), "slices", "failed"),
        ("Logits 1 too high in one slice of 30", World(10_000, slices=30, hurt=1), "slices", "failed"),
    ]

    def row(title: str, world: World, name: str, status: str) -> list[str]:
        found = ({check.name: check.status for check in decide(each).checks} for each in world.trials(trials))
        return [title, f"{name} {status}", share(each.get(name) == status for each in found)]

    return Table("Single checks", ["Case", "Event", "Rate"], (row(*case) for case in cases))


def train(log: pa.Table, config: Config, folder: Path, seed: int) -> Bundle:
    """With every default, split in file order."""
    pyarrow.parquet.write_table(log, folder / "log.parquet")
    data = config.data.model_copy(update={"path": "log.parquet", "time": None})
    settings = config.train.model_copy(update={"seed": seed, "device": "cpu"})
    config = resolve_config(config.model_copy(update={"data": data, "train": settings}), folder)
    columns = feature_columns(config.features, config.data)
    split = split_data(Source.open(config.data, folder), columns)
    shards = encode_data(split, config.features, columns)
    weights = train_model(shards, config.model, config.train)
    caches = build_caches(config, shards, weights)
    return Bundle(export_bundle(config, split, profile_data(split), shards, weights, caches))


def real_scores(rng: np.random.Generator) -> tuple[np.ndarray, list[dict[tuple[int, int], np.ndarray]]]:
    """The held-out labels, and for each log the scores of its models, by their rows and seed."""
    models = {(size // part, 0) for size in LOG_SIZES for part in (1, 2, 4)} | {
        (size, 1) for size in LOG_SIZES
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CTRFLOW_HOME"] = scratch
        ratings, settings = movielens()
        config = Config.model_validate(settings)
        ratings = ratings.take(rng.permutation(len(ratings)))
        held_out, rest = ratings[:HELD_OUT], ratings[HELD_OUT:]
        return held_out[config.data.label].to_numpy().astype(np.int8), [
            {
                (n, seed): train(log[:n], config, Path(scratch), seed).score_rows(held_out)[:, 0]
                for n, seed in sorted(models)
            }
            for log in (rest.take(rng.permutation(len(rest))) for _ in range(LOGS))
        ]


def retrain(trials: int) -> Table:
    """The truth is the log loss on rows that no model saw. Each trial draws its test rows from those."""
    labels, logs = real_scores(rng := np.random.default_rng(0))

    def rows(size: int) -> Iterator[list[str]]:
        pairs, count = [[] for _ in BANDS], size // 10
        for scores in logs:
            losses = {model: row_losses(labels, each).mean() for model, each in scores.items()}
            for ours, theirs in permutations(scores, 2):
                if max(ours[0], theirs[0]) == size:
                    band = np.searchsorted(list(BANDS.values()), losses[ours] / losses[theirs] - 1)
                    pairs[band].append((scores[ours], scores[theirs]))
        for title, some in zip(BANDS, pairs, strict=True):
            passed = []
            for ours, theirs in islice(cycle(some), trials):
                drawn, blocks = rng.integers(HELD_OUT, size=count), np.arange(count) % BLOCKS
                scored = ScoredRows(labels[drawn], np.ones(count), ours[drawn], theirs[drawn], blocks)
                evidence = Evidence(labels.mean()).add(scored)
                passed.append([decide(evidence, margin).passed for margin in MARGINS])
            if some:
                yield [f"{size:,}", title, str(len(some)), *map(share, zip(*passed, strict=True))]

    heads = ["Log rows", "The challenger is", "Pairs", *MARGINS]
    return Table("Real models promoted, by margin", heads, (row for size in LOG_SIZES for row in rows(size)))


def show(table: Table) -> Table:
    """Prints each row as soon as it is measured."""
    print(f"\n{table.title}\n\n| {' | '.join(table.heads)} |\n{'|---' * len(table.heads)}|")
    rows = []
    for row in table.rows:
        print(f"| {' | '.join(row)} |", flush=True)
        rows.append(row)
    return table._replace(rows=rows)


def main() -> None:
    studies = {study.__name__: study for study in (comparison, retrain, decay, first, alarms)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(studies)}; all by default")
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write the tables here too; those of other studies stay"
    )
    options = parser.parse_args()
    if unknown := set(options.studies) - set(studies):
        parser.error(f"there is no study {min(unknown)}. There are: {', '.join(studies)}")
    tables = {name: show(studies[name](options.trials))._asdict() for name in options.studies or studies}
    if options.json:
        settings = {
            "trials": options.trials,
            "defaults": PromotionConfig().model_dump(exclude={"group_margin"}),
        }
        earlier = json.loads(options.json.read_text()) if options.json.exists() else {}
        kept = earlier if settings.items() <= earlier.items() else {}
        options.json.write_text(json.dumps(settings | kept | tables, indent=1) + "\n")


if __name__ == "__main__":
    main()
