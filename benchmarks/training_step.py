"""Time ctrflow's trainer, step and epoch, beside an expert's stack, stock PyTorch and the floor.

    python benchmarks/training_step.py FOLDER [--only NAME ...] [--shrink N] [--no-peers] [--json FILE]

It writes about 4 GB of shards at a time under FOLDER. It uses the GPU if there is one, and the peers need
FBGEMM's build for that device. docs/benchmarks/training.md gives the method.
"""

import argparse
import gc
import json
import os
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import psutil
import torch
import training_peers
from timing import DEVICE, describe_machine, microseconds
from training_cases import CASES, Case, write_shards

from ctrflow.allocator import keeping_freed_memory
from ctrflow.config.train import TrainConfig
from ctrflow.features.operators.coder import FIRST
from ctrflow.features.shards.files import shard_paths
from ctrflow.models.layers import product
from ctrflow.threads import in_threads
from ctrflow.training.loading.batches import Batch
from ctrflow.training.loading.loader import Loader
from ctrflow.training.loop.trainer import STEPS_PER_CHECK, Trainer
from ctrflow.training.planner.hardware import peak_bytes, pick_device

BATCHES = 16 if DEVICE == "cuda" else 2  # in rotation, so that no step finds its rows in a cache


@dataclass
class Result:
    """Times are microseconds for one step, unless named."""

    floor: float
    startup_seconds: float = 0
    ctrflow: float = 0
    epoch: float = 0  # from shards in the system's file cache
    cold_epoch: float = 0  # from the disk itself
    disk: float = 0  # only reading a step's bytes from that disk
    loader: float = 0  # alone, from the file cache
    validation: float = 0  # one, over the steps of an epoch
    peak_gb: float = 0
    # The loader's peaks, of the process and on the GPU, through a tenth of the shards and then through all.
    loader_mb: tuple[tuple[float, float], ...] = ()
    expert: float | None = None
    stock: float | None = None


def train_config(case: Case, **placing: object) -> TrainConfig:
    """With the peers' optimisers and rates. Like them, it keeps no average of the weights."""
    rates = {"embedding_learning_rate": 0.01, "embedding_weight_decay": case.decay, "weight_decay": 0}
    rates |= {"embedding_epsilon": 1e-8, "warmup_steps": 0, "average": False} | placing
    return TrainConfig(batch_size=case.workload.samples, embedding_optimizer="rowwise_adagrad", **rates)


def open_trainer(case: Case, shards: Path, **placing: object) -> Trainer:
    config = train_config(case, **placing)
    return Trainer(shards, shards, case.model, config, pick_device(config))


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def train(trainer: Trainer, batches: Iterator[Batch], steps: int) -> float:
    """Microseconds for each step by the host's clock, in the runs that `Trainer.fit` takes."""
    runs = (islice(batches, min(STEPS_PER_CHECK, steps - done)) for done in range(0, steps, STEPS_PER_CHECK))
    return sum(seconds(trainer.train_on, run) for run in runs) / steps * 1e6


def epoch(trainer: Trainer, seed: int) -> float:
    """From a standing start, so the wait for the first window counts."""
    with closing(trainer.loader.shuffled(seed)) as batches:
        return train(trainer, batches, trainer.loader.steps)


def evict(paths: Sequence[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def megabytes(loader: Loader) -> tuple[float, float]:
    process, before = psutil.Process(), torch.cuda.memory_allocated()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    host = max(process.memory_info().rss for _ in loader.in_order())
    return host / 1e6, (torch.cuda.max_memory_allocated() - before) / 1e6


def measure_ours(case: Case, shards: Path, result: Result) -> list[Batch]:
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    started, trainer, paths = time.perf_counter(), open_trainer(case, shards), shard_paths(shards, "train")
    trainer.keep_best_weights(shards)  # as `fit` does, so that their memory and their copying count
    batches = list(islice(trainer.loader.shuffled(0), BATCHES))
    trainer.train_on(iter(batches[:1]))
    result.startup_seconds = time.perf_counter() - started
    steps = max(int(3e5 / train(trainer, iter(batches), BATCHES)) // BATCHES, 1) * BATCHES
    result.ctrflow = statistics.median(train(trainer, cycle(batches), steps) for _ in range(5))
    result.loader_mb = tuple(
        megabytes(Loader(some, trainer.network.features, case.workload.samples, trainer.device))
        for some in (paths[: -(-len(paths) // 10)], paths)
    )
    result.epoch = statistics.median(epoch(trainer, seed) for seed in range(3 if DEVICE == "cuda" else 1))
    result.loader = seconds(deque, trainer.loader.in_order(), 0) / trainer.loader.steps * 1e6
    evict(paths)
    result.cold_epoch = epoch(trainer, 3)
    evict(paths)
    result.disk = seconds(sum, map(len, in_threads(Path.read_bytes, paths))) / trainer.loader.steps * 1e6
    trainer.validate()  # compiles
    trainer.progress.history.clear()  # so that the next is a new best, which costs more
    result.validation = seconds(trainer.validate) / trainer.loader.steps * 1e6
    result.peak_gb = peak_bytes(trainer.device) / 1e9
    return batches


def release() -> None:
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()


def measure(case: Case, folder: Path, flops: float, *, peers: bool) -> Result:
    """One system is in memory at a time, and all take the same batches."""
    torch.manual_seed(0)
    result = Result(floor=training_peers.matrix_flops(case) / flops)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_shards(case, case.epoch_rows, Path(scratch), DEVICE)
        os.sync()  # as after any stage, or the system would be writing them out during the epochs
        release()
        batches = measure_ours(case, Path(scratch), result)
    batches = [batch._replace(indices=batch.indices - FIRST) for batch in batches]
    for name in ("expert", "stock") if peers else ():
        release()
        setattr(result, name, getattr(training_peers, name)(case, batches))
    release()
    return result


def flops_per_microsecond() -> float:
    size, dtype = (8192, torch.bfloat16) if DEVICE == "cuda" else (2048, torch.float32)
    matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)
    ways = (torch.nn.functional.linear, product)  # on a CPU these are MKL's and oneDNN's
    return 2 * size**3 / min(microseconds([partial(way, matrix, matrix)], captured=False) for way in ways)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--shrink", type=int, default=1, help="divide batches and the largest tables by this")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    flops = flops_per_microsecond()
    machine = describe_machine() | {"matrix product": f"{flops / 1e6:,.2f} TFLOP/s", "shrink": options.shrink}
    print("; ".join(f"{key}: {value}" for key, value in machine.items()))
    results = {}
    for name in options.only:
        case, workload = CASES[name], CASES[name].workload
        rows = tuple(min(size, max(workload.rows) // options.shrink) for size in workload.rows)
        workload = workload._replace(rows=rows, samples=workload.samples // options.shrink)
        epoch_rows = case.epoch_rows // options.shrink if DEVICE == "cuda" else 8 * workload.samples
        case = case._replace(workload=workload, epoch_rows=epoch_rows)
        with (
            keeping_freed_memory() if DEVICE == "cpu" else nullcontext()
        ):  # as in training, and for the peers too
            result = measure(case, options.folder, flops, peers=not options.no_peers)
        results[name] = json.loads(json.dumps(asdict(result)), parse_float=lambda text: round(float(text), 1))
        cached, cold = result.ctrflow / result.epoch, result.ctrflow / result.cold_epoch
        gain = f"{result.expert / result.ctrflow:.2f}x the expert; " if result.expert else ""
        print(
            f"{name}: {gain}an epoch at {cached:.0%}, or uncached {cold:.0%}\n  {results[name]}", flush=True
        )
        if options.json:
            options.json.write_text(json.dumps({"machine": machine, "models": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
