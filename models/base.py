"""What an architecture is given, and what it must provide."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from torch import Tensor, nn

from ctrflow.config.model import ARCHITECTURES, HUGECTR, ModelConfig

if TYPE_CHECKING:
    from ctrflow.features.state import FittedFeatures


@dataclass(frozen=True)
class Fields:
    """The features that a model sees. Sparse features are numbered from 0."""

    dense: int
    sparse: int
    crosses: frozenset[int] = frozenset()  # the sparse features that cross several columns
    names: tuple[str, ...] = ()  # of the sparse features: their columns

    @classmethod
    def of(cls, features: "FittedFeatures") -> Self:
        crosses = frozenset(number for number, feature in enumerate(features.sparse) if feature.is_cross)
        names = tuple(feature.name for feature in features.sparse)
        return cls(features.dense_width, len(names), crosses, names)


class TableRequest(NamedTuple):
    """A request for a table of this dim, over this sparse feature."""

    feature: int
    dim: int
    shared: bool = True  # with the features that have the same vocabulary


class Architecture(nn.Module):
    """The dense part of a model: everything after pooling. It owns no table, so it exports by itself.

    By default each sparse feature has one table of `embedding_dim`; set `lookups` to ask for others.
    """

    # The default under row-wise Adagrad. Models that add table values straight to the logit need less.
    embedding_learning_rate = 0.2
    spare_columns = 0  # in training, `pooled` has this many more, for `layers.extend`

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__()
        self.fields, self.dim = fields, config.embedding_dim
        self.lookups: Sequence[TableRequest] = [
            TableRequest(feature, self.dim) for feature in range(fields.sparse)
        ]

    @property
    def pooled_width(self) -> int:
        return sum(lookup.dim for lookup in self.lookups)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """[batch, dense], [batch, pooled_width] -> [batch] logits. Either width may be 0."""
        raise NotImplementedError

    def penalty(self) -> Tensor | None:
        """A scalar that training adds to the batch's mean loss."""
        return None


def build_architecture(fields: Fields, config: ModelConfig) -> Architecture:
    paths = ARCHITECTURES | {HUGECTR: "ctrflow.hugectr.network:HugeCTR"}
    path = "ctrflow.models.custom:CustomModel" if config.is_custom else paths[config.type]
    architecture: Architecture = pkgutil.resolve_name(path)(fields, config)
    return architecture
