"""The internal interface through which ctrflow's trainer reaches the state of its embedding tables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Lookups
from ctrflow.kernels.embedding.layout import Layout, Table
from ctrflow.kernels.embedding.trainable import TableBatchedEmbedding
from ctrflow.kernels.huge_pages import prefer_huge_pages
from ctrflow.kernels.optim.rules import RULES


class TrainerEmbedding(TableBatchedEmbedding):
    """A `TableBatchedEmbedding` with the methods that checkpoints, sharding and host tables need.

    The methods are in this private subclass so that they do not become public API. The tables start as zeros,
    and no random number is drawn, because the trainer fills them in the same way for every placement.
    """

    def __init__(self, tables: Sequence[Table], *, sequences: int = 0, **options: Any) -> None:
        """The first `sequences` features are not pooled. `options` are those of `TableBatchedEmbedding`."""
        self._sequences = sequences
        super().__init__(tables, **options)

    def _lay_out(self, tables: Sequence[Table], features: Sequence[int] | None, spare: int) -> Layout:
        return Layout(tables, features, spare, self._sequences)

    def look_up(self, indices: Tensor, offsets: Tensor, items: int) -> tuple[Tensor, Tensor]:
        """Return the pooled features' [batch, width] embeddings, and the sequences' [items, dim] embeddings.

        The sequences' ids come first in `indices`, and `items` must be at least their number. Row n of the
        second result belongs to `indices[n]`, and any further rows are zero. Backward sums a table row's
        gradients from both results, and steps the row once.
        """
        layout = self._layout
        if not layout.unpooled:
            pooled = self(indices, offsets)
            return pooled, pooled.new_empty(0, 0)
        samples = self._check_arguments(indices, offsets, None)
        size = samples * layout.width + items * layout.item_dim
        return layout.split_output(self._look_up(Lookups(indices, offsets, None), 1, size), samples)

    @staticmethod
    def _first_weights(count: int, dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
        return prefer_huge_pages(torch.empty(count, dtype=dtype, device=device)).zero_()

    @property
    def settings(self) -> Tensor:
        """The writable [7] float64 `Store.settings`: the hyperparameters, the step count and the decay."""
        return self._settings

    def row_state(self) -> list[dict[str, Tensor]]:
        """For each table, writable views of all that a step changes in its rows.

        The keys are those of "weight", "moments", "squares" and "stamps" that the module has. The [rows, dim]
        views come before the [rows] views.
        """
        store, layout = self._store(), self._layout
        by_row = ["squares", "stamps"] if RULES[self._optimizer].squares == "row" else ["stamps"]
        rows = [table.rows for table in layout.tables]
        views = {
            kind: flat.split(rows) if kind in by_row else layout.views(flat)
            for kind in ("weight", "moments", "squares", "stamps")
            if (flat := getattr(store, kind)) is not None
        }
        return [dict(zip(views, of_table, strict=True)) for of_table in zip(*views.values(), strict=True)]

    def take_dense_gradients(self) -> Tensor:
        """Remove the waiting gradients, in a flat tensor that replicas can sum. This suits small tables."""
        return self._pending.take_dense(self._store())

    def add_dense_gradients(self, dense: Tensor) -> None:
        """Add to the waiting gradients what `take_dense_gradients` gave, or a sum of such tensors."""
        self._pending.add_dense(self._store(), dense)
