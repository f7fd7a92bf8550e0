"""What a model asks of any placement: its tables' sizes from the fitted features, and their lookups."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctrflow.config.train import TrainConfig
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.shards.files import read_shard
from ctrflow.kernels.optim.rules import RULES
from ctrflow.training.loading.loader import WINDOW_BYTES
from ctrflow.training.outline import Outline
from ctrflow.training.planner.plan import TablePlan

SAMPLE_SHARDS, SAMPLE_ROWS = 2, 4096  # of each
# Estimates, in bytes. The activations are for each input value of a row, and the sort's for each id.
ACTIVATION_BYTES, DENSE_BYTES, SORT_BYTES, LOADER_WINDOWS = 64, 26, 48, 10


@dataclass(frozen=True)
class Demand:
    tables: tuple[TablePlan, ...]
    columns: tuple[frozenset[str], ...]  # that read each table
    samples: tuple[np.ndarray, ...]  # of each table's ids
    matrices: int  # that a table keeps, with a value for each element: its weights, and any optimiser state
    scalars: int  # that it keeps for each row
    batch_size: int
    dense_inputs: int
    dense_weights: int
    is_deferred: bool

    def shares(self, table: int, processes: int) -> np.ndarray:
        """Of its lookups, for each process, if it is split. One very common id makes them uneven."""
        counts = np.bincount(self.samples[table] % processes, minlength=processes) + 1e-9
        return np.asarray(counts / counts.sum())

    def working_bytes(self, rows: int, ids: float, pooled_values: float, has_gpu: bool) -> int:
        """For a process that trains on `rows` of a batch, looks up `ids`, and sends `pooled_values`."""
        width = self.dense_inputs + sum(table.lookups * table.dim for table in self.tables)
        kept = 4 * max((table.dim for table in self.tables), default=0) * self.is_deferred
        loader = LOADER_WINDOWS * WINDOW_BYTES["cuda"] if has_gpu else 4 * WINDOW_BYTES["cpu"]
        activations = ACTIVATION_BYTES * rows * width + 16 * pooled_values
        return int(loader + DENSE_BYTES * self.dense_weights + activations + (SORT_BYTES + kept) * ids)


def measure_demand(outline: Outline, config: TrainConfig) -> Demand:
    features, paths, network, recipe = outline
    rule, sample = RULES[config.embedding_optimizer], _sample(paths)
    matrices = 1 + rule.moments + (rule.squares == "element")
    scalars = (rule.squares == "row") + (recipe.embedding_weight_decay > 0)
    ids = [np.concatenate([sample.sparse(n).indices for n in table.features]) for table in network.layout]
    tables = [
        TablePlan(
            name=features.sparse[table.features[0]].name,
            rows=shape.rows,
            dim=shape.dim,
            pooling="mean" if shape.pooling == "mean" else "sum",
            lookups=len(table.features),
            ids_per_row=len(own) / len(sample),
            size=4 * shape.rows * (matrices * shape.dim + scalars),
        )
        for table, shape, own in zip(network.layout, network.shapes, ids, strict=True)
    ]
    return Demand(
        tables=tuple(tables),
        columns=tuple(frozenset(features.sparse[n].name for n in table.features) for table in network.layout),
        samples=tuple(ids),
        matrices=matrices,
        scalars=scalars,
        batch_size=recipe.batch_size,
        dense_inputs=features.dense_width,
        dense_weights=sum(weight.numel() for weight in network.parameters()),
        is_deferred=config.is_deferred,
    )


def _sample(paths: list[Path]) -> Inputs:
    """Rows from all over the middle and the last shard. Histories are often short at a log's start."""
    chosen = sorted({len(paths) * (n + 1) // SAMPLE_SHARDS - 1 for n in range(SAMPLE_SHARDS)} - {-1})
    shards = (read_shard(paths[number]).inputs for number in chosen)
    return Inputs.join([one.take(np.arange(0, len(one), -(-len(one) // SAMPLE_ROWS))) for one in shards])
