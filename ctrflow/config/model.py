"""The config's `model` section."""

from typing import Literal

from pydantic import Field, PositiveInt, field_validator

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


class ModelConfig(Settings):
    type: str = "dcn_v2"
    embedding_dim: int = Field(default=16, gt=0, le=1024)
    hidden: tuple[PositiveInt, ...] = Field(default=(256, 128), min_length=1)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    cross_layers: PositiveInt = 2
    cross_rank: PositiveInt | None = None
    structure: Literal["parallel", "stacked"] = "stacked"
    bottom: tuple[PositiveInt, ...] | None = None
    linear: bool | None = None

    @field_validator("type")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in ARCHITECTURES:
            raise ValueError(f"there is no model {quote(name)}. {suggest(name, ARCHITECTURES)}")
        return name
