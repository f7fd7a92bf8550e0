"""The GPU back end: our kernels, with one CUDA graph for each batch size.

A batch is one copy to the device, one graph launch and one copy back.
"""

import logging
import math
import threading
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu.backend import CpuBackend
from ctrflow.bundle.format.manifest import DENSE_WEIGHTS, Manifest
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.bundle.gpu.staging import Staging, StagingPlan
from ctrflow.bundle.gpu.tables import TableLoader
from ctrflow.bundle.gpu.tiered import TieredTables
from ctrflow.config.schema import CacheMode
from ctrflow.errors import CtrflowError, InputError
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.state import FittedFeatures
from ctrflow.kernels import streams
from ctrflow.models.base import build_architecture
from ctrflow.models.batch import Fields
from ctrflow.models.scorer import Scorer

log = logging.getLogger(__name__)

GRAPH_ROWS = tuple(1 << power for power in range(14))  # a larger batch goes in pieces
# A graph has room for twice the usual ids of each bag feature, or these. A batch with more runs without one.
MIN_BAG_LENGTH, MAX_BAG_LENGTH, MIN_GRAPH_IDS = 64, 1024, 4096
TRIAL_ROWS, TOLERANCE = 100, 1e-4


def open_on_gpu(
    folder: Path,
    manifest: Manifest,
    features: FittedFeatures,
    cpu: CpuBackend,
    cache: CacheMode,
    percent: float | None,
) -> "GpuBackend | CpuBackend":
    """The gate judged the scores of `cpu`, so the GPU is held to them."""
    if not torch.cuda.is_available():
        raise InputError(
            "There is no GPU that torch can use. Choose the device cpu, or install a CUDA build."
        )
    if manifest.model.is_custom:
        log.warning("Warning: a bundle holds your own module only as ONNX, so it is scored on the CPU.")
        return cpu
    torch.cuda.empty_cache()  # of a version that is no longer served
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        gpu = GpuBackend(folder, manifest, features, device, cache, percent)
    except torch.OutOfMemoryError as error:
        raise CtrflowError(
            "The model does not fit in the GPU's free memory. Keep its tables in host memory, with a small "
            "enough --gpu-percent, or try serving.tables: int8."
        ) from error
    hold_to_cpu(gpu, cpu, folder, manifest, features)
    return gpu


def hold_to_cpu(
    gpu: "GpuBackend", cpu: CpuBackend, folder: Path, manifest: Manifest, features: FittedFeatures
) -> None:
    """One trial batch is large enough to read sums."""
    for rows in sorted({1, TRIAL_ROWS, max(gpu.rows_for_sums, TRIAL_ROWS)}):
        batch = _trial_batch(features, Traffic(folder), rows)
        difference = np.abs(gpu.score(batch) - cpu.score(batch)).max()
        if not difference <= max(TOLERANCE, manifest.parity[1]):  # long summed bags round coarsely
            advice = "Try --cache off, or use the CPU." if gpu.cached_bags else "Use the CPU."
            raise CtrflowError(f"Scores on this GPU differ from the CPU's by {difference:.1e}. {advice}")


class GpuBackend:
    device = "cuda"

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        features: FittedFeatures,
        device: torch.device,
        cache: CacheMode = "auto",
        percent: float | None = None,
    ) -> None:
        """On a CPU `device` the same steps run without graphs, for tests."""
        self._device, self._tasks, self._lock = device, len(manifest.signature.outputs), threading.Lock()
        self._plan = plan = StagingPlan(manifest, features)
        architecture = build_architecture(Fields.of(features, self._tasks), manifest.model)
        architecture.load_state_dict(load_file(folder / DENSE_WEIGHTS))
        self._scorer = Scorer(architecture, manifest.signature.calibrations).to(device)
        loader = TableLoader(folder, manifest, features, plan, device)
        self._tables = tables = loader.load(cache, percent) if manifest.tables else None
        self._savings, self.cached_bags, self.rows_for_sums = None, list[int](), 0
        if isinstance(tables, TieredTables) and tables.cached_lookups:
            self.cached_bags = sorted({plan.bags[n - len(plan.one_hot)] for n in tables.cached_lookups})
            self._savings, self.rows_for_sums = _Savings(tables, plan), math.ceil(tables.min_samples)
        self._one_hot, self._columns, self._sources = (
            torch.tensor(numbers, dtype=torch.int64, device=device)
            for numbers in (plan.one_hot, plan.columns, plan.sources)
        )
        self._graphs: dict[int, _Graph] = {}
        if device.type == "cuda":
            pool = torch.cuda.graph_pool_handle()  # they run one at a time, so the largest sets the memory
            usual = [some.mean() for some in loader.bag_lengths]
            lengths = [int(np.clip(2 * usual[bag], MIN_BAG_LENGTH, MAX_BAG_LENGTH)) for bag in plan.bags]
            for rows in reversed(GRAPH_ROWS):
                ids = sum(max(rows * length, MIN_GRAPH_IDS) for length in lengths)
                self._graphs[rows] = _Graph(self, rows, ids, pool)

    def score(self, batch: RequestBatch, saved: np.ndarray | None = None) -> np.ndarray:
        scores = np.empty((len(batch.dense), self._tasks), np.float32)
        for start in range(0, len(scores), GRAPH_ROWS[-1]):
            out = scores[start : start + GRAPH_ROWS[-1]]
            piece = batch if len(out) == len(scores) else batch.part(start, start + len(out))
            graph, ids = self._graphs.get(1 << (len(out) - 1).bit_length()), self._plan.count_ids(piece)
            with self._lock, torch.cuda.device_of(self._one_hot):  # each thread has a current device
                if graph and ids <= graph.staging.capacity:
                    staging, out[:] = graph.staging, graph.run(piece)[: len(out)]
                else:
                    staging = Staging(self._plan, len(out), ids)
                    staging.fill(piece)
                    out[:] = self.forward(staging, torch.from_numpy(staging.words).to(self._device)).cpu()
                if self._savings and staging.rows >= self.rows_for_sums:
                    self._savings.collect(saved)
        return scores

    @torch.no_grad()
    def forward(self, staging: Staging, words: Tensor) -> Tensor:
        """`words` are the staging's, on the device."""
        plan, rows = self._plan, staging.rows
        dense, ids, bag_of_row, bag_offsets, bag_ids = (words[part] for part in staging.parts)
        dense = dense.view(torch.float32).view(rows, plan.dense_width)
        pooled = dense[:, :0]
        if self._tables:
            indices = ids.view(rows, plan.ids_width).T.index_select(0, self._one_hot).flatten()
            offsets = torch.arange(len(indices) + (not plan.bags), dtype=torch.int32, device=words.device)
            if plan.bags:
                offsets, indices = (
                    torch.cat([offsets, bag_offsets + len(indices)]),
                    torch.cat([indices, bag_ids]),
                )
            pooled = self._tables(indices, offsets)
            if self._savings and rows >= self.rows_for_sums:
                self._savings.fetch()
            if plan.bags:  # back to the model's order, and each bag's vector to all the rows that share it
                own = torch.arange(rows, device=words.device)[None]
                source_rows = torch.cat([own, bag_of_row.view(-1, rows)]).T[:, self._sources]
                pooled = pooled[source_rows, self._columns]
        return self._scorer(dense, pooled)


class _Savings:
    """The tables' running count of saved reads comes back with the scores."""

    def __init__(self, tables: TieredTables, plan: StagingPlan) -> None:
        counts = tables.saved
        self._counts, self._fetched = (
            counts,
            torch.zeros(len(counts), dtype=torch.int64, pin_memory=counts.is_cuda),
        )
        self._of_bags, self._bags = self._fetched.numpy()[len(plan.one_hot) :], plan.bags
        self._collected = counts.cpu().numpy()[len(plan.one_hot) :].copy()

    def fetch(self) -> None:
        self._fetched.copy_(self._counts, non_blocking=True)

    def collect(self, saved: np.ndarray | None) -> None:
        if saved is not None:  # a bag that reads several tables counts once
            np.maximum.at(most := np.zeros(len(saved)), self._bags, self._of_bags - self._collected)
            saved += most
        self._collected[:] = self._of_bags


class _Graph:
    def __init__(self, backend: GpuBackend, rows: int, ids: int, pool: "torch.cuda._POOL_HANDLE") -> None:
        self._pinned = torch.zeros(backend._plan.parts(rows, ids)[-1].stop, dtype=torch.int32).pin_memory()
        self.staging = Staging(backend._plan, rows, ids, self._pinned.numpy())
        self._words, self._out = (
            self._pinned.to(backend._device),
            torch.empty(rows, backend._tasks).pin_memory(),
        )
        self._scores, self._graph = self._out.numpy(), torch.cuda.CUDAGraph()
        self._is_ragged = bool(backend._plan.bags)
        # It compiles the kernels. On the stream below, it would share cuBLAS's scratch memory with the graphs
        # of a version that is serving meanwhile.
        backend.forward(self.staging, self._words)
        with torch.cuda.stream(streams.stream(backend._device, "step")):
            # Not `torch.cuda.graph`, which would stop the device while another version serves.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                if not self._is_ragged:
                    self._words.copy_(self._pinned, non_blocking=True)
                self._out.copy_(backend.forward(self.staging, self._words), non_blocking=True)
            finally:
                self._graph.capture_end()
        self._done = torch.cuda.Event()

    def run(self, batch: RequestBatch) -> np.ndarray:
        used = self.staging.fill(batch)
        if self._is_ragged:
            self._words[:used].copy_(self._pinned[:used], non_blocking=True)
        self._graph.replay()
        self._done.record()
        self._done.synchronize()
        return self._scores


def _trial_batch(features: FittedFeatures, traffic: Traffic, rows: int) -> RequestBatch:
    """Random values, but real bags, which reach sums and hot rows."""
    rng, ids, bags = np.random.default_rng(0), [], []
    for number, feature in enumerate(features.sparse):
        if feature.is_bag:
            held_out = traffic.held_out(number)
            bags.append(held_out.take(rng.integers(len(held_out.lengths), size=rows)))
        else:
            ids.append(rng.integers(1, features.coders[feature.coder].rows, size=rows))
    return RequestBatch.of([Inputs.stack(rows, list(rng.random((features.dense_width, rows))), ids, bags)])
