"""What a model is given: the names and sizes of its features, and a batch that finds each by its name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from torch import Tensor

if TYPE_CHECKING:
    from ctrflow.features.state import FittedFeatures

EMBEDDINGS = "embeddings"  # the usual group of tables, with one embedding for each sparse feature


@dataclass(frozen=True)
class Fields:
    """The features that a model sees, in order, and how many logits it gives for each row."""

    numbers: tuple[str, ...]  # the dense columns, and then the count and target encodings of ids
    sparse: tuple[str, ...]  # the features that give an id or a bag. The parts of a time share its name
    vectors: tuple[tuple[str, int], ...] = ()  # each vector column, with its length
    crosses: frozenset[int] = frozenset()  # the places in `sparse` of the feature crosses
    tasks: int = 1  # one for each label

    @classmethod
    def of(cls, features: "FittedFeatures", tasks: int) -> Self:
        """The fields of a model that reads these features and predicts this many labels."""
        return cls(
            numbers=tuple(features.number_names),
            sparse=tuple(feature.name for feature in features.sparse),
            vectors=tuple((feature.column.name, feature.length) for feature in features.vectors),
            crosses=frozenset(place for place, feature in enumerate(features.sparse) if feature.is_cross),
            tasks=tasks,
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

    Every feature is a view of one of two packed buffers. So nothing is copied, and a CUDA graph that was
    captured on the buffers serves every batch.
    """

    def __init__(
        self, fields: Fields, groups: Mapping[str, TableGroup], dense: Tensor, pooled: Tensor
    ) -> None:
        """`dense` is [batch, fields.dense_width]. `pooled` holds the embeddings of all the `groups`."""
        self._fields, self._groups, self._dense = fields, groups, dense
        self.pooled = pooled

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
