"""Scoring on a GPU, beside the same model in stock PyTorch.

    python benchmarks/serving_gpu.py FOLDER [--json FILE]

Every system is timed by the host's clock, from encoded rows in host memory to scores in host memory, with
the same weights in float32. With wrk on the PATH, the whole server is measured too.
"""

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from load_tools import ask, saturate, started
from safetensors.torch import load_file
from serving_model import as_requests, build_bundle, raw_rows
from timing import microseconds
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.format.manifest import DENSE_WEIGHTS
from ctrflow.bundle.format.tables import read_tables
from ctrflow.bundle.scoring import Bundle
from ctrflow.models.base import build_architecture
from ctrflow.models.batch import Fields
from ctrflow.models.scorer import Scorer

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.processes import free_port

REQUESTS = {1: 200, 500: 50, 8192: 8}
SERVER_WORKERS = (1, 8)


class Stock(nn.Module):
    """An `nn.Embedding` for each table. With `fused`, as an expert would: one for each width."""

    def __init__(self, folder: Path, model: Bundle, fused: bool) -> None:
        super().__init__()
        manifest, self.fused = model.manifest, fused
        layers = build_architecture(Fields.of(model.features, tasks=1), manifest.model)
        layers.load_state_dict(load_file(folder / DENSE_WEIGHTS))
        self.scorer = Scorer(layers, manifest.signature.calibrations)
        stored = read_tables(folder, manifest)
        self.columns = [feature for feature, _ in manifest.lookups]
        weights = [torch.tensor(stored[table].rows) for _, table in manifest.lookups]
        if fused:  # the default model has a vector and then a weight for each feature
            count = len(weights) // 2
            self.register_buffer("first_rows", torch.tensor([0, *map(len, weights[: count - 1])]).cumsum(0))
            weights = [torch.cat(weights[:count]), torch.cat(weights[count:])]
        self.tables = nn.ModuleList(map(nn.Embedding.from_pretrained, weights))
        self.eval().cuda()

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        if self.fused:
            rows = ids + self.first_rows
            vectors = [table(rows).flatten(1) for table in self.tables]
        else:
            vectors = [table(ids[:, column]) for table, column in zip(self.tables, self.columns, strict=True)]
        return self.scorer(dense, torch.cat(vectors, 1))

    def score(self, batch: RequestBatch) -> np.ndarray:
        return self(torch.from_numpy(batch.dense).cuda(), torch.from_numpy(batch.ids).cuda()).cpu().numpy()

    def captured(self, batch: RequestBatch) -> Callable[[RequestBatch], np.ndarray]:
        """The same in a CUDA graph, with pinned buffers."""
        pinned = [torch.tensor(values).pin_memory() for values in batch[:2]]
        (dense, ids), out = (some.numpy() for some in pinned), torch.empty(len(batch.ids), 1).pin_memory()
        self.score(batch)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out.copy_(self(*(some.cuda(non_blocking=True) for some in pinned)), non_blocking=True)

        def score(batch: RequestBatch) -> np.ndarray:
            dense[:], ids[:] = batch.dense, batch.ids
            graph.replay()
            torch.cuda.current_stream().synchronize()
            return out.numpy().copy()

        return score


def latency(
    call: Callable[[Any], np.ndarray], items: Sequence[Any], expected: np.ndarray
) -> dict[str, float]:
    np.testing.assert_allclose(call(items[0]), expected, atol=1e-5)
    times, end = [], time.perf_counter() + 2
    while (began := time.perf_counter()) < end:
        call(items[len(times) % len(items)])
        times.append(time.perf_counter() - began)
    p50, p99 = 1000 * np.quantile(times, [0.5, 0.99])
    return {"p50_ms": p50, "p99_ms": p99, "rows_per_second": len(expected) / np.mean(times)}


@torch.inference_mode()
def in_process(bundle: Path, model: Bundle) -> Iterator[dict[str, Any]]:
    cpu, stock, fused = Bundle(bundle), Stock(bundle, model, fused=False), Stock(bundle, model, fused=True)
    square = torch.rand(8192, 8192, device="cuda")
    flops_per_ms = 2 * 8192**3 / microseconds([lambda: square @ square], captured=False) * 1000
    for rows, count in REQUESTS.items():
        raw = [table.to_pydict() for table in raw_rows(rows, count)]
        batches, expected = (
            [RequestBatch.of([model.encode_rows(some)]) for some in raw],
            cpu.score_rows(raw[0]),
        )
        found = {"ctrflow": latency(model.score_batch, batches, expected)}
        found["ctrflow, from raw values"] = latency(model.score_rows, raw, expected)
        with patch("ctrflow.models.layers.uses_kernels", lambda _: False):  # leaves plain torch
            found["stock, eager"] = latency(stock.score, batches, expected)
            found["fused tables, eager"] = latency(fused.score, batches, expected)
            found["fused tables, CUDA graph"] = latency(fused.captured(batches[0]), batches, expected)
            with FlopCounterMode(display=False) as counter:
                stock.score(batches[0])
        found["floor"] = {"p50_ms": counter.get_total_flops() / flops_per_ms}
        yield from ({"system": name, "rows": rows, **figures} for name, figures in found.items())


def served(bundle: Path, model: Bundle) -> Iterator[dict[str, Any]]:
    cores = sorted(os.sched_getaffinity(0))
    for workers in SERVER_WORKERS:
        command = [sys.executable, "-m", "ctrflow", "serve", bundle, "--device", "cuda", "--workers", workers]
        with started(command, free_port()) as (url, _):
            for rows, count in REQUESTS.items():
                tables = raw_rows(rows, count)
                requests = as_requests(tables, "tensors" if rows > 1 else "split")
                np.testing.assert_allclose(
                    ask(url, requests)[0], model.score_rows(tables[0])[:, 0], atol=1e-5
                )
                alone = saturate(url, requests, 1, 2, cores)
                most = saturate(url, requests, workers * (32 if rows == 1 else 4), 3, cores)
                figures = {
                    "p50_ms": alone.p50_ms,
                    "p99_ms": alone.p99_ms,
                    "rows_per_second": rows * most.per_second,
                }
                errors = {"refused": alone.refused + most.refused, "failed": alone.failed + most.failed}
                yield {"system": f"HTTP, {workers} workers", "rows": rows, **figures, **errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the rows and the model, which later runs reuse")
    parser.add_argument("--json", type=Path)
    options, results = parser.parse_args(), []
    model = Bundle(bundle := build_bundle(options.folder.resolve()), "cuda")
    for measure in [in_process, served] if shutil.which("wrk") else [in_process]:
        for result in measure(bundle, model):
            results.append({key: round(v, 4) if isinstance(v, float) else v for key, v in result.items()})
            print(*(f"{key} {value}" for key, value in results[-1].items()), sep=", ", flush=True)
    if options.json:
        machine = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
        options.json.write_text(json.dumps({**machine, "results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
