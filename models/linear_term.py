"""The linear term that several models add to their logits: a logistic regression over numbers and ids."""

import torch
from torch import Tensor, nn

from ctrflow.models.batch import Fields, TableRequest

LINEAR = "linear"  # the group of tables that holds the ids' weights


def linear_tables(fields: Fields) -> list[TableRequest]:
    """The tables of the ids' weights: one for each sparse feature, with a column for each task."""
    return [TableRequest(feature, fields.tasks, shared=False) for feature in range(len(fields.sparse))]


class LinearTerm(nn.Module):
    """The term `w . x` over the numbers and the one-hot ids, with separate weights for each task."""

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        self.tasks = fields.tasks
        self.weight = nn.Parameter(torch.zeros(len(fields.numbers) * fields.tasks))

    def forward(self, numbers: Tensor, id_weights: Tensor) -> Tensor:
        """The term [batch, tasks], or a scalar zero for a model that has neither numbers nor ids.

        `numbers` is [batch, numbers]. `id_weights` is the table group LINEAR,
        [batch, sparse features * tasks].
        """
        repeated = numbers if self.tasks == 1 else numbers[:, :, None].expand(-1, -1, self.tasks).flatten(1)
        terms = [
            self._sum(part, numbers.dtype) for part in (repeated * self.weight, id_weights) if part.shape[1]
        ]
        return sum(terms[1:], terms[0]) if terms else numbers.new_zeros(())

    def _sum(self, products: Tensor, dtype: torch.dtype) -> Tensor:
        """Sum [batch, n * tasks] products to [batch, tasks].

        One task has a case of its own, since ONNX Runtime sums a last axis much faster than a middle one.
        """
        if self.tasks == 1:
            return products.sum(1, keepdim=True, dtype=dtype)
        return products.unflatten(1, (-1, self.tasks)).sum(1, dtype=dtype)
