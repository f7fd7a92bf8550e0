"""The tables and batches that embedding_step.py times."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

# The 26 categorical columns of Criteo's terabyte log, and the bag lengths that MLPerf's DCNv2 gives them.
CRITEO_ROWS = (
    40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282, 10,
    2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36,
)  # fmt: skip
MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
SCATTER = 2_654_435_761  # spreads the popular ranks over a table


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None


class Workload(NamedTuple):
    rows: tuple[int, ...]
    dims: tuple[int, ...]  # repeated over the tables, as are the bags
    samples: int
    bags: tuple[int, ...]  # mean lengths
    zipf: float = 1.05  # 0 draws ids uniformly
    lengths: Literal["fixed", "ragged", "heavy-tailed"] = "fixed"
    hot_share: float = 0.0  # of each table's lookups, which all go to one id
    dtype: torch.dtype = torch.float32
    id_dtype: torch.dtype = torch.int32
    pooling: Literal["sum", "mean", "none"] = "sum"
    weighted: bool = False
    optimizer: str = "rowwise_adagrad"

    @property
    def tables(self) -> list[tuple[int, int]]:
        return [(rows, self.dims[table % len(self.dims)]) for table, rows in enumerate(self.rows)]

    def draw(self, device: str) -> Batch:
        lengths = [
            self._lengths(self.bags[table % len(self.bags)], device) for table in range(len(self.rows))
        ]
        ids = [self._ids(rows, int(n.sum()), device) for rows, n in zip(self.rows, lengths, strict=True)]
        indices, offsets = torch.cat(ids), torch.nn.functional.pad(torch.cat(lengths).cumsum(0), (1, 0))
        weights = torch.rand(len(indices), device=device) if self.weighted else None
        return Batch(indices.to(self.id_dtype), offsets.to(self.id_dtype), weights)

    def _lengths(self, mean: int, device: str) -> Tensor:
        if self.lengths == "ragged":
            return torch.randint(2 * mean + 1, (self.samples,), device=device)
        if self.lengths == "heavy-tailed":  # Pareto of shape 1.2, cut at 200 times the mean
            draws = (1 - torch.rand(self.samples, device=device)) ** (-1 / 1.2)
            return (draws * mean / 4.8).round().clamp(max=200 * mean).long()
        return torch.full((self.samples,), mean, device=device)

    def _ids(self, rows: int, count: int, device: str) -> Tensor:
        uniform = torch.rand(count, dtype=torch.float64, device=device)
        ids = (uniform * rows).long()
        if self.zipf:
            power = 1 - self.zipf
            ranks = (uniform * ((rows + 1) ** power - 1) + 1) ** (1 / power)
            ids = (ranks.long().clamp(1, rows) - 1) * SCATTER % rows
        return ids.masked_fill(torch.rand(count, device=device) < self.hot_share, rows // 2)

    def least_bytes(self, batch: Batch, out: Tensor) -> int:
        """Distinct rows are read twice and written once. Ids, the output and its gradient move once."""
        sizes = batch.offsets[:: self.samples].diff().tolist()
        distinct = [len(ids.unique()) for ids in batch.indices.split(sizes)]
        row_bytes = (
            sum(n * dim for n, (_, dim) in zip(distinct, self.tables, strict=True)) * self.dtype.itemsize
        )
        return 3 * row_bytes + batch.indices.nbytes + 2 * out.nbytes


def _criteo(cap: int) -> tuple[int, ...]:
    return tuple(min(rows, cap) for rows in CRITEO_ROWS)


STANDARD = {
    "one-hot": Workload(_criteo(4_000_000), (128,), 65_536, (1,)),
    "multi-hot": Workload(_criteo(4_000_000), (128,), 8192, MLPERF_BAGS),
    "long-uniform": Workload((1_000_000,) * 16, (128,), 4096, (64,), zipf=0),
    "long-zipf": Workload((1_000_000,) * 16, (128,), 4096, (64,)),
    "narrow": Workload(_criteo(1_000_000), (16,), 4096, (1,)),
}
_ONE, _MULTI, _LONG = (STANDARD[name] for name in ("one-hot", "multi-hot", "long-zipf"))
_MIXED = (64, 4, 128, 16, 256, 24, 8, 100, 32)

# Shapes that are unlike the standard ones. Their tables, dims and batches are no round numbers.
_FEW = (2_000_000, 50_000, 700_000, 3_000_000, 1200)
ODD = {
    "5 tables, dim 48": Workload(_FEW, (48,), 16_384, (1, 1, 120, 120, 3), zipf=0.9),
    "6 tables, dim 320": Workload((*_FEW, 90_000), (320,), 6000, (11,), zipf=0.7),
    "3 tables, dim 80, bags of 400": Workload(_FEW[:3], (80,), 1500, (400,), lengths="ragged"),
    "2 tables, dim 20, bags of 2,000": Workload(_FEW[:2], (20,), 300, (2000,), zipf=0.8),
    "100 small tables, dim 24": Workload((30, 800, 5000, 170) * 25, (24,), 3000, (1, 2, 1, 5, 1)),
    "100 small tables, dim 100": Workload((1000,) * 100, (100,), 5000, (2,), zipf=0),
    "8 tables, dim 200, heavy-tailed": Workload((400_000,) * 8, (200,), 5000, (15,), 0.9, "heavy-tailed"),
    "9 tables, dim 12, heavy-tailed": Workload((900_000,) * 9, (12,), 10_000, (20,), 0.6, "heavy-tailed"),
}

# Each changes one thing in a standard workload.
SWEEP = {
    **{f"multi-hot, dim {dim}": _MULTI._replace(dims=(dim,)) for dim in (4, 8, 16, 32, 64, 96, 160, 256)},
    **{f"one-hot, dim {dim}": _ONE._replace(dims=(dim,)) for dim in (4, 32, 256)},
    "one-hot, mixed dims": _ONE._replace(dims=_MIXED),
    "multi-hot, mixed dims": _MULTI._replace(dims=_MIXED),
    **{f"multi-hot, {kind}": _MULTI._replace(lengths=kind) for kind in ("ragged", "heavy-tailed")},
    **{f"long-zipf, {kind}": _LONG._replace(lengths=kind) for kind in ("ragged", "heavy-tailed")},
    **{
        f"{name}, fp16": STANDARD[name]._replace(dtype=torch.float16)
        for name in ("one-hot", "multi-hot", "long-uniform")
    },
    **{f"one-hot, batch {n}": _ONE._replace(samples=n) for n in (256, 4096)},
    **{f"multi-hot, batch {n}": _MULTI._replace(samples=n) for n in (256, 2048, 65_536)},
    "one-hot, half on one id": _ONE._replace(hot_share=0.5),
    "multi-hot, half on one id": _MULTI._replace(hot_share=0.5),
    "one table, half on one id": _LONG._replace(rows=(1_000_000,), samples=65_536, hot_share=0.5),
    "400 tables": Workload((50_000,) * 400, (64,), 1024, (1, 4, 1, 12)),
    "multi-hot, int64 ids": _MULTI._replace(id_dtype=torch.int64),
    "multi-hot, mean": _MULTI._replace(pooling="mean"),
    "multi-hot, weighted": _MULTI._replace(weighted=True),
    "multi-hot, unpooled": _MULTI._replace(pooling="none"),
    **{f"multi-hot, {name}": _MULTI._replace(optimizer=name) for name in ("sgd", "adagrad", "adam")},
}
