"""Tables in host memory, served from a GPU: partial sums against hot rows alone, in the same GPU memory.

    python benchmarks/cache_gpu.py BAGS [--dim 128] [--gigabytes 4] [--budget 1] [--percents 2 10 25]

BAGS has one bag of whole numbers a line. The percentages are also the config's `cache.gpu_percents`. Also
times the cache with all tables in the GPU's own memory. Both ways are loaded at once, and take turns.
"""

import argparse
import gc
import json
import logging
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cache_bags import Replicated, as_batch, replicate
from timing import microseconds

from ctrflow.bundle.cpu.cache_timing import in_turns
from ctrflow.bundle.format.tables import read_tables
from ctrflow.bundle.gpu.caches import GpuCaches
from ctrflow.bundle.scoring import Bundle
from ctrflow.cache.placement import cold_reads
from ctrflow.features.encoder.inputs import Bags

WAYS = ("off", "on")
ROWS, IDS = (1, 512, 4096), 4_000_000  # enough ids in rotation that none is found in a cache


def measure(model: Replicated, percent: float | None) -> dict[str, dict[object, object]]:
    """Returns the results with the cache "off" and "on". Both ways get the same bags."""
    bundles = [Bundle(model.folder, "cuda", cache=way, gpu_percent=percent, is_verified=True) for way in WAYS]
    rng, found = np.random.default_rng(0), {way: {} for way in WAYS}
    for rows in ROWS:
        count = min(int(IDS / model.held_out.lengths.mean() / rows) + 1, 500)
        drawn = [model.draw(rows, rng)[1] for _ in range(count)]
        for way, lookup, scoring in zip(
            WAYS, time_lookups(bundles, drawn), time_scoring(bundles, drawn), strict=True
        ):
            found[way][rows] = {"lookup_us": lookup, "scoring_us": scoring}
    for way, bundle in zip(WAYS, bundles, strict=True):
        found[way]["ids"] = statistics.mean(len(bags.indices) for bags in drawn)
        if percent is not None:
            found[way]["device_bytes"] = bundle.backend.tables.device_bytes
            found[way]["host_reads"] = host_reads(bundle, percent, Bags.join(drawn))
    return found


@torch.no_grad()
def time_lookups(bundles: Sequence[Bundle], drawn: Sequence[Bags]) -> list[float]:
    """Each way's microseconds for a batch, in CUDA graphs. Each way is timed first once, and second once."""
    on_device = [[torch.tensor(a, dtype=torch.int32, device="cuda") for a in bags] for bags in drawn]
    means = [0.0, 0.0]
    for way in (1, 0, 0, 1):
        means[way] += microseconds([partial(bundles[way].backend.tables, *bags) for bags in on_device]) / 2
    return means


def time_scoring(bundles: Sequence[Bundle], drawn: Sequence[Bags]) -> list[float]:
    """Each way's microseconds for a batch, by the host's clock."""
    batches = list(map(as_batch, drawn))
    rounds = in_turns(lambda is_cached: lambda: list(map(bundles[is_cached].score_batch, batches)))
    return [statistics.median(some) / len(batches) * 1e6 for some in rounds]


def host_reads(bundle: Bundle, percent: float, bags: Bags) -> float:
    """For each id, counted on the CPU from the placement that the device was given."""
    folder, manifest, tables = bundle.folder, bundle.manifest, bundle.backend.tables
    coders, stored = manifest.clustered_coders if tables.cached_lookups else (), read_tables(folder, manifest)
    caches = GpuCaches(folder, bundle.features, manifest.tables, stored, coders, percent)
    return cold_reads(caches.placements[0], caches.clusters[0], *bags) / len(bags.indices)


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
        model = replicate(
            options.bags, Path(scratch), options.dim, options.gigabytes, options.budget, options.percents
        )
        for percent in [*options.percents, None]:
            ways = results[str(percent)] = measure(model, percent)
            gc.collect()
            for cache, found in ways.items():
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
