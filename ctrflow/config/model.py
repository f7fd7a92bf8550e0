"""The config's `model` section."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, PositiveInt, field_validator, model_validator

from ctrflow.config.data import Text
from ctrflow.errors import quote, suggest
from ctrflow.hugectr.model_file.graph import Graph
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
    """Among the built-in types, keys for another type are ignored, so `type` can be changed by itself.
    After any change here, a retrain starts from scratch. [Quality](quality.md) gives the reasons for the
    defaults here and under `train`.
    """

    type: str = "dcn_v2"
    """A [built-in model](models.md) (`dcn_v2`, `dcn`, `deepfm`, `dlrm`, `wide_deep`),
    [`hugectr`](migrating.md#hugectr-model-files), or your own [`module:Class`](models.md#your-own-model).
    """
    embedding_dim: int = Field(default=32, gt=0, le=1024)
    """The length of each vector."""
    hidden: tuple[PositiveInt, ...] = Field(default=(64,), min_length=1)
    """The MLP's layers; in DLRM, the top MLP's. From 500,000 training rows the default is `[256, 128]`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """After each of those layers."""
    cross_layers: PositiveInt = 1
    """DCN and DCNv2. From 500,000 training rows the default is 2."""
    cross_rank: PositiveInt | None = 32
    """DCNv2: the rank of each cross matrix, or `null` for full."""
    structure: Literal["parallel", "stacked"] = "stacked"
    """DCNv2: whether the MLP follows the cross layers, or lies beside them."""
    bottom: tuple[PositiveInt, ...] | None = None
    """The bottom MLP's layers, before a last one of `embedding_dim`. If unset, DLRM has `[64]` and DCNv2 no
    bottom.
    """
    linear: bool | None = None
    """DCNv2 and DeepFM: a linear term over dense values and ids. If unset, they have one."""
    pairs: bool | None = None
    """DCNv2: the MLP also takes the dot product of every pair of vectors. If unset, as `linear`, up to 100
    sparse features.
    """

    file: Text | None = None
    """`hugectr`: the JSON model file, relative to the config."""
    inputs: SparseInputs = Field(default_factory=dict)
    """`hugectr`: the [columns](migrating.md#columns) of each sparse input, where the slots do not decide."""
    options: dict[Text, JsonValue] = Field(default_factory=dict)
    """Your own module: keywords for its constructor."""
    resolved: Resolved | None = None  # not for users to write

    @property
    def is_custom(self) -> bool:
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
        if self.options and not self.is_custom:
            raise ValueError('options go with a model of your own, as in type: "my_models:Net"')
        return self
