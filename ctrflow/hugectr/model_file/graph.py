"""A model file once it is checked and tied to the config's columns: all that decides the model."""

from collections.abc import Sequence
from typing import NamedTuple

from ctrflow.errors import quote, suggest
from ctrflow.hugectr.model_file.layers import AnyLayer, Concat, Shape
from ctrflow.records import Record


class Feature(NamedTuple):
    """A sparse feature. The parts of a time column share its name."""

    name: str
    part: int


Slots = tuple[tuple[Feature, ...], ...]


class Embedding(Record):
    top: str
    dim: int
    mean: bool  # over the features of a slot
    slots: Slots


class Graph(Record):
    dense: str
    embeddings: tuple[Embedding, ...]
    layers: tuple[AnyLayer, ...]
    logit: str
    # Training adds l1 * sum(|w|) + l2 / 2 * sum(w^2), over the dense weights, to the mean loss.
    l1: float = 0.0
    l2: float = 0.0


def numbered(names: Sequence[str]) -> list[Feature]:
    return [Feature(name, names[:place].count(name)) for place, name in enumerate(names)]


def bottom_shapes(bottoms: Sequence[str], shapes: dict[str, Shape]) -> list[Shape]:
    for name in bottoms:
        if name not in shapes:
            raise ValueError(f"no earlier layer gives values named {quote(name)}. {suggest(name, shapes)}")
    return [shapes[name] for name in bottoms]


def add_tops(layer: AnyLayer, shapes: dict[str, Shape]) -> None:
    """Check the layer against the tensors so far, and enter its own."""
    bottoms = bottom_shapes(layer.bottom, shapes)
    try:
        if layer.BOTTOMS not in (None, len(bottoms)):
            raise ValueError(f"it takes {layer.BOTTOMS} under bottom, not {len(bottoms)}")
        if not layer.TAKES_SLOTS and any(len(bottom.dims) > 1 for bottom in bottoms):
            raise ValueError("it takes two dimensions, so put a Reshape before it")
        if not (any if isinstance(layer, Concat) else all)(bottom.width for bottom in bottoms):
            raise ValueError("it needs values, and dense_dim is 0")
        tops = layer.shapes(*bottoms)
    except ValueError as error:
        given = ", ".join(f"{quote(name)} is {shapes[name]}" for name in layer.bottom)
        raise ValueError(f"{error}; {given}") from None
    if len(tops) != len(layer.top):
        raise ValueError(f"it gives {len(tops)} under top, not {len(layer.top)}")
    shapes.update(zip(layer.top, tops, strict=True))
