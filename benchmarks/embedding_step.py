"""Time an embedding step (forward, backward, optimiser) in ctrflow, FBGEMM and stock PyTorch, beside the floor.

    python benchmarks/embedding_step.py [--sweep] [--json FILE] [--only NAME ...]

It uses the GPU if there is one, and needs the FBGEMM build for that device: fbgemm-gpu or fbgemm-gpu-cpu.
docs/benchmarks.md gives the method. embedding_chart.py draws the JSON.
"""

import argparse
import gc
import json
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import embedding_systems as systems
import torch
from embedding_workloads import STANDARD, SWEEP, Workload
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCHES = 4  # in rotation, so that no step finds its rows in a cache


@dataclass
class Result:
    """Times are microseconds for one batch."""

    floor: float
    ctrflow: float
    fbgemm: float
    ctrflow_forward: float
    fbgemm_forward: float
    fbgemm_setting: str
    scratch_bytes: int | None  # the peak of one step, beyond the tables, batch, output and gradient
    fbgemm_scratch_bytes: int | None
    first_use_seconds: float  # of the first step, which compiles unless Triton's cache has its kernels
    deferred: float | None = None
    pytorch: float | None = None


def microseconds(calls: Sequence[Callable[[], object]], *, captured: bool = True) -> float:
    """The median over rounds of the mean over `calls`."""

    def once() -> None:
        for call in calls:
            call()

    once()
    if DEVICE == "cpu":
        rounds = []
        for _ in range(3):
            started = time.perf_counter()
            once()
            rounds.append(time.perf_counter() - started)
        return statistics.median(rounds) / len(calls) * 1e6
    run = once
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            once()
        run = graph.replay
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for mark in marks:
        run()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / len(calls) * 1e3


def bytes_per_microsecond() -> float:
    source = torch.rand(2**28, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / microseconds([lambda: target.copy_(source)], captured=False)


def time_step(
    module: torch.nn.Module, batches: Sequence, grads: list[Tensor], *, captured: bool = True
) -> float:
    """Modules with a separate step, such as a deferred one, take it too."""
    separate = isinstance(module, systems.StockPyTorch) or getattr(module, "_deferred", False)

    def step(batch: Sequence, grad: Tensor) -> None:
        module(*batch).backward(grad)
        if separate:
            module.step()

    return microseconds(
        [lambda b=b, g=g: step(b, g) for b, g in zip(batches, grads, strict=True)], captured=captured
    )


@torch.no_grad()
def time_forward(module: torch.nn.Module, batches: Sequence) -> float:
    return microseconds([lambda batch=batch: module(*batch) for batch in batches])


def scratch_bytes(module: torch.nn.Module, batch: Sequence, grad: Tensor) -> int | None:
    if DEVICE == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = module(*batch)
    out.backward(grad)
    return torch.cuda.max_memory_allocated() - before - out.nbytes


def measure(workload: Workload, bandwidth: float, *, in_full: bool) -> Result:
    """One system is in memory at a time."""
    torch.manual_seed(0)
    batches = [workload.draw(DEVICE) for _ in range(BATCHES)]
    module = systems.ctrflow(workload, DEVICE)
    started = time.perf_counter()
    out = module(*batches[0])
    out.backward(grad := torch.randn_like(out))
    module.check()
    first_use, grads = time.perf_counter() - started, [grad] * BATCHES
    floor = statistics.mean(workload.least_bytes(batch, out) for batch in batches) / bandwidth
    del out
    ours = (
        time_step(module, batches, grads),
        time_forward(module, batches),
        scratch_bytes(module, batches[0], grad),
    )
    module.check()
    del module

    steps, forwards = {}, []
    for setting, module in systems.fbgemm(workload, DEVICE):
        steps[setting] = time_step(module, batches, grads)
        forwards.append(time_forward(module, batches))
    best, their_scratch = min(steps, key=steps.__getitem__), scratch_bytes(module, batches[0], grad)
    del module
    gc.collect()
    result = Result(
        floor, ours[0], steps[best], ours[1], min(forwards), best, ours[2], their_scratch, first_use
    )
    if in_full:
        result.deferred = time_step(systems.ctrflow(workload, DEVICE, deferred=True), batches, grads)
        stock = systems.StockPyTorch(workload, DEVICE)
        result.pytorch = time_step(stock, [stock.split(batch) for batch in batches], grads, captured=False)
    return result


def describe_machine() -> dict[str, str]:
    import fbgemm_gpu

    machine = {"torch": torch.__version__, "fbgemm": fbgemm_gpu.__version__}
    if DEVICE == "cpu":
        return {"device": f"{platform.machine()} CPU, {torch.get_num_threads()} threads", **machine}
    import triton

    return {"device": torch.cuda.get_device_name(), **machine, "triton": triton.__version__}


def line(name: str, r: Result) -> str:
    optional = [f"{value:11,.0f}" if value else " " * 11 for value in (r.pytorch, r.deferred)]
    return (
        f"{name:26}{r.floor:10,.0f}{r.ctrflow:11,.0f}{r.fbgemm:11,.0f}{r.fbgemm / r.ctrflow:8.2f}x{''.join(optional)}"
        f"{r.ctrflow_forward:11,.0f}{r.fbgemm_forward:11,.0f}{r.fbgemm_forward / r.ctrflow_forward:8.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--sweep", action="store_true", help="also vary dims, bags, batches, skew and options"
    )
    parser.add_argument(
        "--only", nargs="+", choices=STANDARD | SWEEP, metavar="NAME", help="just these workloads"
    )
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    names = options.only or [*STANDARD, *(SWEEP if options.sweep else ())]
    machine, bandwidth = describe_machine(), bytes_per_microsecond()
    print(
        ", ".join(f"{key} {value}" for key, value in machine.items()),
        f"; a copy moves {bandwidth / 1e3:,.0f} GB/s",
        sep="",
    )
    print(f"{'':26}{' step, microseconds ':-^63}  {' forward alone ':-^29}")
    print(
        f"{'':26}     floor    ctrflow     FBGEMM speed-up    PyTorch   deferred    ctrflow     FBGEMM speed-up"
    )
    results = {}
    for name in names:
        results[name] = measure((STANDARD | SWEEP)[name], bandwidth, in_full=name in STANDARD)
        print(line(name, results[name]), flush=True)
        if options.json:
            workloads = {name: asdict(result) for name, result in results.items()}
            document = {**machine, "copy_gb_per_second": bandwidth / 1e3, "workloads": workloads}
            rounded = json.loads(json.dumps(document), parse_float=lambda text: round(float(text), 1))
            options.json.write_text(json.dumps(rounded, indent=1) + "\n")
    if speedups := [results[name].fbgemm / results[name].ctrflow for name in STANDARD if name in results]:
        print(
            f"Geometric mean over {len(speedups)} standard workloads: {statistics.geometric_mean(speedups):.2f}x"
        )


if __name__ == "__main__":
    main()
