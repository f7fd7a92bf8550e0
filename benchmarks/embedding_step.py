"""Time an embedding step (forward, backward, optimiser) beside FBGEMM, stock PyTorch and the floor.

    python benchmarks/embedding_step.py [--sweep] [--only NAME ...] [--json FILE]

It uses the GPU if there is one, and needs FBGEMM's build for that device: fbgemm-gpu or fbgemm-gpu-cpu.
docs/benchmarks/kernels.md gives the method, and embedding_chart.py draws the JSON.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import embedding_systems as systems
import torch
from embedding_workloads import ODD, STANDARD, SWEEP, Workload
from timing import DEVICE, bytes_per_microsecond, describe_machine, host_microseconds, microseconds
from torch import Tensor, nn

BATCHES = 4  # in rotation, so that no step finds its rows in a cache
EAGER_SHARES = (1, 0.83, 0.97, 0.71, 0.91, 0.77, 0.99, 0.87)  # of the batch's size, in the eager steps
HEADER = f"""\
{"":34}{" step, microseconds ":-^64}  {" forward alone ":-^29}{" eager ":-^22}{" its host time ":-^22}
{"":34}     floor    ctrflow     FBGEMM speed-up    PyTorch    deferred    ctrflow     FBGEMM speed-up\
{"    ctrflow     FBGEMM" * 2}"""


@dataclass
class Times:
    """Microseconds for one batch."""

    step: float
    forward: float
    # The rest are for a GPU.
    eager_step: float | None = None  # without a CUDA graph, and with batches of varying size
    host_step: float | None = None  # the host's time to queue such a step, with autograd in one thread
    scratch_bytes: int | None = None  # the peak of a step, beyond the tables, batch, output and gradient


@dataclass
class Result:
    floor: float
    ctrflow: Times
    fbgemm: Times  # each figure is the best of its settings
    first_use_seconds: float  # of the first step, which compiles what Triton's cache lacks
    deferred: float | None = None
    pytorch: float | None = None

    def line(self) -> str:
        ours, theirs = self.ctrflow, self.fbgemm
        others = [f"{value:11,.0f}" if value else " " * 11 for value in (self.pytorch, self.deferred)]
        step = f"{ours.step:11,.0f}{theirs.step:11,.0f}{theirs.step / ours.step:8.2f}x"
        forward = f"{ours.forward:11,.0f}{theirs.forward:11,.0f}{theirs.forward / ours.forward:8.2f}x"
        eager = (ours.eager_step, theirs.eager_step, ours.host_step, theirs.host_step)
        return f"{self.floor:10,.0f}{step}{' '.join(others)}{forward}" + "".join(
            f"{us:11,.0f}" for us in eager if us
        )


def time_step(
    module: nn.Module, batches: Sequence, grad: Tensor, then: Callable | None = None, *, captured: bool = True
) -> float:
    def step(batch: Sequence) -> None:
        module(*batch).backward(grad)
        if then:
            then()

    return microseconds([partial(step, batch) for batch in batches], captured=captured)


def time_all(module: nn.Module, batches: Sequence, varied: Sequence, grad: Tensor) -> Times:
    with torch.no_grad():
        forward = microseconds([partial(module, *batch) for batch in batches])
    times = Times(time_step(module, batches, grad), forward)
    if DEVICE == "cuda":
        with torch.no_grad():
            pairs = [(batch, grad[: len(module(*batch))]) for batch in varied]
        steps = [lambda batch=batch, part=part: module(*batch).backward(part) for batch, part in pairs]
        times.eager_step, times.host_step = microseconds(steps, captured=False), host_microseconds(steps)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        (out := module(*batches[0])).backward(grad)
        times.scratch_bytes = torch.cuda.max_memory_allocated() - before - out.nbytes
    return times


def measure(workload: Workload, bandwidth: float, *, in_full: bool) -> Result:
    """One system is in memory at a time."""
    torch.manual_seed(0)
    batches = [workload.draw(DEVICE) for _ in range(BATCHES)]
    varied = [workload._replace(samples=int(workload.samples * share)).draw(DEVICE) for share in EAGER_SHARES]
    module = systems.ctrflow(workload, DEVICE)
    started = time.perf_counter()
    out = module(*batches[0])
    out.backward(grad := torch.randn_like(out))
    module.check()
    first_use = time.perf_counter() - started
    floor = statistics.mean(workload.least_bytes(batch, out) for batch in batches) / bandwidth
    del out
    ours = time_all(module, batches, varied, grad)
    module.check()
    del module
    tries = [asdict(time_all(peer, batches, varied, grad)) for peer in systems.fbgemm(workload, DEVICE)]
    best = Times(**{key: value and min(each[key] for each in tries) for key, value in tries[0].items()})
    gc.collect()
    result = Result(floor, ours, best, first_use)
    if in_full:
        module = systems.ctrflow(workload, DEVICE, deferred=True)
        result.deferred = time_step(module, batches, grad, module.step)
        del module
        stock = systems.StockPyTorch(workload, DEVICE)
        result.pytorch = time_step(stock, [stock.split(b) for b in batches], grad, stock.step, captured=False)
    return result


def write(path: Path, machine: dict[str, str], results: dict[str, Result]) -> None:
    """One line for each workload, so that two runs are easy to compare."""
    lines = []
    for name, result in results.items():
        rounded = json.loads(json.dumps(asdict(result)), parse_float=lambda text: round(float(text), 1))
        lines.append(f"{json.dumps(name)}: {json.dumps(rounded)}")
    path.write_text(f'{{"machine": {json.dumps(machine)}, "workloads": {{\n' + ",\n".join(lines) + "\n}}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--sweep", action="store_true", help="add odd shapes, and vary dims, bags, batches and options"
    )
    parser.add_argument("--only", nargs="+", choices=STANDARD | ODD | SWEEP, metavar="NAME")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    bandwidth = bytes_per_microsecond()
    machine = describe_machine() | {"copy": f"{bandwidth / 1e3:,.0f} GB/s"}
    print("; ".join(f"{key}: {value}" for key, value in machine.items()), HEADER, sep="\n")
    results = {}
    for name in options.only or [*STANDARD, *(ODD | SWEEP if options.sweep else ())]:
        results[name] = measure((STANDARD | ODD | SWEEP)[name], bandwidth, in_full=name in STANDARD)
        print(f"{name:34}{results[name].line()}", flush=True)
        if options.json:
            write(options.json, machine, results)
    if gains := [r.fbgemm.step / r.ctrflow.step for name, r in results.items() if name in STANDARD]:
        print(f"Geometric mean over {len(gains)} standard workloads: {statistics.geometric_mean(gains):.2f}x")


if __name__ == "__main__":
    main()
