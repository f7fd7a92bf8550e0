"""The config file's sections and their defaults. docs/configuration.md explains every key."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from ctrflow.config.data import DataConfig, Text
from ctrflow.config.features import FeaturesConfig
from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.errors import quote
from ctrflow.records import Settings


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
