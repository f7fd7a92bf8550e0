"""The config's `model` section."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, PositiveInt, field_validator, model_validator

from ctrflow.config.data import Text
from ctrflow.config.hugectr.graph import Graph
from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

# By import path, so that a config is checked without waiting for torch.
ARCHITECTURES = {
    "dcn_v2": "ctrflow.models.dcn_v2:DCNv2",
    "dcn": "ctrflow.models.dcn:DCN",
    "deepfm": "ctrflow.models.deepfm:DeepFM",
    "dlrm": "ctrflow.models.dlrm:DLRM",
    "wide_deep": "ctrflow.models.wide_deep:WideDeep",
}
HUGECTR = "hugectr"

# Each sparse input's columns. A list among them is one slot.
SparseInputs = dict[Text, tuple[Text | tuple[Text, ...], ...]]


@dataclass(frozen=True)
class Resolved:
    """What `resolve_config` found in the files that the section names, so that stage keys follow them."""

    graph: Graph | None = None
    notes: tuple[str, ...] = ()  # where training departs from a HugeCTR file
    code: str | None = None  # the digest of a user's module


class ModelConfig(Settings):
    type: str = "dcn_v2"
    embedding_dim: int = Field(default=32, gt=0, le=1024)
    # Unless they are set, `sized_model` raises hidden and cross_layers for large data.
    hidden: tuple[PositiveInt, ...] = Field(default=(64,), min_length=1)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    cross_layers: PositiveInt = 1
    cross_rank: PositiveInt | None = 32
    structure: Literal["parallel", "stacked"] = "stacked"
    bottom: tuple[PositiveInt, ...] | None = None
    linear: bool | None = None
    pairs: bool | None = None

    file: Text | None = None
    inputs: SparseInputs = Field(default_factory=dict)
    options: dict[Text, JsonValue] = Field(default_factory=dict)
    resolved: Resolved | None = None

    @property
    def is_own(self) -> bool:
        """Whether `type` is the import path of a user's module."""
        return ":" in self.type

    @field_validator("type")
    @classmethod
    def _known(cls, name: str) -> str:
        module, _, attribute = name.partition(":")
        is_path = all(part.isidentifier() for part in [*module.split("."), attribute])
        if name in (known := [*ARCHITECTURES, HUGECTR]) or (is_path and not module.endswith(".py")):
            return name
        if set(name) & set(":./"):
            raise ValueError('name your own model as module:Class, such as "my_models:Net" for my_models.py')
        raise ValueError(f"there is no model {quote(name)}. {suggest(name, known)}")

    @field_validator("inputs", mode="before")
    @classmethod
    def _lists_of_columns(cls, inputs: Any) -> Any:
        def is_list(value: Any, depth: int) -> bool:
            return (
                isinstance(value, list | tuple)
                and len(value) > 0
                and all(type(item) in (str, int) or (depth and is_list(item, depth - 1)) for item in value)
            )

        if not (isinstance(inputs, dict) and all(is_list(columns, 1) for columns in inputs.values())):
            raise ValueError("give each sparse input a list of columns, such as {data1: [a, b, [c, d]]}")
        return inputs

    @model_validator(mode="after")
    def _keys_suit_the_type(self) -> Self:
        if self.type == HUGECTR and not self.file:
            raise ValueError("type hugectr needs file, the path of a JSON model file")
        if self.type != HUGECTR and (self.file or self.inputs):
            raise ValueError("file and inputs go with type: hugectr")
        if self.options and not self.is_own:
            raise ValueError('options go with a model of your own, as in type: "my_models:Net"')
        return self
