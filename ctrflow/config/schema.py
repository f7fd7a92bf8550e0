"""Every key of the config file, with its default. docs/configuration.md explains them."""

import math
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from ctrflow.errors import quote, suggest
from ctrflow.records import Record

# By import path, so that a config is checked without waiting for torch.
ARCHITECTURES = {
    "dcn_v2": "ctrflow.models.dcn_v2:DCNv2",
    "dcn": "ctrflow.models.dcn:DCN",
    "deepfm": "ctrflow.models.deepfm:DeepFM",
    "dlrm": "ctrflow.models.dlrm:DLRM",
    "wide_deep": "ctrflow.models.wide_deep:WideDeep",
}

Text = Annotated[str, Field(min_length=1)]
Pooling = Literal["sum", "mean"]


class DataConfig(Record):
    path: Text
    label: Text
    time: Text | None = None
    split: tuple[PositiveFloat, ...] = (0.8, 0.1, 0.1)

    @field_validator("split")
    @classmethod
    def _three_shares(cls, split: tuple[float, ...]) -> tuple[float, ...]:
        if len(split) != 3 or not math.isclose(sum(split), 1, abs_tol=1e-6):
            raise ValueError("give three shares (train, validation, test) that add up to 1")
        return split


class DenseOptions(Record):
    log: bool = True
    fill: float | None = Field(default=None, ge=-1e38, le=1e38)


class CategoricalOptions(Record):
    min_count: PositiveInt = 2
    max_size: int = Field(default=10_000_000, gt=0, le=2**30)


class MultiHotOptions(CategoricalOptions):
    separator: Text = "|"
    pooling: Pooling = "mean"


class FeaturesConfig(Record):
    dense: dict[Text, DenseOptions] = Field(default_factory=dict)
    categorical: dict[Text, CategoricalOptions] = Field(default_factory=dict)
    multi_hot: dict[Text, MultiHotOptions] = Field(default_factory=dict)
    crosses: tuple[tuple[Text, ...], ...] = ()
    engine: Literal["nvtabular"] = "nvtabular"

    @property
    def names(self) -> list[str]:
        return [*self.dense, *self.categorical, *self.multi_hot]

    @field_validator("dense", "categorical", "multi_hot", mode="before")
    @classmethod
    def _list_or_mapping(cls, role: Any) -> Any:
        if role is None:
            return {}
        if isinstance(role, dict):
            return {name: {} if options is None else options for name, options in role.items()}
        if not isinstance(role, list) or any(isinstance(name, dict | list) for name in role):
            raise ValueError("give a list of columns, such as [a, b], or a mapping from column to options")
        _refuse_repeats(role)
        return {name: {} for name in role}

    @model_validator(mode="after")
    def _columns_fit_together(self) -> Self:
        if not self.names:
            raise ValueError("list at least one column under dense, categorical or multi_hot")
        _refuse_repeats(self.names)
        for cross in self.crosses:
            if len(set(cross)) < 2:
                raise ValueError("a cross needs two or more different columns")
            for name in cross:
                if name not in self.categorical:
                    hint = suggest(name, self.categorical)
                    raise ValueError(f"{quote(name)} is crossed, but not listed under categorical. {hint}")
        return self


class ModelConfig(Record):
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


class TrainConfig(Record):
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


class CacheConfig(Record):
    enabled: bool = True
    budget: float = Field(default=1.0, ge=0, le=100)


class PromotionConfig(Record):
    margin: float | None = Field(default=None, ge=0)
    min_rows: PositiveInt = 50


class ScheduleConfig(Record):
    cron: Text


class Config(Record):
    name: str
    data: DataConfig
    features: FeaturesConfig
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
        if self.model.type == "dlrm" and not features.dense and len(features.names) < 2:
            raise ValueError("dlrm works on pairs of features. List a second column, or pick another model")
        return self


def is_model_name(name: str) -> bool:
    """Names go into references such as `name@alias`, into file names and into MLflow's search filters."""
    return len(name) <= 100 and name[:1].isalnum() and all(c.isalnum() or c in "_-." for c in name)


def _refuse_repeats(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"column {quote(name)} is listed more than once")
