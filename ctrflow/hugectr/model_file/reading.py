"""Reading a model file, and checking that its layers fit one another."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from ctrflow.config.files import read_small
from ctrflow.config.values import Text
from ctrflow.errors import quote, suggest
from ctrflow.hugectr.model_file.graph import add_tops, bottom_shapes
from ctrflow.hugectr.model_file.layers import LAYERS, AnyLayer, Reshape, Shape
from ctrflow.hugectr.model_file.sections import DATA, DEVICES, SIZES, Notes, Section, parse
from ctrflow.hugectr.model_file.solver import Optimizer, Solver

LOSS = "BinaryCrossEntropyLoss"
EmbeddingType = Literal[
    "DistributedSlotSparseEmbeddingHash",
    "LocalizedSlotSparseEmbeddingHash",
    "LocalizedSlotSparseEmbeddingOneHot",
]
_SLOT_SIZES = dict.fromkeys(["slot_size", "slot_size_array"], SIZES)


class Label(Section):
    """The label of the Data layer."""

    top: Text
    label_dim: Literal[1]


class DenseInput(Section):
    """The dense input of the Data layer, [batch, dense_dim]."""

    top: Text
    dense_dim: NonNegativeInt


class SparseInput(Section):
    """A sparse input of the Data layer, with `slot_num` slots of ids."""

    UNUSED: ClassVar[dict[str, str]] = dict.fromkeys(
        ["max_feature_num_per_sample", "max_nnz"], "bags may have any length"
    )

    top: Text
    type: Literal["DistributedSlot", "LocalizedSlot"] | None = None
    slot_num: PositiveInt


class Data(Section):
    """A file's first layer, which names the model's inputs."""

    UNUSED: ClassVar[dict[str, str]] = _SLOT_SIZES | dict.fromkeys(
        [
            *("source", "eval_source", "format", "check", "num_samples", "eval_num_samples"),
            *("cache_eval_data", "float_label_dense", "num_workers"),
        ],
        DATA,
    )

    name: str = ""
    type: Literal["Data"]
    label: Label
    dense: DenseInput
    sparse: tuple[SparseInput, ...] = ()


class EmbeddingSettings(Section):
    """The `sparse_embedding_hparam` object of an embedding layer."""

    UNUSED: ClassVar[dict[str, str]] = _SLOT_SIZES | dict.fromkeys(
        ["vocabulary_size", "max_vocabulary_size", "max_vocabulary_size_per_gpu", "load_factor"], SIZES
    )

    embedding_vec_size: int = Field(gt=0, le=1024)
    combiner: Literal[0, 1]  # how a slot is pooled: 0 is the sum, and 1 is the mean


class EmbeddingLayer(Section):
    """An embedding layer, which reads one sparse input and may have its own optimiser."""

    UNUSED: ClassVar[dict[str, str]] = _SLOT_SIZES | {"plan_file": DEVICES}

    name: str = ""
    type: EmbeddingType
    bottom: Text
    top: Text
    sparse_embedding_hparam: EmbeddingSettings
    optimizer: Optimizer | None = None


class Loss(Section):
    """A file's last layer. Its inputs are the logit and the label."""

    name: str = ""
    type: str
    bottom: tuple[Text, Text]
    top: Text = "loss"
    regularizer: Literal["L1", "L2"] | None = None
    strength: NonNegativeFloat | None = Field(default=None, alias="lambda")

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.regularizer is None) != (self.strength is None):
            raise ValueError("give regularizer and lambda together")
        return self


class _Document(Section):
    UNUSED: ClassVar[dict[str, str]] = {"inference": "ctrflow serves the model from its bundle"}

    solver: Solver
    optimizer: Optimizer
    layers: tuple[dict[str, Any], ...] = Field(min_length=2)


@dataclass(frozen=True)
class ModelFile:
    """A checked model file, without the layers that do not lead to the loss."""

    solver: Solver
    optimizer: Optimizer
    data: Data
    embeddings: list[EmbeddingLayer]
    layers: list[AnyLayer]
    loss: Loss
    reads_dense: bool  # whether the dense input leads to the loss


def read_model_file(path: Path, notes: Notes) -> ModelFile:
    """Read and check a model file, and add to `notes` where ctrflow departs from it.

    A fault in the file raises a ValueError that names the layer or key.
    """
    document = parse(_Document, _read_json(path), notes)
    stack = _Stack(notes)
    for number, given in enumerate(document.layers, 1):
        try:
            stack.add(given, is_first=number == 1, is_last=number == len(document.layers))
        except ValueError as error:
            name = quote(given["name"]) if "name" in given else number
            raise ValueError(f"layer {name}: {error}") from None

    needed = {stack.loss.bottom[0]}
    layers: list[AnyLayer] = []
    for layer in reversed(stack.layers):
        if needed.intersection(layer.top):
            needed.update(layer.bottom)
            layers.insert(0, layer)
    embeddings = [embedding for embedding in stack.embeddings if embedding.top in needed]
    needed.update(embedding.bottom for embedding in embeddings)
    for top in stack.tops[2:]:
        if top not in needed:
            notes.add_unused(quote(top), "this does not lead to the loss")
    if embeddings:
        notes.add(
            "Embeddings: approximated; Distributed and Localized ones are alike, and rows start as normal "
            "noise of deviation 0.01."
        )
    reads_dense = stack.data.dense.top in needed
    return ModelFile(
        document.solver, document.optimizer, stack.data, embeddings, layers, stack.loss, reads_dense
    )


class _Stack:
    """The layers that have been read so far, and the names and shapes of their outputs."""

    data: Data
    loss: Loss

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.embeddings: list[EmbeddingLayer] = []
        self.layers: list[AnyLayer] = []
        self.tops: list[str] = []  # the label and the dense values come first
        self.shapes: dict[str, Shape] = {}

    def add(self, given: dict[str, Any], is_first: bool, is_last: bool) -> None:
        """Parse the next layer's JSON object, and check it against the layers before it."""
        if "type" not in given:
            raise ValueError('the key "type" is missing')
        kind = str(given["type"])
        kinds = ["Data", *get_args(EmbeddingType), *LAYERS, LOSS]
        if kind in ("CrossEntropyLoss", "MultiCrossEntropyLoss"):
            raise ValueError(f"{kind} is not supported. ctrflow predicts one probability, with {LOSS}")
        if kind not in kinds:
            raise ValueError(f"the type {quote(kind)} is not supported. {suggest(kind, kinds)}")
        if (kind == "Data", kind == LOSS) != (is_first, is_last):
            raise ValueError(f"the layers must start with one Data and end with one {LOSS}")
        if is_first:
            self.data = data = parse(Data, given, self.notes)
            self._name(data.label.top, data.dense.top, *(sparse.top for sparse in data.sparse))
            self.shapes[data.dense.top] = Shape(1, (data.dense.dense_dim,))
        elif is_last:
            self._add_loss(parse(Loss, given, self.notes))
        elif kind in LAYERS:
            self._add_layer(parse(LAYERS[kind], given, self.notes))
        else:
            self._add_embedding(parse(EmbeddingLayer, given, self.notes))

    def _add_embedding(self, layer: EmbeddingLayer) -> None:
        slots = {sparse.top: sparse.slot_num for sparse in self.data.sparse}
        if layer.bottom not in slots:
            raise ValueError(
                f"there is no sparse input {quote(layer.bottom)}. {suggest(layer.bottom, slots)}"
            )
        self._name(layer.top)
        dim = layer.sparse_embedding_hparam.embedding_vec_size
        self.shapes[layer.top] = Shape(1, (slots[layer.bottom], dim))
        self.embeddings.append(layer)

    def _add_layer(self, layer: AnyLayer) -> None:
        self._name(*layer.top)
        add_tops(layer, self.shapes)
        self.layers.append(layer)
        if isinstance(layer, Reshape) and layer.selected is not None and layer.leading_dim:
            self.notes.add_unused("leading_dim", "selected takes its place, as in HugeCTR")
        if layer.type == "Cast":
            self.notes.add_unused("Cast", "train.precision sets the types")

    def _add_loss(self, loss: Loss) -> None:
        logit, label = loss.bottom
        if label != self.data.label.top:
            raise ValueError(f"its second bottom must be the label, {quote(self.data.label.top)}")
        if (shape := bottom_shapes([logit], self.shapes)[0]) != Shape(1, (1,)):
            raise ValueError(f"it takes one logit for each sample, [batch, 1]; {quote(logit)} is {shape}")
        self.loss = loss

    def _name(self, *tops: str) -> None:
        for top in tops:
            if top in self.tops:
                raise ValueError(f"there is already a top named {quote(top)}")
            self.tops.append(top)


def _read_json(path: Path) -> object:
    try:
        return json.loads(read_small(path, "model file"), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: this is not valid JSON: {error.msg}") from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise ValueError("this is not valid JSON") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"an object has the key {quote(key)} more than once")
    return dict(pairs)
