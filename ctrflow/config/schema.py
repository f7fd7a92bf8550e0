"""The config file's sections and their defaults. docs/configuration.md explains every key."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from ctrflow.config.data import DataConfig, Text
from ctrflow.config.features import FeaturesConfig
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
    bottom: tuple[PositiveInt, ...] = (64,)

    @field_validator("type")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in ARCHITECTURES:
            raise ValueError(f"there is no model {quote(name)}. {suggest(name, ARCHITECTURES)}")
        return name


class TrainConfig(Settings):
    epochs: PositiveInt = 20
    patience: PositiveInt = 6
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat = 0.001
    embedding_optimizer: Literal["rowwise_adagrad", "sgd"] = "rowwise_adagrad"
    embedding_learning_rate: PositiveFloat | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    processes: Literal[1] = 1


class CacheConfig(Settings):
    enabled: bool = True
    budget: float = Field(default=1.0, ge=0, le=100)


class PromotionConfig(Settings):
    margin: float | None = Field(default=None, ge=0)
    min_rows: PositiveInt = 50
    on_schema_change: Literal["stop", "warn"] = "stop"


class ScheduleConfig(Settings):
    cron: Text


class Config(Settings):
    name: str
    data: DataConfig
    features: FeaturesConfig = FeaturesConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    cache: CacheConfig = CacheConfig()
    promotion: PromotionConfig = PromotionConfig()
    schedule: ScheduleConfig | None = None

    @field_validator("name")
    @classmethod
    def _plain(cls, name: str) -> str:
        if not is_model_name(name):
            raise ValueError(
                "use up to 100 letters, digits, '_', '-' and '.', starting with a letter or digit"
            )
        return name

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        if self.data.label in (*self.features.names, self.data.time):
            raise ValueError(f"the label {quote(self.data.label)} cannot also be a feature or the time")
        features = self.features
        if not features.names and self.data.format != "nvtabular":
            raise ValueError("features: list at least one column under dense, categorical or multi_hot")
        if self.model.type == "dlrm" and not features.dense and len(features.names) == 1:
            raise ValueError("dlrm works on pairs of features. List a second column, or pick another model")
        return self


def is_model_name(name: str) -> bool:
    """Names go into references such as `name@alias`, into file names and into MLflow's search filters."""
    return len(name) <= 100 and name[:1].isalnum() and all(c.isalnum() or c in "_-." for c in name)
