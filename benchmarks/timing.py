"""Clocks for the benchmarks, on the GPU if there is one."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def describe_machine() -> dict[str, str]:
    import fbgemm_gpu

    if DEVICE == "cuda" and fbgemm_gpu.__variant__ == "cpu":
        raise SystemExit(
            "This is FBGEMM's CPU build. Replace fbgemm-gpu-cpu with fbgemm-gpu, or hide the GPU."
        )
    machine = {"torch": torch.__version__, "fbgemm": fbgemm_gpu.__version__}
    if DEVICE == "cpu":
        return {"device": f"{platform.machine()} CPU, {torch.get_num_threads()} threads", **machine}
    import triton

    return {"device": torch.cuda.get_device_name(), **machine, "triton": triton.__version__}


def microseconds(calls: Sequence[Callable[[], object]], *, captured: bool = True) -> float:
    """The median, over rounds, of the mean over `calls`. Unless `captured`, Python's launch cost counts."""

    def once() -> None:
        for call in calls:
            call()

    once()
    if DEVICE == "cpu":
        seconds: list[float] = []
        while len(seconds) < 3 or sum(seconds) < 5:
            started = time.perf_counter()
            once()
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds) / len(calls) * 1e6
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


def host_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """As `microseconds`, but only the host's time to queue the calls. Each round starts with an idle GPU.

    Backward runs in the calling thread. Otherwise this would count the wake-up of autograd's thread, which a
    model pays once for all its layers.
    """
    seconds = []
    for _ in range(12):
        torch.cuda.synchronize()
        started = time.perf_counter()
        with torch.autograd.set_multithreading_enabled(False):
            for call in calls:
                call()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) / len(calls) * 1e6


def bytes_per_microsecond() -> float:
    """Read plus written, by a copy of 1 GiB."""
    source = torch.rand(2**28, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / microseconds([lambda: target.copy_(source)], captured=False)
