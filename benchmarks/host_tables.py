"""Time DCNv2's step with its tables in host memory, beside the same tables on the GPU.

    python benchmarks/host_tables.py FOLDER [--only NAME ...] [--json FILE]

It needs a GPU of 80 GB and 110 GB of host memory, and writes 2 GB of shards at a time under FOLDER.
docs/benchmarks/training.md gives the method.
"""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from training_cases import CASES, Case, draw_batch, write_shards
from training_step import epoch, open_trainer, release, train

from ctrflow.training.loop.trainer import Trainer
from ctrflow.training.planner.hardware import peak_bytes

GPU_PERCENT, ROUND_STEPS, ROUNDS, EPOCH_ROWS = 10, 128, 5, 2_500_000
WARM_FILLS = 10  # the cache is timed once it has fetched this many times its slots


def sized(most_rows: int, zipf: float = 1.05) -> Case:
    """The multi-hot workload, with Criteo's five largest tables of this size."""
    case = CASES["DCNv2"]
    rows = tuple(most_rows if size == max(case.workload.rows) else size for size in case.workload.rows)
    return case._replace(workload=case.workload._replace(rows=rows, zipf=zipf))


# Each with the placements that it can have.
RUNS = {
    "43 GB": (sized(16_000_000), ("device", "host")),
    "43 GB, uniform": (sized(16_000_000, zipf=0), ("device", "host")),
    "90 GB": (sized(34_400_000), ("host",)),
}


@dataclass
class Result:
    """Times are microseconds for one step."""

    table_gb: float
    startup_seconds: float
    step: float
    epoch: float  # from shards in the system's file cache
    validation_logloss: float
    peak_gpu_gb: float
    host_gb: float = 0
    gpu_rows_percent: float = 100
    hit_percent: float = 100  # of the lookups in host tables, during the timed steps
    fetched_rows: float = 0  # in a step. As many are written back
    bus_floor: float = 0  # for those rows, at the rate of bulk copies in both directions at once


def time_round(trainer: Trainer, case: Case) -> float:
    """No batch comes twice, or the cache would know it."""
    batches = [draw_batch(case, "cuda") for _ in range(ROUND_STEPS)]
    torch.cuda.synchronize()
    return train(trainer, iter(batches), ROUND_STEPS)


def traffic(trainer: Trainer) -> tuple[int, int]:
    """Lookups and fetched rows so far."""
    (cache,) = trainer.network.embedding.caches
    return cache.lookups, cache.fetched


def warmed(case: Case, shards: Path, placement: str) -> tuple[Trainer, float]:
    started = time.perf_counter()
    trainer = open_trainer(case, shards, placement=placement, gpu_percent=GPU_PERCENT)
    trainer.train_on(iter([draw_batch(case, "cuda")]))
    startup = time.perf_counter() - started
    time_round(trainer, case)
    while placement == "host" and traffic(trainer)[1] < WARM_FILLS * trainer.plan.pools[0].slots:
        time_round(trainer, case)
    return trainer, startup


def measure(case: Case, shards: Path, placement: str, bus_rate: float) -> Result:
    torch.cuda.reset_peak_memory_stats()
    trainer, startup = warmed(case, shards, placement)
    plan, before = trainer.plan, traffic(trainer) if placement == "host" else (0, 0)
    step, cached = statistics.median(time_round(trainer, case) for _ in range(ROUNDS)), {}
    if placement == "host":
        lookups, fetched = (now - then for now, then in zip(traffic(trainer), before, strict=True))
        on_gpu = plan.pools[0].slots + sum(table.rows for table in plan.tables if table.place != "host")
        cached = {
            "host_gb": plan.host_table_bytes / 1e9,
            "gpu_rows_percent": 100 * on_gpu / sum(table.rows for table in plan.tables),
            "hit_percent": 100 * (1 - fetched / lookups),
            "fetched_rows": fetched / (ROUND_STEPS * ROUNDS),
            "bus_floor": fetched
            / (ROUND_STEPS * ROUNDS)
            * plan.tables[-1].size
            / plan.tables[-1].rows
            / bus_rate,
        }
    from_shards = epoch(trainer, 0)
    trainer.validate()
    size = sum(4 * table.rows * table.dim for table in plan.tables) / 1e9
    loss = trainer.progress.history[-1].metrics.logloss
    return Result(size, startup, step, from_shards, loss, peak_bytes(trainer.device) / 1e9, **cached)


def bus_bytes_per_microsecond() -> float:
    """In each direction, while the other is as busy."""
    host = torch.ones(2, 2**27, pin_memory=True)
    device, streams, times = host.cuda(), (torch.cuda.Stream(), torch.cuda.Stream()), []
    for _ in range(5):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for stream, target, source in zip(streams, (device[0], host[1]), (host[0], device[1]), strict=True):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return host[0].nbytes / statistics.median(times) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), metavar="NAME")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    rate, results = bus_bytes_per_microsecond(), {}
    machine = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "bus": f"{rate / 1e3:.1f} GB/s",
    }
    print(machine)
    for name in options.only:
        case, placements = RUNS[name]
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            torch.manual_seed(0)
            write_shards(case, EPOCH_ROWS, Path(scratch), "cuda")
            for placement in placements:
                release()
                found = asdict(measure(case, Path(scratch), placement, rate))
                results[f"{name}, {placement}"] = found = {
                    key: round(value, 4) for key, value in found.items()
                }
                print(name, placement, found, flush=True)
        if options.json:
            options.json.write_text(json.dumps({"machine": machine, "runs": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
