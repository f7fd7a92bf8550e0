"""The dense layers: their keys, and the shapes that they take and give.

To add one, list it in `AnyLayer`, and give it a module in `ctrflow.hugectr.network_layers`.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from ctrflow.config.data import Text
from ctrflow.hugectr.model_file.sections import Section

Initializer = Literal["Uniform", "XavierNorm", "XavierUniform", "Zero"]
Names = Annotated[tuple[Text, ...], BeforeValidator(lambda n: [n] if isinstance(n, str) else n)]


class Shape(NamedTuple):
    """[rows * batch, *dims]. A Reshape can give each sample several rows."""

    rows: int
    dims: tuple[int, ...]

    def __str__(self) -> str:
        rows = "batch" if self.rows == 1 else f"{self.rows} x batch"
        return f"[{', '.join([rows, *map(str, self.dims)])}]"

    @property
    def width(self) -> int:
        return self.dims[-1]

    def widened(self, width: int) -> "Shape":
        return Shape(self.rows, (width,))


class Layer(Section):
    BOTTOMS: ClassVar[int | None] = 1  # None for any number
    TAKES_SLOTS: ClassVar[bool] = False  # bottoms of three dimensions

    name: str = ""
    bottom: Names = Field(min_length=1)
    top: Names = Field(min_length=1)

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        """The tops' shapes. Raises a ValueError if the bottoms do not fit."""
        return bottoms[:1]


class Add(Layer):
    BOTTOMS, TAKES_SLOTS = None, True
    type: Literal["Add"]

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if len(set(bottoms)) > 1:
            raise ValueError("its bottoms must have one shape")
        return bottoms[:1]


class Normalization(Section):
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
    type: Literal["BatchNorm"]
    bn_param: Normalization


class Concat(Layer):
    BOTTOMS = None
    type: Literal["Concat"]

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if len({bottom.rows for bottom in bottoms}) > 1:
            raise ValueError("its bottoms must have the same rows")
        return [bottoms[0].widened(sum(bottom.width for bottom in bottoms))]


class Dropout(Layer):
    TAKES_SLOTS = True
    type: Literal["Dropout"]
    rate: float = Field(default=0.5, ge=0, lt=1)


class Saturation(Section):
    alpha: float


class Elu(Layer):
    TAKES_SLOTS = True
    type: Literal["ELU"]
    elu_param: Saturation


class FmOrder2(Layer):
    type: Literal["FmOrder2"]
    out_dim: PositiveInt

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if bottoms[0].width % self.out_dim:
            raise ValueError(f"out_dim, {self.out_dim}, must divide its bottom's width")
        return [bottoms[0].widened(self.out_dim)]


class Product(Section):
    num_output: PositiveInt
    weight_init: Initializer | None = None
    bias_init: Initializer | None = None


class InnerProduct(Layer):
    type: Literal["InnerProduct", "FusedInnerProduct"]  # the second ends in a ReLU
    fc_param: Product

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return [bottoms[0].widened(self.fc_param.num_output)]


class Interaction(Layer):
    BOTTOMS, TAKES_SLOTS = 2, True
    type: Literal["Interaction"]

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        vector, slots = bottoms
        if len(slots.dims) != 2 or vector != Shape(slots.rows, slots.dims[1:]):
            raise ValueError("it takes [batch, width] and then an embedding of [batch, slots, width]")
        return [vector.widened(vector.width + math.comb(slots.dims[0] + 1, 2) + 1)]


class Crossing(Section):
    num_layers: PositiveInt
    weight_init: Initializer | None = None
    bias_init: Initializer | None = None


class MultiCross(Layer):
    type: Literal["MultiCross"]
    mc_param: Crossing


class Multiply(Layer):
    type: Literal["Multiply"]
    weight_dims: tuple[PositiveInt, PositiveInt]
    weight_init: Initializer | None = None

    def shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if bottoms[0].width != self.weight_dims[0]:
            raise ValueError(f"the first of weight_dims, {self.weight_dims[0]}, must be its bottom's width")
        return [bottoms[0].widened(math.prod(self.weight_dims))]


class Plain(Layer):
    TAKES_SLOTS = True
    type: Literal["Cast", "ReLU"]


class ReduceSum(Layer):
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
LAYERS: dict[str, Any] = {
    name: kind for kind in get_args(AnyLayer) for name in get_args(kind.model_fields["type"].annotation)
}
