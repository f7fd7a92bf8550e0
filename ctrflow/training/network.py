"""A whole model: an architecture together with its embedding tables."""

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
from ctrflow.models.jagged import Jagged
from ctrflow.training.distributed.process_group import ALONE, ProcessGroup
from ctrflow.training.loading.batches import Batch
from ctrflow.training.planner.plan import Plan
from ctrflow.training.tables.device import Tables, on_device
from ctrflow.training.tables.sharded import ShardedTables
from ctrflow.training.tables.slices import RowRange, fill_at_random

SCORING_ROWS = 16_384  # the most rows in a batch that a CPU scores
SCORING_VALUES = 1 << 21  # and the most input values, beyond which each layer's output takes fresh memory
GPU_SCORING_ROWS, GPU_SCORING_VALUES = 1 << 17, 1 << 26  # the most rows and input values in a GPU's batch


class Network(nn.Module):
    """Maps a `Batch` to logits, by pooling its ids in the tables and running the architecture.

    A network starts without its tables, so that their `shapes` can be checked before `allocate` makes them. A
    lookup is one sparse feature's read of one table. For each lookup, `features` has its feature and
    `table_of` its table. For each table, `layout` has the features that read it. The lookups of unpooled
    sequences come first, and `details` has the feature that gives each of those its details.
    """

    def __init__(self, features: FittedFeatures, model: ModelConfig, tasks: int) -> None:
        super().__init__()
        self.architecture = build_architecture(Fields.of(features, tasks), model)
        unpooled = self.architecture.sequence_lookups
        self.lookups = [*unpooled, *self.architecture.lookups]
        self.sequences = self.architecture.fields.sequences[: len(unpooled)]
        # A sequence without details has its ids in their place, and no model reads them.
        self.details = [one.feature if one.details is None else one.details for one in self.sequences]
        self.features = [lookup.feature for lookup in self.lookups]
        self.table_of, self.layout = _share_tables(features, self.lookups)
        self.shapes = []
        for table in self.layout:
            # Bags are numbered last, and decide the pooling, since the sum and the mean of one id are equal.
            last = features.sparse[max(table.features)]
            self.shapes.append(Table(features.coders[last.coder].rows, table.dim, last.pooling))
        self.embedding: Tables | None = None

    def allocate(self, plan: Plan, device: torch.device, group: ProcessGroup, **options: Any) -> None:
        """Move the architecture to `device`, and make random tables where the plan puts them.

        `options` are keywords of `TrainerEmbedding`.
        """
        self.architecture.to(device)
        if not self.shapes:
            return
        options |= {"device": device, "sequences": len(self.sequences)}
        if plan.placement == "sharded":
            self.embedding = ShardedTables(plan, self.table_of, group, options)
        elif plan.pools:
            from ctrflow.training.tables.host import HostTables  # imported late, since it needs Triton

            self.embedding = HostTables(self.shapes, self.table_of, plan.pools, options)
        else:
            self.embedding = on_device(self.shapes, self.table_of, options)
        fill_at_random(self.shapes, self.embedding.weights(), device)

    def weights(self, group: ProcessGroup = ALONE) -> dict[str, RowRange]:
        """Views of the weights that this process holds, by their `state_dict` key or a table's file name."""
        dense = {
            name: RowRange.common(value, group) for name, value in self.architecture.state_dict().items()
        }
        tables = self.embedding.weights() if self.embedding else {}
        return dense | {table_file(number): rows for number, rows in tables.items()}

    def share_buffers(self, group: ProcessGroup) -> None:
        """Average the persistent buffers over the processes, where they differ.

        A batch norm's statistics differ, since each process has seen only its own rows.
        """
        kept = self.state_dict() if group.count > 1 else {}
        for name, buffer in self.named_buffers():
            if name in kept and buffer.is_floating_point() and buffer.numel():
                of_each = group.of_each(buffer.cpu())
                if (of_each != of_each[0]).any():
                    buffer.copy_(of_each.mean(0))

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Prepare a loader's batches for `forward`. `Tables.feed` has the rules for using the result."""
        return self.embedding.feed(batches) if self.embedding else batches

    def forward(self, batch: Batch) -> Tensor:
        """Logits [batch, tasks] before calibration, in float32 also under autocast."""
        if not self.embedding:
            return self.architecture.logits(batch.dense, batch.dense[:, :0]).float()
        pooled, items = self.embedding(batch)
        return self.architecture.logits(batch.dense, pooled, self._jagged(batch, items)).float()

    def _jagged(self, batch: Batch, items: Tensor) -> list[Jagged]:
        """The batch's unpooled sequences, which all point into `items`."""
        if batch.item_offsets is None or batch.detail_indices is None:
            return []
        starts = batch.item_offsets[:-1].view(len(self.sequences), -1)
        sequences = []
        for field, own, lengths in zip(
            self.sequences, starts, batch.item_offsets.diff().view_as(starts), strict=True
        ):
            # A GPU's step must not wait for the longest row's length.
            width = field.last if items.is_cuda else max(int(lengths.max()), 1)
            steps = torch.arange(width, dtype=torch.int32, device=items.device)
            sequences.append(Jagged(items, batch.detail_indices, own, lengths, steps))
        return sequences

    @property
    def lookup_pairs(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """The feature and the table of each pooled lookup, and then of each unpooled one."""
        pairs = list(zip(self.features, self.table_of, strict=True))
        return pairs[len(self.sequences) :], pairs[: len(self.sequences)]

    def scoring_rows(self, device: torch.device) -> int:
        """The batch size for scoring.

        It is large on a GPU, where no CUDA graph hides the cost of launches.
        """
        width = self.architecture.fields.dense_width + self.architecture.pooled_width
        width += sum(one.last * lookup.dim for one, lookup in zip(self.sequences, self.lookups, strict=False))
        values, rows = (
            (GPU_SCORING_VALUES, GPU_SCORING_ROWS)
            if device.type == "cuda"
            else (SCORING_VALUES, SCORING_ROWS)
        )
        return min(max(values // width, 1), rows)


def _share_tables(
    features: FittedFeatures, lookups: Sequence[TableRequest]
) -> tuple[list[int], list[Manifest.Table]]:
    """Give each lookup a table, and return each lookup's table number and the tables.

    Shared lookups with the same coder and dim get one table.
    """
    owners = [
        ("coder", features.sparse[feature].coder, dim) if shared else ("lookup", number, dim)
        for number, (feature, dim, shared) in enumerate(lookups)
    ]
    readers: dict[tuple[str, int, int], list[int]] = {}
    for owner, lookup in zip(owners, lookups, strict=True):
        readers.setdefault(owner, []).append(lookup.feature)
    tables = [Manifest.Table(features=tuple(sharing), dim=owner[2]) for owner, sharing in readers.items()]
    return list(map(list(readers).index, owners)), tables
