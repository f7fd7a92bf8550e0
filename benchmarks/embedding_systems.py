"""The systems that embedding_step.py times."""

from collections.abc import Iterator

import torch
from embedding_workloads import Batch, Workload
from torch import Tensor

from ctrflow.kernels import Table, TableBatchedEmbedding

LR = 0.01


def ctrflow(workload: Workload, device: str, *, deferred: bool = False) -> TableBatchedEmbedding:
    tables = [Table(rows, dim, workload.pooling) for rows, dim in workload.tables]
    return TableBatchedEmbedding(
        tables, workload.optimizer, LR, dtype=workload.dtype, deferred=deferred, device=device
    )


def fbgemm(
    workload: Workload, device: str, output: torch.dtype = torch.float32, decay: float = 0.0
) -> Iterator[torch.nn.Module]:
    """Every setting that may be its fastest. Ids are checked, and 16-bit weights get the cheaper rounding.

    Its `decay` shrinks only the rows that a batch reads, which is less work than ctrflow's.
    """
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    on_gpu = device == "cuda"
    home = ops.EmbeddingLocation["DEVICE" if on_gpu else "HOST"], ops.ComputeDevice[device.upper()]
    name = workload.optimizer.upper()
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table, *home) for table in workload.tables],
        optimizer=ops.OptimType[name if name == "ADAM" else f"EXACT_{name}"],
        learning_rate=LR,
        weights_precision=ops.SparseType.from_dtype(workload.dtype),
        output_dtype=ops.SparseType.from_dtype(output),
        pooling_mode=ops.PoolingMode[workload.pooling.upper()],
        bounds_check_mode=ops.BoundsCheckMode["V2_WARNING" if on_gpu else "WARNING"],
        stochastic_rounding=False,
        weight_decay=decay,
        weight_decay_mode=ops.WeightDecayMode["DECOUPLE" if decay else "NONE"],
    )
    yield module
    if on_gpu and workload.pooling != "none":
        module.is_experimental = True  # its second forward kernel; use_experimental_tbe=True sets only this
        yield module


class StockPyTorch(torch.nn.Module):
    """One sparse `nn.EmbeddingBag` for each table, with SGD: the least work that torch's optimisers offer."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__()
        self.bags = torch.nn.ModuleList(
            torch.nn.EmbeddingBag(*table, mode="sum", sparse=True, include_last_offset=True, device=device)
            for table in workload.tables
        )
        self.optimizer = torch.optim.SGD(self.parameters(), LR)

    def split(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Its own layout of a batch, which is made outside the timing."""
        samples = (len(batch.offsets) - 1) // len(self.bags)
        bounds = [batch.offsets[at : at + samples + 1] for at in range(0, len(batch.offsets) - 1, samples)]
        return [(batch.indices[offsets[0] : offsets[-1]], offsets - offsets[0]) for offsets in bounds]

    def forward(self, *inputs: tuple[Tensor, Tensor]) -> Tensor:
        return torch.cat([bag(*pair) for bag, pair in zip(self.bags, inputs, strict=True)], 1)

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
