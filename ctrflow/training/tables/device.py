"""Tables that are all on the training device. Their class is also the base of the other placements."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ctrflow.kernels import Table
from ctrflow.kernels.embedding.trainer_embedding import TrainerEmbedding
from ctrflow.training.loading.batches import Batch
from ctrflow.training.tables.slices import RowRange

# Views of a process's rows, by table number and then by the kinds that `TrainerEmbedding.row_state` names.
TableState = dict[int, dict[str, RowRange]]


class Tables:
    """The embedding tables that one process trains, behind the interface that the step and the trainer use.

    The tables live in `modules`. Every module takes every step, so the modules' settings stay equal.
    """

    def __init__(self, modules: Sequence[TrainerEmbedding], state: TableState) -> None:
        self._modules = modules
        self._state = dict(sorted(state.items()))

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Prepare a loader's batches for `__call__`.

        A subclass may read ahead. So use each batch before taking the next, and do not touch the weights
        until the iterator has ended.
        """
        return batches

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The pooled embeddings [batch, sum of dims + spare columns], and the sequences' [items, dim]."""
        items = 0 if batch.detail_indices is None else len(batch.detail_indices)
        return self._modules[0].look_up(batch.indices, batch.offsets, items)

    def after_backward(self) -> None:
        """Finish the tables' backward pass, once the dense layers' is done.

        Only sharded tables have work left.
        """

    def set_rate(self, rate: float) -> None:
        """Set the tables' learning rate."""
        for module in self._modules:
            module.lr = rate

    def grad_norm(self) -> Tensor:
        """The 2-norm of the gradients that wait for `step`, over all processes, as a scalar on the device."""
        return self._modules[0].grad_norm()

    def step(self, scale: Tensor, skip: Tensor) -> None:
        """Apply the deferred gradients times `scale`, or drop them if `skip` is true. Both are scalars."""
        for module in self._modules:
            module.step(scale, skip)

    def check(self) -> None:
        """Raise if a batch since the last check had a bad id or offset. This waits for the GPU."""
        for module in self._modules:
            module.check()

    def state(self) -> TableState:
        """Writable views of the rows and their optimiser state, as they are stored.

        Weight decay is lazy, so a row may still lack some decay, which its stamp records.
        """
        return self._state

    def weights(self) -> dict[int, RowRange]:
        """Apply any pending weight decay, and return a writable view of each table, by its number."""
        for module in self._modules:
            module.weights()
        return {table: kinds["weight"] for table, kinds in self.state().items()}

    def settings(self) -> Tensor | None:
        """A view of `TrainerEmbedding.settings`, or None if this process has no table.

        The leader always has one.
        """
        return self._modules[0].settings if self._modules else None

    def state_changed(self) -> None:
        """Bring copies and caches up to date.

        Call this after writing to the state, the weights or the settings.
        """
        for module in self._modules[1:]:
            module.settings.copy_(self._modules[0].settings)

    def hit_rate(self) -> float | None:
        """The share of lookups that the GPU's row cache served, or None if there is no such cache."""
        return None


def on_device(shapes: Sequence[Table], table_of: Sequence[int], options: Mapping[str, Any]) -> Tables:
    """Allocate all tables on one device, filled with zeros.

    `table_of` has each lookup's table, and `options` are keywords of `TrainerEmbedding`.
    """
    module = TrainerEmbedding(shapes, features=table_of, **options)
    return Tables([module], state_views(module, {n: range(table.rows) for n, table in enumerate(shapes)}))


def state_views(module: TrainerEmbedding, rows: Mapping[int, range], is_copy: bool = False) -> TableState:
    """Views of the state of a module's first `len(rows)` tables.

    `rows` maps each such table's number in the model to the rows of it that the module holds, in the module's
    order.
    """
    return {
        table: {
            kind: RowRange(values[: len(held_rows)], held_rows, is_copy) for kind, values in kinds.items()
        }
        for (table, held_rows), kinds in zip(rows.items(), module.row_state(), strict=False)
    }
