"""The config file's sections and their defaults. Their docstrings become docs/configuration.md."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ctrflow.config.data import DataConfig, Duration, Names, Text
from ctrflow.config.features import FeaturesConfig
from ctrflow.config.model import HUGECTR, ModelConfig
from ctrflow.config.operations import (
    RETRIES,
    CleanConfig,
    MonitorConfig,
    NotifyConfig,
    RetrainConfig,
    ScheduleConfig,
    ScoreConfig,
)
from ctrflow.config.promotion import PromotionConfig
from ctrflow.config.train import TrainConfig
from ctrflow.config.tuning import TuneConfig
from ctrflow.errors import quote
from ctrflow.records import Settings

MAX_SLICED_COLUMNS = 20
MIN_IMPORTANCE_ROWS = 200
MAX_NAME_BYTES = 240  # file systems allow 255, and `name@challenger` is tried as a path too

TableType = Literal["fp32", "fp16", "int8"]
CacheMode = Literal["auto", "measure", "on", "off"]  # of a model that is being loaded


class CacheConfig(Settings):
    """Explained in [Cache](cache.md)."""

    enabled: bool | None = None
    """Unset or `auto`, a feature's partial sums are read where that is measured to be faster."""
    budget: float = Field(default=1.0, ge=0, le=100)
    """The most sums, as a share of the table's rows."""

    @field_validator("enabled", mode="wrap")
    @classmethod
    def _or_auto(cls, enabled: Any, read: Callable[[Any], bool | None]) -> bool | None:
        try:
            return None if enabled == "auto" else read(enabled)
        except ValueError:
            raise ValueError("use auto, true or false") from None


class EvaluationConfig(Settings):
    """Explained in [Evaluation](evaluation.md)."""

    user: Text | None = None
    """The id column for AUC per user, by which the gate also resamples."""
    slices: Names = ()
    """Up to 20 columns to break the metrics down by."""
    importance: bool = True
    """Whether to measure permutation importance."""
    importance_rows: int | None = Field(default=None, ge=MIN_IMPORTANCE_ROWS, le=1_000_000)
    """The validation rows that it samples. If unset, up to 10,000, by the rows' width."""

    @field_validator("slices")
    @classmethod
    def _few_and_different(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(different := tuple(dict.fromkeys(names))) > MAX_SLICED_COLUMNS:
            raise ValueError(f"list at most {MAX_SLICED_COLUMNS} columns")
        return different

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, [self.user]), *self.slices]))


class ServingConfig(Settings):
    tables: TableType = "fp32"
    """The type of the bundle's [tables](serving.md#smaller-tables)."""


class Config(Settings):
    name: str
    """Of the registered model and the MLflow experiment: up to 100 letters, digits, `_`, `-` and `.`."""
    data: DataConfig
    features: FeaturesConfig = FeaturesConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    cache: CacheConfig = CacheConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    promotion: PromotionConfig = PromotionConfig()
    serving: ServingConfig = ServingConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    retrain: RetrainConfig = RetrainConfig()
    monitor: MonitorConfig = MonitorConfig()
    tune: TuneConfig = TuneConfig()
    score: ScoreConfig = ScoreConfig()
    clean: CleanConfig = CleanConfig()
    notify: NotifyConfig = NotifyConfig()
    retries: tuple[Duration, ...] = Field(default=RETRIES, max_length=100)
    """The pause before each new try after an [outage](operations.md#faults)."""

    @field_validator("name")
    @classmethod
    def _plain(cls, name: str) -> str:
        if len(name) <= 100 and (size := len(name.encode(errors="replace"))) > MAX_NAME_BYTES:
            raise ValueError(
                f"it takes {size} bytes in UTF-8, and the limit is {MAX_NAME_BYTES}, since it names a "
                "folder. Use a shorter one"
            )
        if not is_model_name(name):
            raise ValueError(
                "use up to 100 letters, digits, '_', '-' and '.', starting with a letter or digit"
            )
        return name

    @field_validator("model")
    @classmethod
    def _options_suit_the_model(cls, model: ModelConfig) -> ModelConfig:
        model.check_options()
        return model

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        features = self.features
        for label in self.data.labels:
            if label in (*features.names, self.data.time):
                raise ValueError(f"the label {quote(label)} cannot also be a feature or the time")
        if not features.names and self.data.format != "nvtabular":
            raise ValueError("features: list at least one column under dense, categorical or multi_hot")
        if self.model.type == HUGECTR and (features.vectors or len(self.data.labels) > 1):
            raise ValueError(
                "a HugeCTR model file has one label and no vector columns. Use a built-in model for those"
            )
        return self

    @model_validator(mode="after")
    def _operations_fit(self) -> Self:
        if self.schedule.score and not (self.score.path and self.score.output):
            raise ValueError("schedule.score needs score.path and score.output")
        return self

    @model_validator(mode="after")
    def _weight_and_groups_fit(self) -> Self:
        data, features, user = self.data, self.features, self.evaluation.user
        if data.weight in (*data.labels, *filter(None, [data.time]), *features.names):
            raise ValueError(
                f"the weight {quote(data.weight)} cannot also be the label, the time or a feature. "
                "Weights often give the label away; if these do not, copy the column under another name"
            )
        for name in [*self.evaluation.names, *(self.promotion.slices or ())]:
            if name in data.labels and name in self.evaluation.names:
                raise ValueError(f"evaluation: the label {quote(name)} would give groups of one class each")
            if name in features.vectors:
                raise ValueError(f"rows cannot be grouped by {quote(name)}, since it holds vectors")
        if user and user not in features.categorical and user in (data.time, data.weight, *features.names):
            raise ValueError(f"evaluation.user: {quote(user)} must be categorical, or have no other role")
        return self


def is_model_name(name: str) -> bool:
    """Names go into references such as `name@alias`, into file names and into MLflow's search filters."""
    return len(name) <= 100 and name[:1].isalnum() and all(c.isalnum() or c in "_-." for c in name)
