"""The base class of every model, and building a model from its config."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from ctrflow.config.loading import explain
from ctrflow.config.model import ARCHITECTURES, ModelConfig, ModelOptions
from ctrflow.errors import InputError
from ctrflow.models.batch import EMBEDDINGS, FeatureBatch, Fields, TableGroup, TableRequest
from ctrflow.models.jagged import Jagged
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
    linear_gain = 1.0  # the factor on the ids' weights in the linear term, if the model has one
    spare_columns = 0  # in training, `pooled` has this many more columns, for `layers.extend`
    # Pairs of a task and the earlier task that it is conditional on. For such a task, `forward` gives the
    # logit among the rows in which the other label is 1.
    given: Sequence[tuple[int, int]] = ()

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        self.fields = fields
        self.groups: dict[str, TableGroup] = {}
        self.lookups: list[TableRequest] = []  # of all groups, in the order of `pooled`
        self.sequence_lookups: list[TableRequest] = []  # unpooled, in the order of `fields.sequences`
        self.projections = nn.ModuleList()
        self.stand_ins = nn.ModuleDict()  # for each sequence that has no candidate, by its number

    def forward(self, batch: FeatureBatch) -> Tensor:
        """[batch, tasks]: one logit for each row and task."""
        raise NotImplementedError

    def penalty(self) -> Tensor | None:
        """A scalar that training adds to the batch's mean loss, if the model has one."""
        return None

    def logits(self, dense: Tensor, pooled: Tensor, sequences: Sequence[Jagged] = ()) -> Tensor:
        """`forward`, from the buffers that `FeatureBatch` describes.

        Unlike in `forward`, a conditional task's logit is that of its label and its condition together.
        """
        logits: Tensor = self(FeatureBatch(self.fields, self.groups, dense, pooled, sequences))
        return _unconditional(logits, self.given) if self.given else logits

    @property
    def pooled_width(self) -> int:
        """The columns of `pooled`, without the spare ones."""
        return sum(lookup.dim for lookup in self.lookups)

    def request_tables(self, group: str, requests: Iterable[TableRequest]) -> None:
        """Ask for embeddings, which `forward` then reads as `batch.group(group)`."""
        start, requests = self.pooled_width, tuple(requests)
        self.lookups += requests
        self.groups[group] = TableGroup(requests, slice(start, self.pooled_width))

    def request_sequences(self, dim: int) -> None:
        """Ask for every sequence's unpooled embeddings, which `forward` then reads as `batch.sequences`."""
        self.sequence_lookups = [TableRequest(sequence.feature, dim) for sequence in self.fields.sequences]

    def attend_over_sequences(self, dim: int) -> int:
        """Call `request_sequences`, and prepare `candidates`. It returns the number of sequences.

        Call this after `embed_features`.
        """
        self.request_sequences(dim)
        width = (
            len(self.fields.numbers) + (len(self.groups[EMBEDDINGS].requests) + len(self.projections)) * dim
        )
        for number, sequence in enumerate(self.fields.sequences):
            if sequence.candidate is None:
                self.stand_ins[str(number)] = Dense(1 + width, dim)
        return len(self.fields.sequences)

    def candidates(self, batch: FeatureBatch, embeddings: Sequence[Tensor]) -> list[Tensor]:
        """[batch, dim] for each sequence: the embedding from which to attend over it.

        That is the embedding of the feature that shares the sequence's table. Without one, it is a learned
        projection of the sequence's length, of the numbers and of the other `embeddings`.
        """
        found = []
        for number, (field, sequence) in enumerate(zip(self.fields.sequences, batch.sequences, strict=True)):
            if field.candidate is None:
                fullness = (sequence.lengths[:, None] / field.last).to(batch.numbers.dtype)
                found.append(
                    self.stand_ins[str(number)](join(fullness, batch.numbers, *embeddings)) * PROJECTION_GAIN
                )
            else:
                found.append(batch.embedding(self.fields.sparse[field.candidate]))
        return found

    def embed_features(self, dim: int, crosses: bool = True, sequences: bool = True) -> int:
        """Give each sparse feature a table of `dim`, and each vector column a projection to `dim`.

        It returns how many embeddings `embeddings` gives. `crosses` says whether crosses get a table too,
        and `sequences` whether each sequence gives a pooled embedding, as a bag does.
        """
        count = len(self.fields.sparse) - (0 if sequences else len(self.fields.sequences))
        places = [n for n in range(count) if crosses or n not in self.fields.crosses]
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
    architecture.given = config.resolved.given if config.resolved else ()
    return architecture


def _unconditional(logits: Tensor, given: Sequence[tuple[int, int]]) -> Tensor:
    """Multiply each conditional task's probability by its condition's, as ESMM does (Ma et al., 2018)."""
    tasks = list(logits.to(torch.promote_types(logits.dtype, torch.float32)).unbind(1))
    for task, condition in given:
        a, b = tasks[condition], tasks[task]
        tasks[task] = a + b - torch.stack([torch.zeros_like(a), a, b]).logsumexp(0)  # sigmoid(a) * sigmoid(b)
    return torch.stack(tasks, 1)
