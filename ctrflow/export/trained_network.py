"""What the train stage left, scored by torch on the CPU. Its tables stay in their files."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import embedding_bag

from ctrflow.bundle.format.manifest import DENSE_WEIGHTS, table_file
from ctrflow.bundle.format.tables import rounded
from ctrflow.config.schema import TableType
from ctrflow.evaluation.metrics.calibration import Calibration
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.state import FittedFeatures
from ctrflow.training.network import SCORING_ROWS, Network
from ctrflow.training.report import TrainingReport


class TrainedNetwork(Network):
    def __init__(self, features: FittedFeatures, folder: Path, kind: TableType = "fp32") -> None:
        """Rows are rounded to `kind` as they are read."""
        super().__init__(features, (report := TrainingReport.read(folder)).model)
        self.calibration, self._kind = report.calibration, kind
        self.architecture.load_state_dict(load_file(folder / DENSE_WEIGHTS))
        self.tables = [np.load(folder / table_file(n), mmap_mode="r") for n in range(len(self.shapes))]

    @torch.no_grad()
    def score(self, inputs: Inputs) -> np.ndarray:
        """Click probabilities, as they will be served."""
        self.eval()
        pieces = np.array_split(np.arange(len(inputs)), -(-len(inputs) // SCORING_ROWS))
        logits = torch.cat([self._logits(inputs.take(rows)) for rows in pieces])
        return probabilities(logits, self.calibration).numpy()

    def _logits(self, inputs: Inputs) -> Tensor:
        dense, lookups = torch.tensor(inputs.dense), zip(self.table_of, self.features, strict=True)
        vectors = [self._pool(table, inputs.sparse(feature)) for table, feature in lookups]
        return self.architecture(dense, torch.cat([dense[:, :0], *vectors], dim=1)).float()

    def _pool(self, table: int, bags: Bags) -> Tensor:
        rows, ids = np.unique(bags.indices, return_inverse=True)
        values = rounded(np.asarray(self.tables[table][rows]), self._kind).values(np.arange(len(rows)))
        return embedding_bag(
            torch.tensor(ids),
            torch.tensor(values),
            torch.tensor(bags.offsets),
            mode=self.shapes[table].pooling,
            include_last_offset=True,
        )


def probabilities(logits: Tensor, calibration: Calibration) -> Tensor:
    return (logits * calibration.scale + calibration.shift).sigmoid()
