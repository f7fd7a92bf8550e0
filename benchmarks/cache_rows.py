"""Rows that the cache saves on held-out bags, and the time and memory that fitting takes.

    python benchmarks/cache_rows.py BAGS... [--budgets 0.25 1] [--json FILE]
    python benchmarks/cache_rows.py --synthetic ITEMS LOOKUPS LENGTH

BAGS has one bag of whole numbers a line. Even lines are fitted, and odd ones scored. Synthetic bags draw half
of their ids from one group of neighbouring items, and half from all items by Zipf's law.
"""

import argparse
import json
import resource
import statistics
import time
from pathlib import Path

import numpy as np
from cache_bags import read_bags

from ctrflow.cache import PartialSumCache
from ctrflow.features.encoder.inputs import Bags

# Recorded from its authors' program, on the same split, at the best of 20 settings for each cell.
GRACE = {
    ("ml1m", 0.25): 0.752,
    ("ml1m", 1): 0.628,
    ("lastfm", 0.25): 0.911,
    ("lastfm", 1): 0.865,
    ("retail", 0.25): 0.891,
    ("retail", 1): 0.872,
}
WAYS = {"clusters": False, "default": True}


def synthetic(items: int, lookups: int, length: int, seed: int) -> Bags:
    rng, count = np.random.default_rng(seed), lookups // length
    shuffled, indices = np.random.default_rng(0).permutation(items), np.empty((count, length), np.int32)
    for some in np.array_split(indices, lookups // 1_000_000 + 1):
        grouped = rng.integers(items // length, size=(len(some), 1)) * length + rng.integers(
            length, size=some.shape
        )
        popular = (items ** rng.random(some.shape)).astype(np.int64) - 1
        some[:] = np.where(rng.random(some.shape) < 0.5, grouped, shuffled[popular])
    return Bags(indices.ravel(), np.arange(count + 1) * length)


def measure(train: Bags, held_out: Bags, rows: int, budget: float, overlap: bool) -> dict[str, object]:
    started = time.perf_counter()
    cache = PartialSumCache.fit(*train, rows, budget, overlap=overlap)
    fitted = time.perf_counter()
    indices, offsets = cache.rewrite(*held_out)
    rewritten = time.perf_counter()
    weight = np.random.default_rng(0).integers(1000, size=(rows, 1)).astype(np.float64)
    sums = np.append(0, cache.extend(weight)[indices].cumsum())[offsets]
    assert (sums == np.append(0, weight[held_out.indices].cumsum())[held_out.offsets]).all()
    assert cache.extra_rows <= budget * rows
    return {
        "reads": round(len(indices) / len(held_out.indices), 4),
        "kind": type(cache._scheme).__name__,
        "fit_seconds": round(fitted - started, 1),
        "rewrite_ns": round((rewritten - fitted) * 1e9 / len(held_out.indices), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bags", type=Path, nargs="*")
    parser.add_argument("--synthetic", type=int, nargs=3, metavar=("ITEMS", "LOOKUPS", "LENGTH"))
    parser.add_argument("--budgets", type=float, nargs="+")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    for overlap in (False, True):  # compiles
        measure(synthetic(200, 4000, 4, 1), synthetic(200, 400, 4, 2), 200, 1, overlap)
    sets = {path.name.split(".")[0]: read_bags(path) for path in options.bags}
    if options.synthetic:
        items, lookups, length = options.synthetic
        sets["synthetic"] = (
            synthetic(items, lookups, length, 1),
            synthetic(items, lookups // 50 + length, length, 2),
            items,
        )
    results, ratios = [], {way: [] for way in WAYS}
    for name, (train, held_out, rows) in sets.items():
        for budget in options.budgets or ([1] if name == "synthetic" else [0.25, 1]):
            for way, overlap in WAYS.items():
                found = {"bags": name, "budget": budget, "way": way} | measure(
                    train, held_out, rows, budget, overlap
                )
                if peer := GRACE.get((name, budget)):
                    ratios[way].append((1 - found["reads"]) / (1 - peer))
                    found["saved_over_grace"] = round(ratios[way][-1], 3)
                results.append(found)
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
                print(found, f"peak {peak / 1e9:.2f} GB", flush=True)
    for way, some in ratios.items():
        if some:
            print(
                f"{way}: {statistics.mean(some):.3f} times the rows that GRACE saves, over {len(some)} cells"
            )
    if options.json:
        options.json.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")


if __name__ == "__main__":
    main()
