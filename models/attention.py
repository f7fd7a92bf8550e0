"""The default model's attention, from the candidate over a sequence."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ctrflow.models.batch import SequenceField
from ctrflow.models.jagged import Jagged, code_traits, take
from ctrflow.models.layers import aligned, lowered, uses_kernels

# The columns of an item's traits: two for its place in the sequence, a constant, its age, and its labels.
PLACE, NEWEST, CONSTANT, AGE, LABELS = range(5)
QUERY_GAIN = 0.4  # at which the candidate's embedding enters the queries, and an item's enters its scores


class Attended(NamedTuple):
    """What attention finds in each row's sequence."""

    embedding: Tensor  # [batch, dim]: a learned mix of the heads' embeddings
    summary: (
        Tensor  # [batch, TargetAttention.width]: each head's traits, and its embedding times the candidate
    )


class TargetAttention(nn.Module):
    """Multi-head attention with the candidate as the query, and the items as keys and values.

    An item is its embedding followed by its *traits*, which tell its place, age and labels. So a head can
    look for, say, recent clicks on items like the candidate, and report how like it they were. The heads
    start in pairs: one of each prefers clicks and the other non-clicks, and each further pair looks at newer
    items.

    Without heads, it has one that gives all items the same weight.
    """

    code_traits: Tensor
    place_traits: Tensor

    def __init__(self, field: SequenceField, dim: int, heads: int) -> None:
        super().__init__()
        self.dim, self.traits, self.heads = dim, aligned(LABELS + field.labels), max(heads, 1)
        self.width = self.heads * (self.traits + 1)
        by_code = torch.zeros(1, 1) if field.details is None else code_traits(field.labels)
        self.register_buffer(
            "code_traits", pad(by_code, (AGE, self.traits - LABELS - field.labels)), persistent=False
        )
        self.register_buffer("place_traits", _place_traits(field.last, self.traits), persistent=False)
        head = torch.arange(self.heads)
        signs = 1.0 - 2 * (head % 2) * bool(field.labels)
        self.mix = nn.Parameter(signs / self.heads)
        self.query = nn.Linear(dim, heads * (dim + self.traits)) if heads else None
        if self.query:
            weight = self.query.weight.detach().mul_(0.1).view(heads, -1, dim)
            bias = self.query.bias.detach().zero_().view(heads, -1)
            weight[:, :dim] += torch.eye(dim)
            bias[:, dim + PLACE] = -(head // 2)
            bias[:, dim + LABELS : dim + LABELS + min(field.labels, 1)] = signs[:, None]

    def forward(self, sequence: Jagged, candidate: Tensor) -> Attended:
        """`candidate` is [batch, dim]."""
        if self.query:
            queries = self.query(candidate * QUERY_GAIN).unflatten(1, (self.heads, -1))
            queries = torch.cat([queries[..., : self.dim] * QUERY_GAIN, queries[..., self.dim :]], dim=2)
        else:
            queries = pad(0 * candidate[:, None], (0, self.traits))
        embeddings, traits = self.attend(sequence, queries).split([self.dim, self.traits], dim=2)
        likeness = (embeddings * candidate[:, None]).sum(2).to(traits.dtype)
        return Attended(
            (embeddings * self.mix[:, None]).sum(1), torch.cat([traits.flatten(1), likeness], dim=1)
        )

    def attend(self, sequence: Jagged, queries: Tensor) -> Tensor:
        """Each head's weighted sum of a row's items, in the shape of `queries`: [batch, heads, dim + traits].

        Every softmax also has a null item, of score 0 and value 0, so an empty sequence gives zeros.
        """
        if uses_kernels(queries):
            from ctrflow.kernels.attention.multi_head import MAX_DIM, MultiHeadAttention

            if self.dim <= MAX_DIM:
                queries, items, *tables = map(
                    lowered, (queries, sequence.items, self.code_traits, self.place_traits)
                )
                return MultiHeadAttention.apply(
                    queries, items, sequence.details, sequence.starts, sequence.lengths, *tables
                )
        places, mask = sequence.places()
        codes = take(sequence.details, places).clamp(max=len(self.code_traits) - 1)
        newer = sequence.steps.shape[0] - 1 - sequence.steps
        traits = take(self.code_traits, codes) + take(self.place_traits, newer)
        items = take(sequence.items, places)
        own, of_traits = queries.split([self.dim, self.traits], dim=2)
        scores = own @ items.transpose(1, 2) + of_traits @ traits.transpose(1, 2)
        weights = pad(scores.masked_fill(~mask[:, None], -torch.inf), (0, 1)).softmax(2)[..., :-1]
        return torch.cat([weights @ items, weights @ traits], dim=2)


def _place_traits(last: int, width: int) -> Tensor:
    """[last, width]: the constant, and the traits that an item's place gives, from the newest item's back."""
    traits, newer = torch.zeros(last, width), torch.arange(last).float()
    traits[:, PLACE], traits[:, NEWEST] = newer.log1p() - 2, (-newer / 2).exp()
    traits[:, CONSTANT] = 1
    return traits
