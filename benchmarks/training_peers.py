"""The same models, as an expert and as a newcomer would build them, without ctrflow's code."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import embedding_systems
import torch
from embedding_workloads import Workload
from timing import DEVICE, microseconds
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad
from training_cases import DENSE, Case

from ctrflow.training.loading.batches import Batch


def _mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


def _cross_layers(width: int, rank: int, layers: int) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width)) for _ in range(layers)
    )


class PaddedModel(nn.Module):
    """A model's dense part, which gives the loss. Its widths are padded to multiples of `align`."""

    def __init__(self, align: int) -> None:
        super().__init__()
        self.align = align

    def _up(self, width: int) -> int:
        return -(-width // self.align) * self.align

    def _padded(self, x: Tensor) -> Tensor:
        missing = self._up(x.shape[1]) - x.shape[1]
        return pad(x, (0, 0) * (x.dim() - 2) + (0, missing)) if missing else x


class DensePart(PaddedModel):
    """DLRM, DCNv2 or DeepFM, as in its paper."""

    def __init__(self, case: Case, align: int) -> None:
        super().__init__(align)
        model = case.model.read_options()
        self.kind, self.dim, count = case.model.type, model.embedding_dim, len(case.workload.rows) + 1
        if self.kind == "deepfm":
            self.vectors = nn.Parameter(torch.randn(DENSE, self.dim) * 0.01)
            width = (DENSE + count - 1) * self.dim
        else:
            self.bottom, width = _mlp(self._up(DENSE), *model.bottom, self.dim), count * self.dim
        if self.kind == "dlrm":
            first, second = torch.tril_indices(count, count, offset=-1)
            self.register_buffer("pairs", first * self._up(count) + second)
            width = self._up(self.dim + len(first))
        elif self.kind == "dcn_v2":
            self.cross = _cross_layers(width, model.cross_rank, model.cross_layers)
        self.top = nn.Sequential(*_mlp(width, *model.hidden), nn.Linear(model.hidden[-1], 1))

    def forward(self, dense: Tensor, pooled: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            if self.kind == "deepfm":
                first = (dense[:, :, None] * self.vectors).flatten(1)
            else:
                first = self.bottom(self._padded(dense))
            x = x0 = torch.cat([first.to(pooled.dtype), pooled], 1)
            vectors, extra = x.unflatten(1, (-1, self.dim)), 0
            if self.kind == "dlrm":
                vectors = self._padded(vectors)
                dots = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
                x = self._padded(torch.cat([first, dots], 1))
            elif self.kind == "dcn_v2":
                for layer in self.cross:
                    x = x0 * layer(x) + x
            else:
                extra = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
            return binary_cross_entropy_with_logits(self.top(x)[:, 0].float() + extra, labels)


class DefaultDensePart(PaddedModel):
    """The default model: DCNv2 with no bottom MLP, and with the pairs' dot products and a linear term.

    `pooled` has the embeddings, and then `id_width` columns for each id's weight, of which the first is used.
    """

    def __init__(self, case: Case, align: int, id_width: int) -> None:
        super().__init__(align)
        model, self.id_width = case.model.read_options(), id_width
        self.count, self.dim = len(case.workload.rows), model.embedding_dim
        first, second = torch.tril_indices(self.count, self.count, offset=-1)
        self.register_buffer("pairs", first * self._up(self.count) + second)
        width = self._up(self.count * self.dim + case.numbers)
        self.cross = _cross_layers(width, model.cross_rank, model.cross_layers)
        self.top = nn.Sequential(
            *_mlp(self._up(width + len(first)), *model.hidden), nn.Linear(model.hidden[-1], 1)
        )
        self.linear = nn.Parameter(torch.zeros(case.numbers))

    def forward(self, dense: Tensor, pooled: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            embeddings, weights = pooled.split([self.count * self.dim, self.count * self.id_width], 1)
            vectors = self._padded(embeddings.unflatten(1, (-1, self.dim)))
            dots = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
            x = x0 = self._padded(torch.cat([0.05 * embeddings, dense.to(pooled.dtype)], 1))
            for layer in self.cross:
                x = x0 * layer(x) + x
            deep = self.top(self._padded(torch.cat([x, 0.27 * dots], 1)))[:, 0].float()
            linear = (dense * self.linear).sum(1) + 0.25 * weights[:, :: self.id_width].float().sum(1)
            return binary_cross_entropy_with_logits(deep + linear, labels)


def _build(case: Case, align: int, id_width: int) -> tuple[PaddedModel, Workload]:
    """The model's dense part, and its tables. A linear term has a table of `id_width` for each feature."""
    workload = case.workload
    if not getattr(case.model.read_options(), "linear", False):
        return DensePart(case, align), workload
    dims = (*(dim for _, dim in workload.tables), *(id_width,) * len(workload.rows))
    return DefaultDensePart(case, align, id_width), workload._replace(rows=workload.rows * 2, dims=dims)


def matrix_flops(case: Case) -> int:
    """Of the linear layers in one step: a product forward, and two backward."""
    layers = [layer for layer in _build(case, 1, 1)[0].modules() if isinstance(layer, nn.Linear)]
    return 6 * case.workload.samples * sum(layer.weight.numel() for layer in layers)


def _step(tables: nn.Module, part: Callable, optimizers: Sequence, ids: Sequence, *values: Tensor) -> None:
    dense, labels = values
    part(dense, tables(*ids), labels).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def _values(batch: Batch) -> tuple[Tensor, Tensor]:
    return batch.dense.contiguous(), batch.labels[:, 0].contiguous()


def expert(case: Case, batches: Sequence[Batch]) -> float:
    """Microseconds for a step of FBGEMM at its best, `torch.compile` and fused Adam, in one CUDA graph.

    On a CPU it is FBGEMM's C++ and eager float32.
    """
    on_gpu, (part, workload) = DEVICE == "cuda", _build(case, 8, 4)  # FBGEMM's dims are multiples of 4
    optimizer = torch.optim.Adam(part.to(DEVICE).parameters(), fused=True, capturable=on_gpu)
    torch.compiler.reset()
    compiled, times = torch.compile(part, fullgraph=True, dynamic=False) if on_gpu else part, []
    for tables in embedding_systems.fbgemm(
        workload, DEVICE, torch.bfloat16 if on_gpu else torch.float32, case.decay
    ):
        steps = [
            partial(_step, tables, compiled, [optimizer], batch[1:3], *_values(batch)) for batch in batches
        ]
        times.append(microseconds(steps))
    return min(times)


def stock(case: Case, batches: Sequence[Batch]) -> float:
    """Eager, with sparse `nn.EmbeddingBag` and SGD for the tables."""
    part, workload = _build(case, 1, 1)
    tables, part = embedding_systems.StockPyTorch(workload, DEVICE), part.to(DEVICE)
    optimizers = [torch.optim.Adam(part.parameters()), tables.optimizer]
    steps = [
        partial(_step, tables, part, optimizers, tables.split(batch), *_values(batch)) for batch in batches
    ]
    return microseconds(steps, captured=False)
