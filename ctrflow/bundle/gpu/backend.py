"""The GPU back end: our kernels, with one CUDA graph for each batch size.

A batch is one copy to the device, one graph launch and one copy back.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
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
from ctrflow.bundle.scoring import GPU_TOLERANCE
from ctrflow.config.schema import CacheMode
from ctrflow.errors import CtrflowError, InputError
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.state import FittedFeatures
from ctrflow.kernels import streams
from ctrflow.models.base import build_architecture
from ctrflow.models.batch import Fields
from ctrflow.models.jagged import Jagged
from ctrflow.models.scorer import Scorer

log = logging.getLogger(__name__)

# The batch sizes that have a graph. A batch is padded to the next size, and a larger one is scored in pieces.
GRAPH_ROWS = tuple(1 << power for power in range(14))
# A graph has room for twice each bag feature's mean length, within these limits, and for at least
# MIN_GRAPH_IDS ids of each feature. A batch with more ids runs without a graph.
MIN_BAG_LENGTH, MAX_BAG_LENGTH, MIN_GRAPH_IDS = 64, 1024, 4096
TRIAL_ROWS = 100  # of a batch, for the check against the CPU


def open_on_gpu(
    folder: Path,
    manifest: Manifest,
    features: FittedFeatures,
    cpu: CpuBackend,
    cache: CacheMode,
    percent: float | None,
    is_for_batches: bool = False,
) -> "GpuBackend | CpuBackend":
    """Opens a bundle on the current GPU, and checks its scores against those of `cpu`, which the gate judged.

    `percent` is `gpu_percent` of `ctrflow.load`. With `is_for_batches`, only the largest graph is captured. A
    user's own module cannot run on a GPU, so for such a bundle this warns and returns `cpu`.
    """
    if not torch.cuda.is_available():
        raise InputError(
            "There is no GPU that torch can use. Choose the device cpu, or install a CUDA build."
        )
    if manifest.model.is_custom:
        log.warning("Warning: a bundle holds your own module only as ONNX, so it is scored on the CPU.")
        return cpu
    torch.cuda.empty_cache()  # frees the memory of any version that is no longer served
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        gpu = GpuBackend(
            folder, manifest, features, device, cache, percent, GRAPH_ROWS[-1:] if is_for_batches else None
        )
    except torch.OutOfMemoryError as error:
        raise CtrflowError(
            "The model does not fit in the GPU's free memory. Keep its tables in host memory, with a small "
            "enough --gpu-percent, or try serving.tables: int8."
        ) from error
    check_against_cpu(gpu, cpu, folder, manifest, features)
    return gpu


def check_against_cpu(
    gpu: "GpuBackend", cpu: CpuBackend, folder: Path, manifest: Manifest, features: FittedFeatures
) -> None:
    """Raises CtrflowError if the GPU's scores differ from the CPU's on a few trial batches.

    One of the batches is large enough for the GPU to read partial sums.
    """
    for rows in sorted({1, TRIAL_ROWS, max(gpu.rows_for_sums, TRIAL_ROWS)}):
        batch = _trial_batch(features, Traffic(folder), rows)
        difference = np.abs(gpu.score(batch) - cpu.score(batch)).max()
        if not difference <= max(GPU_TOLERANCE, manifest.parity[1]):  # long summed bags round coarsely
            advice = "Try --cache off, or use the CPU." if gpu.cached_bags else "Use the CPU."
            raise CtrflowError(f"Scores on this GPU differ from the CPU's by {difference:.1e}. {advice}")


class GpuBackend:
    """The `Backend` for a GPU. Threads may share it, and their batches run one at a time.

    `rows_for_sums` is the least number of rows for which a batch reads partial sums, or 0 without a cache.
    """

    device = "cuda"

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        features: FittedFeatures,
        device: torch.device,
        cache: CacheMode = "auto",
        percent: float | None = None,
        graph_rows: Sequence[int] | None = None,
    ) -> None:
        """Loads the model and captures a graph for each of `graph_rows`, or else of GRAPH_ROWS.

        For tests, a CPU `device` runs the same steps without graphs.
        """
        self._device, self._lock = device, threading.Lock()
        self._tasks = len(manifest.signature.outputs)
        self._plan = plan = StagingPlan(manifest, features)
        architecture = build_architecture(Fields.of(features, self._tasks), manifest.model)
        architecture.load_state_dict(load_file(folder / DENSE_WEIGHTS))
        self._scorer = Scorer(architecture, manifest.signature.calibrations).to(device)
        loader = TableLoader(folder, manifest, features, plan, device)
        self.tables = tables = loader.load(cache, percent) if manifest.tables else None
        self._savings: _Savings | None = None
        self.cached_bags: list[int] = []
        self.rows_for_sums = 0
        if isinstance(tables, TieredTables) and tables.cached_lookups:
            self.cached_bags = sorted({plan.bags[n - len(plan.one_hot)] for n in tables.cached_lookups})
            self._savings = _Savings(tables, plan)
            self.rows_for_sums = math.ceil(tables.min_samples)
        self._one_hot, self._columns, self._sources = (
            torch.tensor(numbers, dtype=torch.int64, device=device)
            for numbers in (plan.one_hot, plan.columns, plan.sources)
        )
        self._graphs: dict[int, _Graph] = {}
        if device.type == "cuda":
            pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share memory
            mean_lengths = [some.mean() for some in loader.bag_lengths]
            lengths = [
                int(np.clip(2 * mean_lengths[bag], MIN_BAG_LENGTH, MAX_BAG_LENGTH))
                for bag in plan.staged_bags
            ]
            for rows in reversed(graph_rows or GRAPH_ROWS):
                ids = sum(max(rows * length, MIN_GRAPH_IDS) for length in lengths)
                self._graphs[rows] = _Graph(self.forward, plan, device, rows, ids, self._tasks, pool)

    def score(self, batch: RequestBatch, saved: np.ndarray | None = None) -> np.ndarray:
        """Implements `Backend.score`, with the smallest graph that has the rows, if the ids fit too."""
        scores = np.empty((len(batch.dense), self._tasks), np.float32)
        for start in range(0, len(scores), GRAPH_ROWS[-1]):
            out = scores[start : start + GRAPH_ROWS[-1]]
            piece = batch if len(out) == len(scores) else batch.part(start, start + len(out))
            graph = self._graphs.get(1 << (len(out) - 1).bit_length())
            ids = self._plan.count_ids(piece)
            with self._lock, torch.cuda.device_of(self._one_hot):  # each thread has a current device
                if graph and ids <= graph.staging.capacity:
                    staging = graph.staging
                    out[:] = graph.run(piece)[: len(out)]
                else:
                    staging = Staging(self._plan, len(out), ids + 1)
                    staging.fill(piece)
                    out[:] = self.forward(staging, torch.from_numpy(staging.words).to(self._device)).cpu()
                if self._savings and staging.rows >= self.rows_for_sums:
                    self._savings.collect(saved)
        return scores

    @torch.no_grad()
    def forward(self, staging: Staging, words: Tensor) -> Tensor:
        """Returns the [staging.rows, tasks] scores on the device.

        `words` is `staging.words`, copied there.
        """
        plan, rows = self._plan, staging.rows
        dense, ids, bag_of_row, bag_offsets, bag_ids = (words[part] for part in staging.parts)
        dense = dense.view(torch.float32).view(rows, plan.dense_width)
        pooled = dense[:, :0]
        if self.tables and plan.tables:
            indices = ids.view(rows, plan.ids_width).T.index_select(0, self._one_hot).flatten()
            offsets = torch.arange(len(indices) + (not plan.bags), dtype=torch.int32, device=words.device)
            if plan.bags:
                offsets = torch.cat([offsets, bag_offsets[: rows * len(plan.bags) + 1] + len(indices)])
                indices = torch.cat([indices, bag_ids])
            pooled = self.tables(indices, offsets)
            if self._savings and rows >= self.rows_for_sums:
                self._savings.fetch()
            if plan.bags:  # restore the model's order of lookups, and give each row its bag's embedding
                own_rows = torch.arange(rows, device=words.device)[None]
                source_rows = torch.cat([own_rows, bag_of_row.view(-1, rows)]).T[:, self._sources]
                pooled = pooled[source_rows, self._columns]
        sequences = [
            self._sequence(number, rows, bag_of_row, bag_offsets, bag_ids)
            for number in range(len(plan.sequences))
        ]
        return self._scorer(dense, pooled, sequences)

    def _sequence(self, number: int, rows: int, bag_of_row: Tensor, offsets: Tensor, ids: Tensor) -> Jagged:
        """Returns the nth unpooled sequence of a staged batch. Rows that share a history share its items."""
        assert isinstance(self.tables, TieredTables)
        bag, _, last = self._plan.sequences[number]
        offsets = offsets[rows * (len(self._plan.bags) + 2 * number) :][: rows + 1]
        places = torch.arange(min(rows * last, len(ids) // 2) + 1, dtype=torch.int32, device=ids.device)
        # The sequence's ids start at its first offset, and their details at its last.
        own, details = ids[(offsets[::rows, None] + places).clamp(max=len(ids) - 1)]
        items = self.tables.items(number, own, offsets[-1] - offsets[0])
        bags = bag_of_row.view(-1, rows)[bag]
        starts, lengths = offsets[bags] - offsets[0], offsets.diff()[bags]
        return Jagged(
            items, details, starts, lengths, torch.arange(last, dtype=torch.int32, device=ids.device)
        )


class _Savings:
    """Brings the tables' running count of saved reads back from the device, together with the scores."""

    def __init__(self, tables: TieredTables, plan: StagingPlan) -> None:
        self._counts = counts = tables.saved
        self._fetched = torch.zeros(len(counts), dtype=torch.int64, pin_memory=counts.is_cuda)
        self._of_bags, self._bags = self._fetched.numpy()[len(plan.one_hot) :], plan.bags
        self._collected = counts.cpu().numpy()[len(plan.one_hot) :].copy()

    def fetch(self) -> None:
        """Queues the copy of the counts to the host. A graph can capture this."""
        self._fetched.copy_(self._counts, non_blocking=True)

    def collect(self, saved: np.ndarray | None) -> None:
        """Adds the reads that were saved since the last call to `saved` [bag features]."""
        if saved is not None:  # a bag that reads several tables counts once
            most = np.zeros(len(saved))
            np.maximum.at(most, self._bags, self._of_bags - self._collected)
            saved += most
        self._collected[:] = self._of_bags


class _Graph:
    """A CUDA graph of `forward` for up to `rows` rows and `ids` bag ids, with its pinned buffers."""

    def __init__(
        self,
        forward: Callable[[Staging, Tensor], Tensor],
        plan: StagingPlan,
        device: torch.device,
        rows: int,
        ids: int,
        tasks: int,
        pool: "torch.cuda._POOL_HANDLE",
    ) -> None:
        self._pinned = torch.zeros(plan.parts(rows, ids)[-1].stop, dtype=torch.int32).pin_memory()
        self.staging = Staging(plan, rows, ids, self._pinned.numpy())
        self._words = self._pinned.to(device)
        self._out = torch.empty(rows, tasks).pin_memory()
        self._scores, self._graph = self._out.numpy(), torch.cuda.CUDAGraph()
        # With bags, the number of words in use varies, so the copy to the device stays outside the graph.
        self._is_ragged = bool(plan.staged_bags)
        # This first call compiles the kernels. It must not run on the stream below, where it would share
        # cuBLAS's scratch memory with the graphs of a version that is serving meanwhile.
        forward(self.staging, self._words)
        with torch.cuda.stream(streams.stream(device, "step")):
            # `torch.cuda.graph` would synchronise the whole device, while another version may be serving.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                if not self._is_ragged:
                    self._words.copy_(self._pinned, non_blocking=True)
                self._out.copy_(forward(self.staging, self._words), non_blocking=True)
            finally:
                self._graph.capture_end()
        self._done = torch.cuda.Event()

    def run(self, batch: RequestBatch) -> np.ndarray:
        """Scores a batch, and returns a [rows, tasks] view that the next run overwrites."""
        used = self.staging.fill(batch)
        if self._is_ragged:
            self._words[:used].copy_(self._pinned[:used], non_blocking=True)
        self._graph.replay()
        self._done.record()
        self._done.synchronize()
        return self._scores


def _trial_batch(features: FittedFeatures, traffic: Traffic, rows: int) -> RequestBatch:
    """Returns a batch of random values, but with real bags, so that partial sums and hot rows are read."""
    rng, ids, bags = np.random.default_rng(0), [], []
    draws = rng.integers(2**31, size=rows)  # every bag is of the same rows, so a history fits its details
    for number, feature in enumerate(features.sparse):
        if feature.is_bag:
            held_out = traffic.held_out(number)
            bags.append(held_out.take(draws % len(held_out.lengths)))
        else:
            ids.append(rng.integers(1, features.coders[feature.coder].rows, size=rows))
    return RequestBatch.of([Inputs.stack(rows, list(rng.random((features.dense_width, rows))), ids, bags)])
