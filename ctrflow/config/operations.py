"""The config's sections for running unattended. None of them changes what `ctrflow run` trains."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from ctrflow.config.data import Duration, Names, Text, listed
from ctrflow.config.features import known_zone
from ctrflow.records import Settings

Notice = Literal["failure", "promotion", "approval", "rollback", "drift", "held", "stuck"]


def _block(name: str) -> str:
    if not re.fullmatch("[a-z0-9-]+/[a-z0-9-]+", name):
        raise ValueError("name a Prefect block by its type and its name, such as slack-webhook/ml-team")
    return name


Cron = Text  # Prefect checks it when it is deployed


class ScheduleConfig(Settings):
    """Cron lines, for [`ctrflow up` and `deploy`](operations.md)."""

    cron: Cron | None = None
    """When to retrain."""
    train: Cron | None = None
    """When to train from scratch."""
    monitor: Cron | None = None
    """When to look for drift."""
    tune: Cron | None = None
    """When to search for better settings."""
    score: Cron | None = None
    """When to score `score.path`."""
    refresh_cache: Cron | None = None
    """When to refit the partial sums."""
    clean: Cron | None = None
    """When to delete what is old."""
    timezone: Annotated[Text, AfterValidator(known_zone)] = "UTC"
    """Of all those lines."""

    def of(self, flow: str) -> str | None:
        return getattr(self, "cron" if flow == "retrain" else flow.replace("-", "_"), None)


class RetrainConfig(Settings):
    """Explained in [Retraining](retraining.md)."""

    epochs: PositiveInt = 3
    """Over the new rows, and at most `train.epochs`."""
    settle: Duration = Duration(seconds=3)
    """How long a file must be unchanged before it is read."""


class MonitorConfig(Settings):
    """Explained in [Monitoring](monitoring.md)."""

    request_log: Text | None = None
    """Watch this folder, and not new data. `ctrflow up` logs requests there."""
    log_percent: float = Field(default=100, gt=0, le=100)
    """The share of requests that it logs."""
    labels: Text | None = None
    """Files of labels for logged requests."""
    rows: int = Field(default=50_000, ge=200, le=1_000_000)
    """The window."""
    ignore: Names = ()
    """Columns to leave out, or `score`."""
    distance: float = Field(default=0.1, gt=0, le=1)
    """The smallest change of a distribution that counts."""
    auc_drop: float = Field(default=0.02, gt=0, le=1)
    """The smallest loss of AUC that counts."""
    retrain: bool = True
    """Whether drift starts a retrain."""
    cool_down: Duration = Duration(seconds=6 * 3600)
    """The least time between two such retrains."""

    @model_validator(mode="after")
    def _labels_are_the_logs(self) -> Self:
        if self.labels and not self.request_log:
            raise ValueError("labels are joined to request_log, so set that too")
        return self


class ScoreConfig(Settings):
    """For [the score flow](scoring.md#to-parquet)."""

    path: Text | None = None
    """What it reads."""
    output: Text | None = None
    """The Parquet file or URL that it writes."""
    keep: Names = ()
    """Columns of ids to copy."""


class CleanConfig(Settings):
    """For [the clean flow](operations.md#clean)."""

    after: Duration = Duration(seconds=7 * 86_400)
    """The age of what may be deleted."""
    versions: NonNegativeInt = 10
    """How many of the newest versions stay anyway."""
    request_log: Duration | None = None
    """How long logged requests are kept; if unset, for good."""


class NotifyConfig(Settings):
    """Explained under [Notifications](operations.md#notifications)."""

    blocks: Annotated[tuple[Annotated[str, AfterValidator(_block)], ...], BeforeValidator(listed)] = ()
    """Prefect's notification blocks, each as `type/name`."""
    events: Annotated[tuple[Notice, ...], BeforeValidator(listed)] = (
        "failure",
        "promotion",
        "approval",
        "rollback",
        "held",
        "stuck",
    )
    """What they are told of."""


RETRIES = tuple(Duration(seconds=seconds) for seconds in (10, 60, 300))
