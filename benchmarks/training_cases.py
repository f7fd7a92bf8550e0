"""The models that training_step.py times, and shards of their workloads."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from embedding_workloads import CRITEO_ROWS, STANDARD, Workload

from ctrflow.config.model import ModelConfig
from ctrflow.data.storage import partitions
from ctrflow.data.values.columns import Column
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators import Codes
from ctrflow.features.operators.coder import FIRST
from ctrflow.features.operators.scaling import DenseFeature
from ctrflow.features.shards.files import Shard, shard_path, write_shard
from ctrflow.features.state import STATE, FittedFeatures, SparseFeature
from ctrflow.training.defaults import sized_model
from ctrflow.training.loading.batches import Batch

DENSE = 13


class Case(NamedTuple):
    model: ModelConfig
    workload: Workload
    epoch_rows: int  # over 3 GB of shards
    numbers: int = DENSE
    decay: float = 0.0  # the tables' weight decay


def _case(workload: Workload, epoch_rows: int, **model: object) -> Case:
    """One-hot features come before bags in a shard."""
    bags = [workload.bags[n % len(workload.bags)] for n in range(len(workload.rows))]
    tables = sorted(zip(workload.rows, bags, strict=True), key=lambda table: table[1] > 1)
    rows, bags = zip(*tables, strict=True)
    config = ModelConfig.model_validate(
        {"embedding_dim": workload.dims[0], "dropout": 0, "linear": False} | model
    )
    return Case(config, workload._replace(rows=rows, bags=bags), epoch_rows)


_MLPS = {"bottom": (512, 256), "hidden": (1024, 1024, 512, 256)}
_CROSS = {"cross_layers": 3, "cross_rank": 512, "structure": "stacked"}
CASES = {
    "DLRM": _case(STANDARD["one-hot"], 32_000_000, type="dlrm", **_MLPS),
    "DCNv2": _case(STANDARD["multi-hot"], 5_000_000, type="dcn_v2", **_MLPS, **_CROSS),
    "DeepFM": _case(STANDARD["narrow"], 32_000_000, type="deepfm", hidden=(400, 400, 400)),
}
# What `ctrflow run` trains on Criteo's log by default. Each categorical column also gives its count and its
# click rate, and each dense column also gives a bucket, here one of 16.
_ROWS = (*STANDARD["narrow"].rows, *(16,) * DENSE)
_DEFAULT = sized_model(ModelConfig(), is_large=True)
_WORKLOAD = Workload(_ROWS, (_DEFAULT.read_options().embedding_dim,), 8192, (1,) * len(_ROWS))
CASES["Default"] = Case(_DEFAULT, _WORKLOAD, 10_000_000, DENSE + 2 * len(CRITEO_ROWS), decay=0.001)
CASES["DCNv2, ragged"] = CASES["DCNv2"]._replace(workload=CASES["DCNv2"].workload._replace(lengths="ragged"))


def write_shards(case: Case, rows: int, folder: Path, device: str) -> None:
    """What the features stage would leave: shards of its sizes, and an eighth as many rows to validate on."""
    workload, scaling = case.workload, {"fill": None, "clip": (None, None), "log": False, "scale": "none"}
    is_bag = [length > 1 or workload.lengths != "fixed" for length in workload.bags]
    columns = [
        Column(name=f"C{n}", role="multi_hot" if bag else "categorical") for n, bag in enumerate(is_bag)
    ]
    (folder / STATE).mkdir()
    FittedFeatures(
        dense=tuple(
            DenseFeature(column=Column(name=f"I{n}", role="dense"), **scaling) for n in range(case.numbers)
        ),
        statistics=(),
        sparse=tuple(SparseFeature(columns=(column,), coder=n) for n, column in enumerate(columns)),
        coders=tuple(Codes(size=size) for size in workload.rows),
    ).write(folder / STATE)
    bag_ids = sum(length for length, bag in zip(workload.bags, is_bag, strict=True) if bag)
    size = min(partitions.PARTITION_ROWS, partitions.PARTITION_BAG_IDS // max(bag_ids, 1))
    for part, count in (("train", rows), ("validation", rows // 8)):
        (folder / part).mkdir()
        for number, start in enumerate(range(0, count, size)):
            shard = _draw(
                workload._replace(samples=min(size, count - start)), is_bag.count(False), case.numbers, device
            )
            write_shard(shard, shard_path(folder, part, number))


def draw_batch(case: Case, device: str) -> Batch:
    """As the loader would give it, of new rows."""
    rows, (indices, offsets, _) = case.workload.samples, case.workload.draw(device)
    dense = torch.randn(rows, case.numbers, device=device)
    labels = torch.rand(rows, device=device) < (dense[:, 0] - 1).sigmoid()
    return Batch(
        torch.column_stack([dense, labels, torch.full_like(dense[:, 0], 1 / rows)]), indices + FIRST, offsets
    )


def _draw(workload: Workload, one_hot: int, numbers: int, device: str) -> Shard:
    rows, (indices, offsets, _) = workload.samples, workload.draw(device)
    dense, indices = torch.randn(rows, numbers, device=device), indices + FIRST
    ids = indices[: one_hot * rows].view(one_hot, rows).T.contiguous().cpu().numpy()
    bags = []
    for feature in range(one_hot, len(workload.rows)):
        bounds = offsets[feature * rows : (feature + 1) * rows + 1].long().cpu().numpy()
        bags.append(Bags(indices[bounds[0] : bounds[-1]].cpu().numpy(), bounds - bounds[0]))
    labels = torch.rand(rows, device=device) < (dense[:, 0] - 1).sigmoid()
    return Shard(Inputs(dense.cpu().numpy(), ids, tuple(bags)), labels.cpu().numpy().astype(np.int8)[:, None])
