"""An architecture joined to its tables."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ctrflow.bundle.format.manifest import Manifest, table_file
from ctrflow.config.model import ModelConfig
from ctrflow.features.state import FittedFeatures
from ctrflow.kernels import Table
from ctrflow.models.base import build_architecture
from ctrflow.models.batch import Fields, TableRequest
from ctrflow.training.distributed.process_group import ALONE, ProcessGroup
from ctrflow.training.loading.batches import Batch
from ctrflow.training.planner.plan import Plan
from ctrflow.training.tables.device import Tables, on_device
from ctrflow.training.tables.sharded import ShardedTables
from ctrflow.training.tables.slices import RowRange, fill_at_random

SCORING_ROWS = 16_384
GPU_SCORING_ROWS, GPU_SCORING_VALUES = 1 << 17, 1 << 26


class Network(nn.Module):
    """It starts without its tables, so that their `shapes` can be checked before they are allocated."""

    def __init__(self, features: FittedFeatures, model: ModelConfig, tasks: int) -> None:
        super().__init__()
        self.architecture = build_architecture(Fields.of(features, tasks), model)
        self.lookups = self.architecture.lookups
        self.features = [lookup.feature for lookup in self.lookups]
        self.table_of, self.layout = _share_tables(features, self.lookups)
        self.shapes = []
        for table in self.layout:
            last = features.sparse[max(table.features)]  # a bag, if any is. One id pools alike either way
            self.shapes.append(Table(features.coders[last.coder].rows, table.dim, last.pooling))
        self.embedding: Tables | None = None

    def allocate(self, plan: Plan, device: torch.device, group: ProcessGroup, **options: Any) -> None:
        """`options` are TableBatchedEmbedding's."""
        self.architecture.to(device)
        if not self.shapes:
            return
        options["device"] = device
        if plan.placement == "sharded":
            self.embedding = ShardedTables(plan, self.table_of, group, options)
        elif plan.pools:
            from ctrflow.training.tables.host import HostTables  # which needs Triton

            self.embedding = HostTables(self.shapes, self.table_of, plan.pools, options)
        else:
            self.embedding = on_device(self.shapes, self.table_of, options)
        fill_at_random(self.shapes, self.embedding.weights(), device)

    def weights(self, group: ProcessGroup = ALONE) -> dict[str, RowRange]:
        """Views of what this process holds of the model. A table goes by the name of its file."""
        dense = {
            name: RowRange.common(value, group) for name, value in self.architecture.state_dict().items()
        }
        tables = self.embedding.weights() if self.embedding else {}
        return dense | {table_file(number): own for number, own in tables.items()}

    def share_buffers(self, group: ProcessGroup) -> None:
        """A batch norm has followed its own process's rows. Buffers that agree are left as they are."""
        kept = self.state_dict() if group.count > 1 else {}
        for name, buffer in self.named_buffers():
            if name in kept and buffer.is_floating_point() and buffer.numel():
                of_each = group.of_each(buffer.cpu())
                if (of_each != of_each[0]).any():
                    buffer.copy_(of_each.mean(0))

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """A loader's batches, as `forward` takes them."""
        return self.embedding.feed(batches) if self.embedding else batches

    def forward(self, batch: Batch) -> Tensor:
        """Logits [batch, tasks] before calibration, in float32 also under autocast."""
        pooled = self.embedding(batch) if self.embedding else batch.dense[:, :0]
        return self.architecture.logits(batch.dense, pooled).float()

    def scoring_rows(self, device: torch.device) -> int:
        """For one batch. Scoring is not captured, so on a GPU a small one would mostly be launches."""
        width = self.architecture.fields.dense_width + self.architecture.pooled_width
        return min(GPU_SCORING_VALUES // width, GPU_SCORING_ROWS) if device.type == "cuda" else SCORING_ROWS


def _share_tables(
    features: FittedFeatures, lookups: Sequence[TableRequest]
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
