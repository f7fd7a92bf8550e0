"""The trained weights, scored by torch on the CPU. Export checks the bundle against these scores."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ctrflow.bundle.format.manifest import DENSE_WEIGHTS, table_file
from ctrflow.bundle.format.tables import rounded
from ctrflow.config.schema import TableType
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators.coder import PADDING
from ctrflow.features.state import FittedFeatures
from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.models.jagged import Jagged
from ctrflow.models.scorer import Scorer
from ctrflow.training.network import Network
from ctrflow.training.report import TrainingReport


class TrainedNetwork(Network):
    """A network whose tables stay in their files, so that it needs memory only for the rows that it reads."""

    def __init__(self, features: FittedFeatures, folder: Path, kind: TableType = "fp32") -> None:
        """`folder` is the train stage's folder. Table rows are rounded to `kind` as they are read."""
        report = TrainingReport.read(folder)
        super().__init__(features, report.model, len(report.calibrations))
        self.architecture.load_state_dict(load_file(folder / DENSE_WEIGHTS))
        self.scorer, self._kind = Scorer(self.architecture, report.calibrations), kind
        self.tables = [np.load(folder / table_file(n), mmap_mode="r") for n in range(len(self.shapes))]

    @torch.no_grad()
    def score(self, inputs: Inputs) -> np.ndarray:
        """Returns [rows, tasks] calibrated probabilities, as the bundle should serve them."""
        pieces = np.array_split(
            np.arange(len(inputs)), -(-len(inputs) // self.scoring_rows(torch.device("cpu")))
        )
        return torch.cat([self._score(inputs.take(rows)) for rows in pieces]).numpy()

    def _score(self, inputs: Inputs) -> Tensor:
        dense, (pooled, unpooled) = torch.tensor(inputs.dense), self.lookup_pairs
        embeddings = [
            self._rows(table, inputs.ids[:, feature])
            if feature < inputs.ids.shape[1]
            else self._pool(table, inputs.sparse(feature))
            for feature, table in pooled
        ]
        sequences = [
            self._sequence(table, inputs.sparse(feature), inputs.sparse(details).indices)
            for (feature, table), details in zip(unpooled, self.details, strict=True)
        ]
        return self.scorer(dense, torch.cat([dense[:, :0], *embeddings], dim=1), sequences)

    def _sequence(self, table: int, bags: Bags, details: np.ndarray) -> Jagged:
        """Returns unpooled bags, with one more item so that there is always one."""
        items = self._rows(table, np.append(bags.indices, PADDING))
        numbers = (
            np.append(details, 0),
            bags.offsets[:-1],
            bags.lengths,
            np.arange(max(bags.lengths.max(), 1)),
        )
        return Jagged(items, *(torch.tensor(some, dtype=torch.int32) for some in numbers))

    def _rows(self, table: int, ids: np.ndarray) -> Tensor:
        """Returns [ids, dim]: a table's rows, as they are served."""
        return torch.tensor(
            rounded(np.asarray(self.tables[table][ids]), self._kind).values(np.arange(len(ids)))
        )

    def _pool(self, table: int, bags: Bags) -> Tensor:
        """Returns [bags, dim], pooled by the module that trains tables, from only the rows that are read."""
        rows, ids = np.unique(bags.indices, return_inverse=True)
        shape = self.shapes[table]
        module = TableBatchedEmbedding([Table(max(len(rows), 1), shape.dim, shape.pooling)], "sgd")
        module.weights()[0][: len(rows)] = self._rows(table, rows)
        return module(torch.tensor(ids), torch.tensor(bags.offsets))
