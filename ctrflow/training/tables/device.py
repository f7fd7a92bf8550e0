"""Tables that are all on the device, and what other placements have in common with them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ctrflow.kernels import Table
from ctrflow.kernels.embedding.trainer_embedding import TrainerEmbedding
from ctrflow.training.loading.batches import Batch
from ctrflow.training.tables.slices import RowRange

# By table, and then by kind: "weight", and what the optimiser and lazy decay keep for each row.
Held = dict[int, dict[str, RowRange]]


class Tables:
    """A process's tables, in these modules. They all take every step, so their settings stay the same."""

    def __init__(self, modules: Sequence[TrainerEmbedding], held: Held) -> None:
        self._modules, self._held = modules, dict(sorted(held.items()))

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The batches as a call takes them. It reads ahead, so use each before taking the next,
        and leave the weights alone until the last.
        """
        return batches

    def __call__(self, batch: Batch) -> Tensor:
        return self._modules[0](batch.indices, batch.offsets)

    def after_backward(self) -> None:
        pass

    def set_rate(self, rate: float) -> None:
        for module in self._modules:
            module.lr = rate

    def grad_norm(self) -> Tensor:
        return self._modules[0].grad_norm()

    def step(self, scale: Tensor, skip: Tensor) -> None:
        for module in self._modules:
            module.step(scale, skip)

    def check(self) -> None:
        for module in self._modules:
            module.check()

    def state(self) -> Held:
        """Views. A weight may still be owed some decay, which its stamp records."""
        return self._held

    def weights(self) -> dict[int, RowRange]:
        """Views of the true values."""
        for module in self._modules:
            module.weights()
        return {table: kinds["weight"] for table, kinds in self.state().items()}

    def settings(self) -> Tensor | None:
        """None in a process that holds no row. The leader always holds some."""
        return self._modules[0].settings if self._modules else None

    def state_changed(self) -> None:
        """Call this after writing to any of these views."""
        for module in self._modules[1:]:
            module.settings.copy_(self._modules[0].settings)

    def hit_rate(self) -> float | None:
        return None


def on_device(shapes: Sequence[Table], table_of: Sequence[int], options: Mapping[str, Any]) -> Tables:
    """`options` are TableBatchedEmbedding's."""
    module = TrainerEmbedding(shapes, features=table_of, **options)
    return Tables([module], slices_of(module, {n: range(table.rows) for n, table in enumerate(shapes)}))


def slices_of(module: TrainerEmbedding, rows: Mapping[int, range], is_copy: bool = False) -> Held:
    """`rows` are those that the module's first tables hold, by the numbers that the model gives them."""
    return {
        table: {kind: RowRange(values[: len(own)], own, is_copy) for kind, values in kinds.items()}
        for (table, own), kinds in zip(rows.items(), module.row_state(), strict=False)
    }
