"""Deep Interest Network (Zhou et al., 2018)."""

from itertools import pairwise
from typing import ClassVar

import torch
from pydantic import Field, JsonValue, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import prelu

from ctrflow.config.model import CommonOptions
from ctrflow.errors import InputError
from ctrflow.models.base import Architecture
from ctrflow.models.batch import FeatureBatch, Fields, SequenceField
from ctrflow.models.jagged import Jagged, code_traits, take
from ctrflow.models.layers import Dense, Heads, join, lowered, uses_kernels

DETAILS_GAIN = 0.25  # so that an item's age and labels start about as small as a trained embedding


class DINOptions(CommonOptions):
    """The Deep Interest Network weighs the items of each [sequence](sequences.md) by the candidate."""

    LARGE: ClassVar[dict[str, JsonValue]] = {}

    hidden: tuple[PositiveInt, ...] = Field(default=(200, 80), min_length=1)
    """The widths of the MLP's layers, each of which ends in Dice."""
    attention_hidden: PositiveInt = 36
    """The width of the hidden layer in each local activation unit."""


class DIN(Architecture):
    """An MLP over the embeddings. A sequence's is the weighted sum that its `ActivationUnit` gives."""

    Options = DINOptions

    def __init__(self, fields: Fields, options: DINOptions) -> None:
        super().__init__(fields)
        if not fields.sequences:
            raise InputError(
                "din attends over sequences. List one under features.sequences or features.live.histories, "
                "or pick another model."
            )
        dim = options.embedding_dim
        count = self.embed_features(dim, sequences=False) + self.attend_over_sequences(dim)
        self.units = nn.ModuleList(
            ActivationUnit(one, dim, options.attention_hidden) for one in fields.sequences
        )
        self.deep = nn.Sequential()
        for inputs, outputs in pairwise([len(fields.numbers) + count * dim, *options.hidden]):
            self.deep.extend([Dense(inputs, outputs), Dice(outputs), nn.Dropout(options.dropout)])
        self.head = Heads(options.hidden[-1], fields.tasks)

    def forward(self, batch: FeatureBatch) -> Tensor:
        embeddings = self.embeddings(batch)
        parts = zip(self.units, batch.sequences, self.candidates(batch, [embeddings]), strict=True)
        interests = [unit(sequence, candidate) for unit, sequence, candidate in parts]
        return self.head(self.deep(join(batch.numbers, embeddings, *interests)))


class ActivationUnit(nn.Module):
    """The paper's local activation unit, and the sum of a row's items by the weights that it gives.

    An item's weight comes from one hidden layer with PReLU, over the item, the candidate and their
    elementwise product. As in the paper, no softmax follows, so the sum grows with the strength of an
    interest. In a live history, a learned embedding of its age and labels is added to each item.
    """

    code_traits: Tensor

    def __init__(self, field: SequenceField, dim: int, hidden: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(3 * dim, hidden)  # over the item, the product and the candidate
        self.slopes = nn.Parameter(torch.full((hidden,), 0.25))
        self.output = nn.Linear(hidden, 1)
        self.register_buffer("code_traits", code_traits(field.labels), persistent=False)
        self.details = None if field.details is None else nn.Linear(1 + field.labels, dim, bias=False)

    def forward(self, sequence: Jagged, candidate: Tensor) -> Tensor:
        """[batch, dim]: each row's interest in its `candidate` [batch, dim]."""
        if self.details:  # the codes of other sequences may lie in the same tensor, and be of any size
            traits = take(self.code_traits, sequence.details.clamp(max=len(self.code_traits) - 1))
            sequence = sequence._replace(items=sequence.items + self.details(traits * DETAILS_GAIN))
        of_item, of_product, of_candidate = self.hidden.weight.T.chunk(3)
        shifts = torch.addmm(self.hidden.bias, candidate, of_candidate)
        if uses_kernels(candidate):
            from ctrflow.kernels.attention.din import LocalActivation, fits

            if fits(*of_item.shape):
                rows = candidate, shifts, lowered(sequence.items), sequence.starts, sequence.lengths
                unit = of_item, of_product, self.slopes, self.output.weight[0], self.output.bias
                return LocalActivation.apply(*rows, *unit)
        places, mask = sequence.places()
        items = take(sequence.items, places)
        hidden = items @ (of_item + candidate[:, :, None] * of_product) + shifts[:, None]
        weights = self.output(prelu(hidden.flatten(0, 1), self.slopes)).view(mask.shape) * mask
        return (weights[:, None] @ items)[:, 0]


class Dice(nn.Module):
    """The paper's activation: a PReLU whose kink is smooth, and lies at the mean of its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.standardise = nn.BatchNorm1d(width, eps=1e-8, affine=False)
        self.slopes = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        share = self.standardise(x).sigmoid()
        return x * (share + self.slopes * (1 - share))
