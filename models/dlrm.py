"""DLRM (Naumov et al., 2019)."""

from pydantic import PositiveInt
from torch import Tensor

from ctrflow.config.model import CommonOptions
from ctrflow.errors import InputError
from ctrflow.models.base import Architecture
from ctrflow.models.batch import FeatureBatch, Fields
from ctrflow.models.layers import DotInteraction, Heads, mlp


class DLRMOptions(CommonOptions):
    """DLRM runs an MLP over the dot products of all pairs of embeddings."""

    bottom: tuple[PositiveInt, ...] = (64,)
    """The widths of the bottom MLP over the dense features, before a last layer of `embedding_dim`."""


class DLRM(Architecture):
    """An MLP over the dot products of all pairs of embeddings.

    A bottom MLP turns the numbers into one more embedding, which the top MLP also takes directly.
    """

    Options = DLRMOptions

    def __init__(self, fields: Fields, options: DLRMOptions) -> None:
        super().__init__(fields)
        dim, numbers = options.embedding_dim, len(fields.numbers)
        count = self.embed_features(dim)
        if count < 2 and not numbers:
            raise InputError("dlrm works on pairs of features. List a second column, or pick another model.")
        self.bottom = mlp(numbers, [*options.bottom, dim], dropout=0) if numbers else None
        self.interaction = DotInteraction(count, dim, has_bottom=bool(numbers))
        self.top = mlp(self.interaction.width, options.hidden, options.dropout)
        self.head = Heads(options.hidden[-1], fields.tasks)

    def forward(self, batch: FeatureBatch) -> Tensor:
        bottom = self.bottom(batch.numbers) if self.bottom else batch.numbers
        return self.head(self.top(self.interaction(bottom, self.embeddings(batch))))
