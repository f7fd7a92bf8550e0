"""An architecture joined to its tables."""

import pkgutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ctrflow.bundle.manifest import DENSE_WEIGHTS, table_file
from ctrflow.config.schema import ARCHITECTURES, ModelConfig, TrainConfig
from ctrflow.features.inputs import Bags, Inputs
from ctrflow.features.state import PADDING, FittedFeatures
from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.models.base import Architecture, Fields

SCORING_ROWS = 8192


class Batch(NamedTuple):
    dense: Tensor
    indices: Tensor  # table-major, as TableBatchedEmbedding takes them
    offsets: Tensor


class Network(nn.Module):
    """Built on the CPU, so that one seed starts from the same weights on every device."""

    def __init__(self, features: FittedFeatures, model: ModelConfig, train: TrainConfig) -> None:
        super().__init__()
        crosses = frozenset(number for number, feature in enumerate(features.sparse) if feature.is_cross)
        fields = Fields(len(features.dense), len(features.sparse), crosses)
        self.architecture: Architecture = pkgutil.resolve_name(ARCHITECTURES[model.type])(fields, model)
        self.lookups = self.architecture.lookups
        tables = [Table(features.sparse[n].rows, dim, features.sparse[n].pooling) for n, dim in self.lookups]
        # SGD does not rescale the small gradients of a mean loss, as Adagrad does.
        default = self.architecture.embedding_learning_rate * (
            10 if train.embedding_optimizer == "sgd" else 1
        )
        self.embedding_learning_rate = rate = train.embedding_learning_rate or default
        self.embedding = TableBatchedEmbedding(tables, train.embedding_optimizer, rate) if tables else None
        for weight in self.tables():
            weight[PADDING] = 0  # training never reads it; the exported graph pads bags with it

    def tables(self) -> list[Tensor]:
        return self.embedding.weights() if self.embedding else []

    def batch(self, inputs: Inputs) -> Batch:
        arrays = [inputs.dense, np.empty(0, np.int32), np.zeros(1, np.int64)]
        if self.lookups:
            arrays[1:] = Bags.join([inputs.sparse(lookup.feature) for lookup in self.lookups])
        device = next(self.parameters()).device
        return Batch(*(torch.from_numpy(array).to(device) for array in arrays))

    def forward(self, batch: Batch) -> Tensor:
        """Logits [batch], in float32 also under autocast."""
        pooled = self.embedding(batch.indices, batch.offsets) if self.embedding else batch.dense[:, :0]
        return self.architecture(batch.dense, pooled).float()

    @torch.no_grad()
    def score(self, inputs: Inputs) -> np.ndarray:
        """Click probabilities, in float32 as they will be served."""
        self.eval()
        pieces = np.split(np.arange(len(inputs)), range(SCORING_ROWS, len(inputs), SCORING_ROWS))
        logits = torch.cat([self(self.batch(inputs.take(rows))) for rows in pieces])
        if self.embedding:
            self.embedding.check()
        return logits.sigmoid().cpu().numpy()

    def save(self, folder: Path) -> None:
        save_file(self.architecture.state_dict(), folder / DENSE_WEIGHTS)
        for number, weight in enumerate(self.tables()):
            np.save(folder / table_file(number), weight.cpu().numpy())

    def load(self, folder: Path) -> None:
        self.architecture.load_state_dict(load_file(folder / DENSE_WEIGHTS))
        for number, weight in enumerate(self.tables()):
            weight.copy_(torch.from_numpy(np.load(folder / table_file(number), mmap_mode="c")))
