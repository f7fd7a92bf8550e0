"""Tables in host memory, served from a GPU: partial sums against hot rows alone, in the same GPU memory.

    python benchmarks/cache_gpu.py BAGS [--dim 128] [--gigabytes 4] [--budget 1] [--percents 2 10 25]

BAGS has one bag of whole numbers a line. Also times the cache with all tables in the GPU's own memory.
"""

import argparse
import gc
import json
import logging
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cache_bags import Replicated, as_batch, replicate
from timing import microseconds

from ctrflow.bundle.cpu.cache_timing import seconds
from ctrflow.bundle.scoring import Bundle

ROWS, IDS = (1, 512, 4096), 4_000_000  # enough ids in rotation that none is found in a cache


def measure(model: Replicated, cache: str, percent: float | None) -> dict[str, object]:
    """Every call draws the same bags."""
    bundle = Bundle(model.folder, "cuda", cache=cache, gpu_percent=percent, is_verified=True)
    tables, rng, found = bundle.backend.tables, np.random.default_rng(0), {}
    for rows in ROWS:
        count = min(int(IDS / model.held_out.lengths.mean() / rows) + 1, 500)
        drawn = [model.draw(rows, rng)[1] for _ in range(count)]
        on_device = [[torch.tensor(a, dtype=torch.int32, device="cuda") for a in bags] for bags in drawn]
        with torch.no_grad():
            lookup = microseconds([partial(tables, *bags) for bags in on_device])
        batches = list(map(as_batch, drawn))
        rounds = [seconds(lambda some=batches: [bundle.score_batch(b) for b in some]) for _ in range(8)]
        found[rows] = {"lookup_us": lookup, "scoring_us": statistics.median(rounds[1:]) / count * 1e6}
    found["ids"] = statistics.mean(len(bags.indices) for bags in drawn)
    if percent is not None:
        found |= {"device_bytes": tables.device_bytes, "host_reads": host_reads(model, tables, drawn[0])}
    return found


def host_reads(model: Replicated, tables: object, bags: tuple[np.ndarray, np.ndarray]) -> float:
    """For each id, counted on the CPU from the device's own maps."""
    from ctrflow.bundle.format.manifest import cache_file
    from ctrflow.cache.clusters import Clusters

    tiers, reads = tables.tiers, bags[0]
    if tables.cached_lookups:
        clusters = Clusters.load(model.folder / cache_file(0))
        clusters.places[:] = tiers.places[: clusters.rows].cpu().numpy()
        reads = clusters.rewrite(*bags)[0]
    words = tiers.hot_index.cpu().numpy()[reads // 32 * 2]
    return float(np.count_nonzero(words >> reads % 32 & 1 == 0) / len(bags[0]))


def bus_bytes_per_microsecond() -> float:
    source, target = torch.rand(1 << 28).pin_memory(), torch.empty(1 << 28, device="cuda")
    return source.nbytes / microseconds([lambda: target.copy_(source, non_blocking=True)], captured=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bags", type=Path)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--budget", type=float, default=1)
    parser.add_argument("--percents", type=float, nargs="+", default=[2, 10, 25])
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ctrflow.bundle").setLevel(logging.INFO)
    bus, results = bus_bytes_per_microsecond(), {}
    print(f"{torch.cuda.get_device_name()}; a bulk copy from the host moves {bus / 1e3:.1f} GB/s")
    with tempfile.TemporaryDirectory() as scratch:
        model = replicate(options.bags, Path(scratch), options.dim, options.gigabytes, options.budget)
        for percent in [*options.percents, None]:
            ways = results[str(percent)] = {}
            for cache in ("off", "on"):
                ways[cache] = found = measure(model, cache, percent)
                gc.collect()
                floor = found.get("host_reads", 0) * found["ids"] * 4 * options.dim / bus
                print(f"{percent}% {cache}: {found}, floor at {ROWS[-1]} rows {floor:.0f} us", flush=True)
            for key in ("lookup_us", "scoring_us"):
                gains = ", ".join(f"{ways['off'][n][key] / ways['on'][n][key]:.2f}x at {n}" for n in ROWS)
                print(f"  {key}: {gains}", flush=True)
        Bundle(model.folder, "cuda", cache="measure", gpu_percent=options.percents[0], is_verified=True)
    if options.json:
        settings = {name: getattr(options, name) for name in ("dim", "gigabytes", "budget")}
        machine = {"device": torch.cuda.get_device_name(), "bus_gb_per_s": bus / 1e3}
        options.json.write_text(
            json.dumps({"bags": options.bags.name, **settings, **machine, **results}) + "\n"
        )


if __name__ == "__main__":
    main()
