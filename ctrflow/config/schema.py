"""The top level of the config, and its smaller sections.

In all of this package's sections, the docstrings of classes and keys become docs/reference/configuration.md.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ctrflow.config.data import DataConfig
from ctrflow.config.features import FeaturesConfig
from ctrflow.config.model import HUGECTR, ModelConfig
from ctrflow.config.operations import (
    RETRIES,
    AbTestConfig,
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
from ctrflow.config.values import Duration, Names, Text
from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

MAX_SLICED_COLUMNS = 20
MAX_BLEND_WEIGHT = 10**9
MIN_IMPORTANCE_ROWS = 200
MAX_NAME_BYTES = 240  # file systems allow 255, and `name@challenger` is tried as a path too
STORE_SCHEMES = ("redis://", "rediss://", "valkey://", "valkeys://")

TableType = Literal["fp32", "fp16", "int8"]
CacheMode = Literal["auto", "measure", "on", "off"]  # whether a model that is being loaded reads partial sums


class CacheConfig(Settings):
    """These keys set up the caches of partial sums, which speed up the pooling of bags. [Cache](cache.md)
    explains them.
    """

    enabled: bool | None = None
    """Whether a served model reads cached partial sums for its multi-hot features. If unset or `auto`, it
    reads a feature's sums where that was measured to be faster. If false, no cache is built.
    """
    budget: float = Field(default=1.0, ge=0, le=100)
    """The most partial sums to store for an embedding table, as a multiple of that table's number of rows."""
    gpu_percents: tuple[Annotated[float, Field(gt=0, le=100)], ...] = ()
    """The values of `--gpu-percent` with which the model will be served. For each, the pipeline fits [one
    more set of clusters](cache.md#fitting-for-the-gpus-share), which saves reads from host memory. Serving on
    a CPU is not affected.
    """

    @field_validator("enabled", mode="wrap")
    @classmethod
    def _or_auto(cls, enabled: Any, read: Callable[[Any], bool | None]) -> bool | None:
        try:
            return None if enabled == "auto" else read(enabled)
        except ValueError:
            raise ValueError("use auto, true or false") from None

    @field_validator("gpu_percents")
    @classmethod
    def _ascending(cls, percents: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(percents)))

    @model_validator(mode="after")
    def _percents_need_a_cache(self) -> Self:
        if self.gpu_percents and (self.enabled is False or not self.budget):
            other = "enabled: false" if self.enabled is False else "budget: 0"
            raise ValueError(f"gpu_percents has no effect beside {other}. Remove one of them")
        return self


class EvaluationConfig(Settings):
    """These keys add to the metrics that every run reports. [Evaluation](evaluation.md) explains them."""

    user: Text | None = None
    """The column that identifies a user, for the AUC per user. The gate then resamples whole users. If unset,
    there is no AUC per user, and the gate resamples rows.
    """
    group: Text | None = None
    """The column that identifies the rows which are ranked together, such as a request. Runs report the
    [ranking metrics](ranking.md#metrics) within its values, and the gate compares them. If unset, it is
    `user`.
    """
    slices: Names = ()
    """Up to 20 columns by whose values the test metrics are broken down. If unset, there are no slices."""
    importance: bool = True
    """Whether to measure the permutation importance of each input column."""
    importance_rows: int | None = Field(default=None, ge=MIN_IMPORTANCE_ROWS, le=1_000_000)
    """The number of validation rows on which importance is measured. If unset, it is up to 10,000, and fewer
    for wide rows.
    """

    @field_validator("slices")
    @classmethod
    def _few_and_different(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(different := tuple(dict.fromkeys(names))) > MAX_SLICED_COLUMNS:
            raise ValueError(f"list at most {MAX_SLICED_COLUMNS} columns")
        return different

    @property
    def ranked_by(self) -> str | None:
        """The name of the column within whose values rankings are measured, if there is one."""
        return self.group or self.user

    @property
    def names(self) -> list[str]:
        """The names of the user column, the group column and the sliced columns, each once."""
        return list(dict.fromkeys([*filter(None, [self.user, self.group]), *self.slices]))


class ServingConfig(Settings):
    """This section says how the served model is stored, what it ranks by, and where it keeps events."""

    tables: TableType = "fp32"
    """The number type of the bundle's embedding tables. `fp16` and `int8` give [smaller
    tables](serving.md#smaller-tables).
    """
    blend: dict[Text, float] = Field(default_factory=dict)
    """Maps labels to weights. The weighted sum of their scores is the output `blend`, by which [`top_k`
    ranks](ranking.md#blending-the-tasks). If unset, the main label's score ranks.
    """
    store: Text | None = None
    """The URL of the Valkey or Redis server that is the [store of events](live.md#the-store), such as
    `redis://host:6379`. If unset, the store is a file under `CTRFLOW_HOME`.
    """

    @field_validator("store")
    @classmethod
    def _is_valkey(cls, url: str | None) -> str | None:
        if url and not url.startswith(STORE_SCHEMES):
            raise ValueError("give a URL such as redis://host:6379, or leave this out for the embedded store")
        return url


class Config(Settings):
    """A config describes one pipeline. Beside these keys, it has the sections that follow."""

    name: str
    """The name of the registered model and of the MLflow experiment: up to 100 letters, digits, `_`, `-` and
    `.`.
    """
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
    ab_test: AbTestConfig = AbTestConfig()
    tune: TuneConfig = TuneConfig()
    score: ScoreConfig = ScoreConfig()
    clean: CleanConfig = CleanConfig()
    notify: NotifyConfig = NotifyConfig()
    retries: tuple[Duration, ...] = Field(default=RETRIES, max_length=100)
    """The pauses before each new try of a run after an [outage](operations.md#faults). An empty list means
    that the run is not tried again.
    """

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
        if not (features.names or features.live) and self.data.format != "nvtabular":
            raise ValueError("features: list at least one column under dense, categorical or multi_hot")
        if self.model.type == HUGECTR and (
            features.vectors or features.sequences or len(self.data.labels) > 1
        ):
            raise ValueError(
                "a HugeCTR model file has one label and no vector columns or sequences. "
                "Use a built-in model for those"
            )
        return self

    @model_validator(mode="after")
    def _live_features_fit(self) -> Self:
        data, live = self.data, self.features.live
        if not live:
            return self
        if not data.time:
            raise ValueError("features.live needs data.time, by which the log is replayed")
        if self.model.type == HUGECTR:
            raise ValueError("a HugeCTR model file has no live features. Use a built-in model for those")
        for name in live.names:
            if name in (*data.labels, data.time, data.weight):
                raise ValueError(
                    f"features.live cannot be keyed by {quote(name)}, "
                    "which is a label, the time or the weight"
                )
        for name, history in live.histories.items():
            if history.where and history.where not in data.labels:
                raise ValueError(
                    f"features.live.histories.{name}.where: {quote(history.where)} is no label. "
                    f"{suggest(history.where, data.labels)}"
                )
        return self

    @model_validator(mode="after")
    def _operations_fit(self) -> Self:
        if self.schedule.score and not (self.score.path and self.score.output):
            raise ValueError("schedule.score needs score.path and score.output")
        if self.ab_test.promote and not self.monitor.labels:
            raise ValueError("ab_test.promote needs monitor.request_log and monitor.labels")
        return self

    @model_validator(mode="after")
    def _weight_and_groups_fit(self) -> Self:
        data, features = self.data, self.features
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
        for key, group in (("user", self.evaluation.user), ("group", self.evaluation.group)):
            if (
                group
                and group not in features.categorical
                and group in (data.time, data.weight, *features.names)
            ):
                raise ValueError(
                    f"evaluation.{key}: {quote(group)} must be categorical, or have no other role"
                )
        return self

    @model_validator(mode="after")
    def _ranking_fits(self) -> Self:
        labels, blend = self.data.labels, self.serving.blend
        for name in (name for name in blend if name not in labels):
            raise ValueError(f"serving.blend: {quote(name)} is no label. {suggest(name, labels)}")
        if blend and not (any(blend.values()) and max(map(abs, blend.values())) <= MAX_BLEND_WEIGHT):
            raise ValueError(
                f"serving.blend: give weights of up to {MAX_BLEND_WEIGHT:,}, and one that is not 0"
            )
        for join in (join for join in self.data.join if join.key in self.features.served_as):
            raise ValueError(
                f"{quote(join.key)} has serve_as, so requests lack it, and it cannot be a join's key"
            )
        return self


def is_model_name(name: str) -> bool:
    """Whether a name is safe in references such as `name@alias`, in file names and in MLflow's filters."""
    return len(name) <= 100 and name[:1].isalnum() and all(c.isalnum() or c in "_-." for c in name)
