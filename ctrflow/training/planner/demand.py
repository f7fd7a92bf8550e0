"""Measuring what a model needs from any placement: its tables' sizes, and how many ids a row looks up."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctrflow.config.train import TrainConfig
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.shards.files import read_shard
from ctrflow.kernels.optim.rules import RULES
from ctrflow.training.loading.loader import WINDOW_BYTES
from ctrflow.training.planner.plan import TablePlan
from ctrflow.training.spec import TrainingSpec

SAMPLE_SHARDS, SAMPLE_ROWS = 2, 4096  # ids are counted in at most this many rows from each of these shards
# Estimates of a step's working memory.
ACTIVATION_BYTES = 64  # for each input value of each row
DENSE_BYTES = 26  # for each dense weight, with its gradient, optimiser state and copies
SORT_BYTES = 48  # for each id, to sort the lookups
LOADER_WINDOWS = 10  # the loader's GPU memory, in windows


@dataclass(frozen=True)
class Demand:
    """The sizes and the lookups of one model, from which the planner chooses a placement."""

    tables: tuple[TablePlan, ...]
    columns: tuple[frozenset[str], ...]  # for each table, the names of the features that read it
    samples: tuple[np.ndarray, ...]  # for each table, the ids that a sample of rows looked up
    matrices: int  # how many [rows, dim] arrays a table has: its weights, and any optimiser state
    scalars: int  # how many [rows] arrays a table has, for the optimiser and for weight decay
    batch_size: int
    dense_inputs: int  # the dense values in a row of the data
    dense_weights: int  # the weights outside the tables
    is_deferred: bool  # whether the tables' gradients are kept until a separate step
    is_averaged: bool = False  # whether each table has a moving average, which lies where the table does

    def shares(self, table: int, processes: int) -> np.ndarray:
        """[processes]: each process's share of a split table's lookups.

        One very common id makes them uneven.
        """
        counts = np.bincount(self.samples[table] % processes, minlength=processes) + 1e-9
        return np.asarray(counts / counts.sum())

    def working_bytes(self, rows: int, ids: float, pooled_values: float, has_gpu: bool) -> int:
        """Estimate the memory that a process needs beside its tables.

        In one step, the process trains on `rows` rows, looks up `ids` ids, and sends `pooled_values`
        embedding values.
        """
        width = self.dense_inputs + sum(table.lookups * table.dim for table in self.tables)
        kept = 4 * max((table.dim for table in self.tables), default=0) * self.is_deferred
        loader = LOADER_WINDOWS * WINDOW_BYTES["cuda"] if has_gpu else 4 * WINDOW_BYTES["cpu"]
        activations = ACTIVATION_BYTES * rows * width + 16 * pooled_values
        return int(loader + DENSE_BYTES * self.dense_weights + activations + (SORT_BYTES + kept) * ids)


def measure_demand(spec: TrainingSpec, config: TrainConfig) -> Demand:
    """Measure a training's demand, from its network's shapes and a sample of its rows."""
    features, paths, network, recipe, _ = spec
    rule = RULES[config.embedding_optimizer]
    sample = _sample(paths)
    matrices = 1 + rule.moments + (rule.squares == "element")
    scalars = (rule.squares == "row") + (recipe.embedding_weight_decay > 0)
    is_averaged = recipe.average_every is not None
    ids = [np.concatenate([sample.sparse(n).indices for n in table.features]) for table in network.layout]
    further_items = Counter[int]()  # by table: the mean items of its unpooled sequences, beyond one each
    for feature, number in network.lookup_pairs[1]:
        further_items[number] += int(sample.sparse(feature).lengths.mean())
    tables = [
        TablePlan(
            name=features.sparse[min(table.features)].name,
            shared_with=tuple(features.sparse[n].name for n in sorted(table.features)[1:]),
            rows=shape.rows,
            dim=shape.dim,
            pooling="mean" if shape.pooling == "mean" else "sum",
            lookups=len(table.features) + further_items[number],
            ids_per_row=len(table_ids) / len(sample),
            size=4 * shape.rows * ((matrices + is_averaged) * shape.dim + scalars),
        )
        for number, (table, shape, table_ids) in enumerate(
            zip(network.layout, network.shapes, ids, strict=True)
        )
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
        is_averaged=is_averaged,
    )


def _sample(paths: list[Path]) -> Inputs:
    """Evenly spaced rows of the middle and the last shard. At a log's start, histories are often short."""
    chosen = sorted({len(paths) * (n + 1) // SAMPLE_SHARDS - 1 for n in range(SAMPLE_SHARDS)} - {-1})
    shards = (read_shard(paths[number], with_dense=False).inputs for number in chosen)
    return Inputs.join([one.take(np.arange(0, len(one), -(-len(one) // SAMPLE_ROWS))) for one in shards])
