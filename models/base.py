"""The base class of every model, and building a model from its config."""

from collections.abc import Iterable
from typing import ClassVar

from pydantic import ValidationError
from torch import Tensor, nn

from ctrflow.config.loading import explain
from ctrflow.config.model import ARCHITECTURES, ModelConfig, ModelOptions
from ctrflow.errors import InputError
from ctrflow.models.batch import EMBEDDINGS, FeatureBatch, Fields, TableGroup, TableRequest
from ctrflow.models.layers import Dense, join

# A projected vector starts about as small as a trained embedding, so that neither drowns the other.
PROJECTION_GAIN = 0.25


class Architecture(nn.Module):
    """The dense part of a model: everything after pooling. It owns no table, so it exports by itself.

    A subclass declares its `Options`, asks for its tables in its constructor, and implements `forward`.
    Most call `embed_features`, and then read `embeddings(batch)`.
    """

    Options: ClassVar[type[ModelOptions]]
    # The tables' learning rate under row-wise Adagrad. Models that add table values to a logit need less.
    embedding_learning_rate = 0.2
    spare_columns = 0  # in training, `pooled` has this many more columns, for `layers.extend`

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        self.fields = fields
        self.groups: dict[str, TableGroup] = {}
        self.lookups: list[TableRequest] = []  # of all groups, in the order of `pooled`
        self.projections = nn.ModuleList()

    def forward(self, batch: FeatureBatch) -> Tensor:
        """[batch, tasks]: one logit for each row and task."""
        raise NotImplementedError

    def penalty(self) -> Tensor | None:
        """A scalar that training adds to the batch's mean loss, if the model has one."""
        return None

    def logits(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """`forward`, from the two packed buffers that `FeatureBatch` describes."""
        logits: Tensor = self(FeatureBatch(self.fields, self.groups, dense, pooled))
        return logits

    @property
    def pooled_width(self) -> int:
        """The columns of `pooled`, without the spare ones."""
        return sum(lookup.dim for lookup in self.lookups)

    def request_tables(self, group: str, requests: Iterable[TableRequest]) -> None:
        """Ask for embeddings, which `forward` then reads as `batch.group(group)`."""
        start, requests = self.pooled_width, tuple(requests)
        self.lookups += requests
        self.groups[group] = TableGroup(requests, slice(start, self.pooled_width))

    def embed_features(self, dim: int, crosses: bool = True) -> int:
        """Give each sparse feature a table of `dim`, and each vector column a projection to `dim`.

        It returns how many embeddings `embeddings` gives. `crosses` says whether crosses get a table too.
        """
        places = [n for n in range(len(self.fields.sparse)) if crosses or n not in self.fields.crosses]
        self.request_tables(EMBEDDINGS, (TableRequest(place, dim) for place in places))
        self.projections.extend(Dense(length, dim) for _, length in self.fields.vectors)
        return len(places) + len(self.fields.vectors)

    def projected(self, batch: FeatureBatch) -> list[Tensor]:
        """[batch, dim] for each vector column: its learned projection."""
        pairs = zip(self.projections, self.fields.vectors, strict=True)
        return [project(batch.vector(name)) * PROJECTION_GAIN for project, (name, _) in pairs]

    def embeddings(self, batch: FeatureBatch) -> Tensor:
        """[batch, embeddings * dim]: the sparse features' embeddings, and then the projected vectors."""
        projected = self.projected(batch)  # first, so that it runs while sharded tables exchange their rows
        looked_up = batch.group(EMBEDDINGS)
        return join(looked_up, *projected) if projected else looked_up


def build_architecture(fields: Fields, config: ModelConfig) -> Architecture:
    """A new model with random weights. A model that a user describes is given the whole section."""
    try:
        options = config.read_options()
    except ValidationError as error:  # a config has been checked, so this is a stored model
        raise InputError(
            f"The model cannot be built: {explain(error, 'model')}",
            "If a later ctrflow wrote it, upgrade ctrflow.",
        ) from error
    architecture: Architecture = config.architecture()(
        fields, options if config.type in ARCHITECTURES else config
    )
    return architecture
