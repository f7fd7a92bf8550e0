"""The config's sections for running unattended. None of them changes what `ctrflow run` trains."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from ctrflow.config.data import Duration, Text
from ctrflow.config.features import known_zone
from ctrflow.records import Settings

Notice = Literal["failure", "promotion", "approval", "rollback", "drift"]


def _listed(values: Any) -> Any:
    return () if values is None else [values] if isinstance(values, str) else values


def _block(name: str) -> str:
    if not re.fullmatch("[a-z0-9-]+/[a-z0-9-]+", name):
        raise ValueError("name a Prefect block by its type and its name, such as slack-webhook/ml-team")
    return name


Cron = Text  # Prefect checks it when it is deployed
Names = Annotated[tuple[Text, ...], BeforeValidator(_listed)]


class ScheduleConfig(Settings):
    cron: Cron | None = None  # of retrain. Each other key is the name of its flow
    train: Cron | None = None
    monitor: Cron | None = None
    tune: Cron | None = None
    score: Cron | None = None
    refresh_cache: Cron | None = None
    clean: Cron | None = None
    timezone: Annotated[Text, AfterValidator(known_zone)] = "UTC"

    def of(self, flow: str) -> str | None:
        return getattr(self, "cron" if flow == "retrain" else flow.replace("-", "_"), None)


class RetrainConfig(Settings):
    epochs: PositiveInt = 3
    settle: Duration = Duration(seconds=3)


class MonitorConfig(Settings):
    request_log: Text | None = None
    log_percent: float = Field(default=100, gt=0, le=100)
    labels: Text | None = None
    rows: int = Field(default=50_000, ge=200, le=1_000_000)
    ignore: Names = ()
    distance: float = Field(default=0.1, gt=0, le=1)
    auc_drop: float = Field(default=0.02, gt=0, le=1)
    retrain: bool = True
    cool_down: Duration = Duration(seconds=6 * 3600)

    @model_validator(mode="after")
    def _labels_are_the_logs(self) -> Self:
        if self.labels and not self.request_log:
            raise ValueError("labels are joined to request_log, so set that too")
        return self


class ScoreConfig(Settings):
    path: Text | None = None
    output: Text | None = None
    keep: Names = ()


class CleanConfig(Settings):
    after: Duration = Duration(seconds=7 * 86_400)
    versions: NonNegativeInt = 10
    request_log: Duration | None = None


class NotifyConfig(Settings):
    blocks: Annotated[tuple[Annotated[str, AfterValidator(_block)], ...], BeforeValidator(_listed)] = ()
    events: Annotated[tuple[Notice, ...], BeforeValidator(_listed)] = (
        "failure",
        "promotion",
        "approval",
        "rollback",
    )


RETRIES = tuple(Duration(seconds=seconds) for seconds in (10, 60, 300))
