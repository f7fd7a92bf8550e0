"""The graph of a model file that has been checked and tied to the config's columns.

The graph holds all that decides the model, and is stored with the model, so the file is not needed again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ctrflow.errors import quote, suggest
from ctrflow.hugectr.model_file.layers import AnyLayer, Concat, Shape
from ctrflow.records import Record


class Feature(NamedTuple):
    """A sparse feature, by name. The parts of a time column share a name, so `part` numbers them from 0."""

    name: str
    part: int


Slots = tuple[tuple[Feature, ...], ...]  # for each slot, the features that it pools


class Embedding(Record):
    """An embedding layer, whose output `top` is [batch, slots, dim]."""

    top: str
    dim: int
    mean: bool  # whether a slot takes the mean of its features, and not their sum
    slots: Slots


class Graph(Record):
    """A model's layers, in the order in which they run."""

    dense: str  # the name of the dense input
    embeddings: tuple[Embedding, ...]
    layers: tuple[AnyLayer, ...]
    logit: str  # the name of the [batch, 1] tensor that the loss reads
    # Training adds l1 * sum(|w|) + l2 / 2 * sum(w^2), over the dense weights, to the mean loss.
    l1: float = 0.0
    l2: float = 0.0


def numbered(names: Sequence[str]) -> list[Feature]:
    """The features that have these names, in order. Features with the same name get rising part numbers."""
    return [Feature(name, names[:place].count(name)) for place, name in enumerate(names)]


def bottom_shapes(bottoms: Sequence[str], shapes: dict[str, Shape]) -> list[Shape]:
    """Look up the shapes of a layer's inputs. Raises a ValueError for a name that no earlier layer gave."""
    for name in bottoms:
        if name not in shapes:
            raise ValueError(f"no earlier layer gives values named {quote(name)}. {suggest(name, shapes)}")
    return [shapes[name] for name in bottoms]


def add_tops(layer: AnyLayer, shapes: dict[str, Shape]) -> None:
    """Check a layer's inputs against `shapes`, and add its outputs there.

    Raises a ValueError if they do not fit.
    """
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
