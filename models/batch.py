"""What a model is given: the names and sizes of its features, and a batch that finds each by its name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from torch import Tensor

from ctrflow.config.item_details import AGE_STEPS
from ctrflow.models.jagged import Jagged

if TYPE_CHECKING:
    from ctrflow.features.state import FittedFeatures

EMBEDDINGS = "embeddings"  # the usual group of tables, with one embedding for each sparse feature


class SequenceField(NamedTuple):
    """A sparse feature whose ids have an order, so that a model may attend over them."""

    feature: int  # its place in `Fields.sparse`
    last: int  # the most items that a row has
    candidate: int | None = None  # the place of the one-hot feature that shares its table, if there is one
    details: int | None = None  # for a live history: the number of the encoded feature with its details
    labels: int = 0  # how many labels those details hold

    @classmethod
    def of(cls, features: "FittedFeatures", number: int) -> Self:
        """The field of the sparse feature with this number."""
        sequence, details = features.sparse[number], features.details_of(number)
        sharing = [
            n for n, one in enumerate(features.sparse) if one.coder == sequence.coder and not one.is_bag
        ]
        candidate = max(sharing, key=lambda n: features.sparse[n].leads, default=None)
        codes = AGE_STEPS if details is None else features.sparse[details].columns[0].codes
        assert sequence.last and codes
        return cls(number, sequence.last, candidate, details, (codes // AGE_STEPS).bit_length() - 1)


@dataclass(frozen=True)
class Fields:
    """The features that a model sees, in order, and how many logits it gives for each row."""

    numbers: tuple[str, ...]  # the dense columns, and then the count and target encodings of ids
    sparse: tuple[str, ...]  # the features that give an id or a bag. The parts of a time share its name
    vectors: tuple[tuple[str, int], ...] = ()  # each vector column, with its length
    crosses: frozenset[int] = frozenset()  # the places in `sparse` of the feature crosses
    tasks: int = 1  # one for each label
    sequences: tuple[SequenceField, ...] = ()  # they are the last of `sparse`

    @classmethod
    def of(cls, features: "FittedFeatures", tasks: int) -> Self:
        """The fields of a model that reads these features and predicts this many labels."""
        return cls(
            numbers=tuple(features.number_names),
            sparse=tuple(one.name for one in features.sparse if not one.columns[0].holds_details),
            vectors=tuple((feature.column.name, feature.length) for feature in features.vectors),
            crosses=frozenset(place for place, feature in enumerate(features.sparse) if feature.is_cross),
            tasks=tasks,
            sequences=tuple(
                SequenceField.of(features, n) for n, one in enumerate(features.sparse) if one.is_sequence
            ),
        )

    @property
    def dense_width(self) -> int:
        """The columns of the packed buffer `dense`, which holds the numbers and then the vectors."""
        return len(self.numbers) + sum(length for _, length in self.vectors)


class TableRequest(NamedTuple):
    """A model's request for an embedding of length `dim` for one sparse feature."""

    feature: int  # its place in `Fields.sparse`
    dim: int
    shared: bool = True  # whether the features that have one vocabulary also have one table


class TableGroup(NamedTuple):
    """Table requests that a model made together. Their embeddings lie side by side in `pooled`."""

    requests: tuple[TableRequest, ...]
    columns: slice  # the group's place in `pooled`


class FeatureBatch:
    """One batch of a model's features, by name.

    Every feature but a sequence is a view of one of two packed buffers. So nothing is copied, and a CUDA
    graph that was captured on the buffers serves every batch.
    """

    def __init__(
        self,
        fields: Fields,
        groups: Mapping[str, TableGroup],
        dense: Tensor,
        pooled: Tensor,
        sequences: Sequence[Jagged] = (),
    ) -> None:
        """`dense` is [batch, fields.dense_width]. `pooled` holds the embeddings of all the `groups`.

        `sequences` has the unpooled embeddings of each of `fields.sequences`, if the model asked for them.
        """
        self._fields, self._groups, self._dense = fields, groups, dense
        self.pooled, self.sequences = pooled, sequences

    @property
    def numbers(self) -> Tensor:
        """[batch, numbers]: every scaled number. The width may be 0."""
        return _columns(self._dense, slice(0, len(self._fields.numbers)))

    def number(self, name: str) -> Tensor:
        """[batch]: one scaled number."""
        return self._dense[:, self._fields.numbers.index(name)]

    def vector(self, name: str) -> Tensor:
        """[batch, length]: one scaled vector column. A missing vector is zeros."""
        start = len(self._fields.numbers)
        for other, length in self._fields.vectors:
            if other == name:
                return _columns(self._dense, slice(start, start + length))
            start += length
        raise KeyError(name)

    def group(self, name: str) -> Tensor:
        """[batch, sum of dims]: the pooled embeddings of one group of tables, side by side."""
        return _columns(self.pooled, self._groups[name].columns)

    def embedding(self, name: str, group: str = EMBEDDINGS) -> Tensor:
        """[batch, dim]: one sparse feature's pooled embedding in a group."""
        requests, columns = self._groups[group]
        start = columns.start
        for request in requests:
            if self._fields.sparse[request.feature] == name:
                return self.pooled[:, start : start + request.dim]
            start += request.dim
        raise KeyError(name)


def _columns(buffer: Tensor, columns: slice) -> Tensor:
    """Slice a buffer, unless the slice is all of it, which would cost a copy in backward and an ONNX node."""
    return buffer if columns.stop - columns.start == buffer.shape[1] else buffer[:, columns]
