"""An architecture joined to its tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ctrflow.bundle.manifest import DENSE_WEIGHTS, Manifest, table_file
from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.features.inputs import Bags, Inputs
from ctrflow.features.operators.coder import PADDING
from ctrflow.features.state import FittedFeatures
from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.models.base import Fields, Lookup, build_architecture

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
        fields = Fields(
            features.dense_width, len(features.sparse), crosses, tuple(f.name for f in features.sparse)
        )
        self.architecture = build_architecture(fields, model)
        self.lookups = self.architecture.lookups
        self.table_of, self.layout = _share_tables(features, self.lookups)
        tables = []
        for readers, dim in ((table.features, table.dim) for table in self.layout):
            last = features.sparse[max(readers)]  # a bag, if any is. One id pools alike by sum and by mean
            tables.append(Table(features.coders[last.coder].rows, dim, last.pooling))
        # SGD does not rescale the small gradients of a mean loss, as Adagrad does.
        default = self.architecture.embedding_learning_rate * (
            10 if train.embedding_optimizer == "sgd" else 1
        )
        self.embedding_learning_rate = rate = train.embedding_learning_rate or default
        self.embedding = None
        if tables:
            self.embedding = TableBatchedEmbedding(
                tables, train.embedding_optimizer, rate, features=self.table_of
            )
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


def _share_tables(
    features: FittedFeatures, lookups: Sequence[Lookup]
) -> tuple[list[int], list[Manifest.Table]]:
    """Each lookup's table, and the tables."""
    owners = [
        ("coder", features.sparse[feature].coder, dim) if shared else ("lookup", number, dim)
        for number, (feature, dim, shared) in enumerate(lookups)
    ]
    readers: dict[tuple[str, int, int], list[int]] = {}
    for owner, lookup in zip(owners, lookups, strict=True):
        readers.setdefault(owner, []).append(lookup.feature)
    tables = [Manifest.Table(features=tuple(some), dim=owner[2]) for owner, some in readers.items()]
    return list(map(list(readers).index, owners)), tables
