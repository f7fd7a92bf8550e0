"""An architecture joined to its tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ctrflow.bundle.manifest import DENSE_WEIGHTS, Manifest, table_file
from ctrflow.config.model import ModelConfig
from ctrflow.evaluation.calibration import Calibration
from ctrflow.features.inputs import Inputs
from ctrflow.features.operators.coder import PADDING
from ctrflow.features.shards import Shard, named_arrays
from ctrflow.features.state import FittedFeatures
from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.models.base import Fields, Lookup, build_architecture
from ctrflow.training.batches import Batch, Piece, cut
from ctrflow.training.report import TrainingReport

SCORING_ROWS = 16_384
GPU_SCORING_ROWS, GPU_SCORING_VALUES = 1 << 17, 1 << 26


class Network(nn.Module):
    """It starts without its tables, so that their `shapes` can be checked before they are allocated."""

    def __init__(self, features: FittedFeatures, model: ModelConfig) -> None:
        super().__init__()
        self.architecture = build_architecture(Fields.of(features), model)
        self.lookups = self.architecture.lookups
        self.features = [lookup.feature for lookup in self.lookups]
        self.table_of, self.layout = _share_tables(features, self.lookups)
        self.shapes = []
        for table in self.layout:
            last = features.sparse[max(table.features)]  # a bag, if any is. One id pools alike either way
            self.shapes.append(Table(features.coders[last.coder].rows, table.dim, last.pooling))
        self.embedding: TableBatchedEmbedding | None = None
        self.calibration = Calibration()

    @classmethod
    def load(cls, features: FittedFeatures, folder: Path) -> Self:
        """What the train stage left in `folder`, on the CPU."""
        report = TrainingReport.read(folder)
        network = cls(features, report.model)
        network.allocate(torch.device("cpu"), optimizer="sgd")
        network.calibration = report.calibration
        network.architecture.load_state_dict(load_file(folder / DENSE_WEIGHTS))
        for number, weight in enumerate(network.tables()):
            weight.copy_(torch.from_numpy(np.load(folder / table_file(number), mmap_mode="c")))
        return network

    def allocate(self, device: torch.device, **options: Any) -> None:
        """`options` are TableBatchedEmbedding's."""
        self.architecture.to(device)
        if self.shapes:
            self.embedding = TableBatchedEmbedding(
                self.shapes, features=self.table_of, device=device, **options
            )
        for weight in self.tables():
            weight[PADDING] = 0  # training never reads it; the exported graph pads bags with it

    def tables(self) -> list[Tensor]:
        return self.embedding.weights() if self.embedding else []

    def weights(self) -> dict[str, Tensor]:
        """All that `write_weights` stores. These are views."""
        tables = {table_file(number): weight for number, weight in enumerate(self.tables())}
        return {**self.architecture.state_dict(), **tables}

    def forward(self, batch: Batch) -> Tensor:
        """Logits [batch] before calibration, in float32 also under autocast."""
        pooled = self.embedding(batch.indices, batch.offsets) if self.embedding else batch.dense[:, :0]
        return self.architecture(batch.dense, pooled).float()

    def scoring_rows(self, device: torch.device) -> int:
        """For one batch. Scoring is not captured, so on a GPU a small one would mostly be launches."""
        width = self.architecture.fields.dense + self.architecture.pooled_width
        return min(GPU_SCORING_VALUES // width, GPU_SCORING_ROWS) if device.type == "cuda" else SCORING_ROWS

    def batches(self, inputs: Inputs) -> list[Batch]:
        arrays = named_arrays(Shard(inputs, np.zeros(rows := len(inputs), np.int8)))
        piece = Piece(
            {name: torch.tensor(np.ascontiguousarray(array)) for name, array in arrays.items()}, 0, rows
        )
        return cut([piece], self.features, torch.arange(rows), min(rows, SCORING_ROWS), 1)

    @torch.no_grad()
    def score(self, inputs: Inputs) -> np.ndarray:
        """Click probabilities on the CPU, as they will be served."""
        self.eval()
        logits = torch.cat([self(batch) for batch in self.batches(inputs)])[: len(inputs)]
        if self.embedding:
            self.embedding.check()
        return probabilities(logits, self.calibration).numpy()


def probabilities(logits: Tensor, calibration: Calibration) -> Tensor:
    return (logits * calibration.scale + calibration.shift).sigmoid()


def write_weights(weights: dict[str, Tensor], folder: Path) -> None:
    """The host holds one table at a time."""
    tables = {name for name in weights if name.endswith(".npy")}
    save_file(
        {name: weight for name, weight in weights.items() if name not in tables}, folder / DENSE_WEIGHTS
    )
    for name in tables:
        np.save(folder / name, weights[name].cpu().numpy())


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
