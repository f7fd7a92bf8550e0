"""The dense layers of a model file: their keys, and the shapes that they take and give.

To add a layer, list it in `AnyLayer`, and give it a module in `ctrflow.hugectr.network_layers`.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from ctrflow.config.values import Text
from ctrflow.hugectr.model_file.sections import Section

Initializer = Literal["Uniform", "XavierNorm", "XavierUniform", "Zero"]
Names = Annotated[tuple[Text, ...], BeforeValidator(lambda n: [n] if isinstance(n, str) else n)]


class Shape(NamedTuple):
    """The shape [rows * batch, *dims] of a tensor.

    `rows` is 1 unless a Reshape gave each sample several rows.
    """

    rows: int
    dims: tuple[int, ...]

    def __str__(self) -> str:
        rows = "batch" if self.rows == 1 else f"{self.rows} x batch"
        return f"[{', '.join([rows, *map(str, self.dims)])}]"

    @property
    def width(self) -> int:
        """The size of the last dimension."""
        return self.dims[-1]

    def widened(self, width: int) -> "Shape":
        """The two-dimensional shape with the same rows and this `width`."""
        return Shape(self.rows, (width,))


class Layer(Section):
    """The base of the dense layers. A layer reads the tensors named in `bottom`, and gives those in `top`."""

    BOTTOMS: ClassVar[int | None] = 1  # how many inputs the layer takes, or None for any number
    TAKES_SLOTS: ClassVar[bool] = False  # whether an input may be [batch, slots, dim]

    name: str = ""
    bottom: Names = Field(min_length=1)
    top: Names = Field(min_length=1)

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        """The shapes of the outputs. Raises a ValueError if the inputs' shapes do not fit the layer."""
        return bottoms[:1]


class Add(Layer):
    """The elementwise sum of inputs that have one shape."""

    BOTTOMS, TAKES_SLOTS = None, True
    type: Literal["Add"]

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if len(set(bottoms)) > 1:
            raise ValueError("its bottoms must have one shape")
        return bottoms[:1]


class Normalization(Section):
    """The settings of a BatchNorm layer. `factor` is the newest batch's weight in the running statistics."""

    factor: float = Field(ge=0, le=1)
    eps: PositiveFloat
    is_training: bool = True
    gamma_init: Initializer | None = None
    beta_init: Initializer | None = None

    @field_validator("is_training")
    @classmethod
    def _learns(cls, is_training: bool) -> bool:
        if not is_training:
            raise ValueError("false needs saved statistics, and ctrflow trains afresh. Set it to true")
        return is_training


class BatchNorm(Layer):
    """Batch normalisation of each column."""

    type: Literal["BatchNorm"]
    bn_param: Normalization


class Concat(Layer):
    """The inputs side by side."""

    BOTTOMS = None
    type: Literal["Concat"]

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if len({bottom.rows for bottom in bottoms}) > 1:
            raise ValueError("its bottoms must have the same rows")
        return [bottoms[0].widened(sum(bottom.width for bottom in bottoms))]


class Dropout(Layer):
    """Dropout, which zeroes a share `rate` of the values in training."""

    TAKES_SLOTS = True
    type: Literal["Dropout"]
    rate: float = Field(default=0.5, ge=0, lt=1)


class Saturation(Section):
    """The settings of an ELU layer, whose output tends to `-alpha` for very negative inputs."""

    alpha: float


class Elu(Layer):
    """The exponential linear unit."""

    TAKES_SLOTS = True
    type: Literal["ELU"]
    elu_param: Saturation


class FmOrder2(Layer):
    """A factorisation machine's pair term, before its last sum: [rows, n * out_dim] -> [rows, out_dim]."""

    type: Literal["FmOrder2"]
    out_dim: PositiveInt

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if bottoms[0].width % self.out_dim:
            raise ValueError(f"out_dim, {self.out_dim}, must divide its bottom's width")
        return [bottoms[0].widened(self.out_dim)]


class Product(Section):
    """The settings of an InnerProduct layer."""

    num_output: PositiveInt
    weight_init: Initializer | None = None
    bias_init: Initializer | None = None


class InnerProduct(Layer):
    """A linear layer."""

    type: Literal["InnerProduct", "FusedInnerProduct"]  # FusedInnerProduct ends in a ReLU
    fc_param: Product

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return [bottoms[0].widened(self.fc_param.num_output)]


class Interaction(Layer):
    """DLRM's dot interaction of a bottom MLP's output [batch, dim] with embeddings [batch, slots, dim]."""

    BOTTOMS, TAKES_SLOTS = 2, True
    type: Literal["Interaction"]

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        first, slots = bottoms
        if len(slots.dims) != 2 or first != Shape(slots.rows, slots.dims[1:]):
            raise ValueError("it takes [batch, width] and then an embedding of [batch, slots, width]")
        return [first.widened(first.width + math.comb(slots.dims[0] + 1, 2) + 1)]


class Crossing(Section):
    """The settings of a MultiCross layer."""

    num_layers: PositiveInt
    weight_init: Initializer | None = None
    bias_init: Initializer | None = None


class MultiCross(Layer):
    """A stack of DCN's cross layers."""

    type: Literal["MultiCross"]
    mc_param: Crossing


class Multiply(Layer):
    """Turns each value into an embedding. `weight_dims` is the input's width, and the embeddings' dim."""

    type: Literal["Multiply"]
    weight_dims: tuple[PositiveInt, PositiveInt]
    weight_init: Initializer | None = None

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if bottoms[0].width != self.weight_dims[0]:
            raise ValueError(f"the first of weight_dims, {self.weight_dims[0]}, must be its bottom's width")
        return [bottoms[0].widened(math.prod(self.weight_dims))]


class Plain(Layer):
    """A layer that has no settings and keeps its input's shape."""

    TAKES_SLOTS = True
    type: Literal["Cast", "ReLU"]


class ReduceSum(Layer):
    """The sum along one axis, which keeps a size of 1."""

    TAKES_SLOTS = True
    type: Literal["ReduceSum"]
    axis: NonNegativeInt

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        rows, dims = bottoms[0]
        if self.axis == 0:
            raise ValueError("axis 0 sums over the batch, so a sample would have no score of its own")
        if self.axis > len(dims):
            raise ValueError(f"its bottom has no axis {self.axis}")
        return [Shape(rows, (*dims[: self.axis - 1], 1, *dims[self.axis :]))]


class Reshape(Layer):
    """Reshapes its input to rows of `leading_dim` values, or concatenates the `selected` slots."""

    TAKES_SLOTS = True
    type: Literal["Reshape"]
    leading_dim: PositiveInt | None = None
    selected: tuple[NonNegativeInt, ...] | None = None

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        rows, dims = bottoms[0]
        if self.selected:
            if len(dims) != 2 or max(self.selected) >= dims[0]:
                raise ValueError(f"selected asks for slot {max(self.selected)} of an embedding, from 0")
            return [Shape(rows, (len(self.selected) * dims[1],))]
        width = self.leading_dim if self.leading_dim and self.selected is None else math.prod(dims)
        if (values := rows * math.prod(dims)) % width:
            raise ValueError(f"leading_dim, {width}, must divide the {values} values of one sample")
        return [Shape(values // width, (width,))]


class Slice(Layer):
    """One output for each range of columns. A range includes its start, and not its end."""

    type: Literal["Slice"]
    ranges: tuple[tuple[NonNegativeInt, NonNegativeInt], ...]

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        for start, end in self.ranges:
            if not start < end <= bottoms[0].width:
                raise ValueError(f"the range [{start}, {end}] is empty, or ends past its bottom's width")
        return [bottoms[0].widened(end - start) for start, end in self.ranges]


AnyLayer = (
    Add | BatchNorm | Concat | Dropout | Elu | FmOrder2 | InnerProduct | Interaction | MultiCross | Multiply
    | Plain | ReduceSum | Reshape | Slice
)  # fmt: skip
# The class of each layer, by the `type` that it has in a file.
LAYERS: dict[str, Any] = {
    name: kind for kind in get_args(AnyLayer) for name in get_args(kind.model_fields["type"].annotation)
}
