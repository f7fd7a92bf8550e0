"""The config's sections for running unattended. None of them changes what `ctrflow run` trains."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from ctrflow.config.features import known_zone
from ctrflow.config.location import Location
from ctrflow.config.values import Duration, Names, Text, listed
from ctrflow.records import Settings

# The events of `notify`.
Notice = Literal[
    "failure", "promotion", "approval", "rollback", "drift", "held", "stuck", "errors", "ab_test"
]
AbMetric = Literal["click_rate", "logloss"]
DEFAULT_ERROR_RATE = 0.01


def _block(name: str) -> str:
    if not re.fullmatch("[a-z0-9-]+/[a-z0-9-]+", name):
        raise ValueError("name a Prefect block by its type and its name, such as slack-webhook/ml-team")
    return name


Cron = Text  # a cron expression, which Prefect checks when the flows are deployed


class ScheduleConfig(Settings):
    """These keys schedule the flows under [`ctrflow up` and `ctrflow deploy`](operations.md). A schedule is a
    cron expression, such as `"0 3 * * *"`.
    """

    cron: Cron | None = None
    """The cron schedule for retraining the champion on new data. If unset, retrains are not scheduled."""
    train: Cron | None = None
    """The cron schedule for training from scratch on all the data. If unset, that is not scheduled."""
    monitor: Cron | None = None
    """The cron schedule for looking for drift. If unset, the monitor is not scheduled."""
    tune: Cron | None = None
    """The cron schedule for searching for better settings. If unset, the search is not scheduled."""
    score: Cron | None = None
    """The cron schedule for scoring `score.path` into `score.output`. If unset, scoring is not scheduled."""
    refresh_cache: Cron | None = None
    """The cron schedule for refitting the champion's partial-sum caches to recent traffic. If unset, that is
    not scheduled.
    """
    clean: Cron | None = None
    """The cron schedule for deleting old stages and versions. If unset, cleaning is not scheduled."""
    timezone: Annotated[Text, AfterValidator(known_zone)] = "UTC"
    """The time zone in which all the cron schedules are read, such as `Europe/Paris`."""

    def of(self, flow: str) -> str | None:
        """Returns the cron expression of the flow with this name, such as `refresh-cache`, if it has one."""
        return getattr(self, "cron" if flow == "retrain" else flow.replace("-", "_"), None)


class RetrainConfig(Settings):
    """These keys say how a retrain continues the champion. [Retraining](retraining.md) explains them."""

    epochs: PositiveInt = 3
    """The most passes that a retrain makes over the new rows. A lower `train.epochs` limits them too."""
    settle: Duration = Duration(seconds=3)
    """How long a file must be unchanged before a retrain reads it, so that a file that is still being written
    is left for later.
    """


class MonitorConfig(Settings):
    """These keys say what the monitor reads, and what counts as drift. [Monitoring](monitoring.md) explains
    them.
    """

    request_log: Text | None = None
    """The folder of the request log, which the monitor reads and the server of `ctrflow up` writes. If unset,
    the monitor reads the data files that are new to the champion.
    """
    log_percent: float = Field(default=100, gt=0, le=100)
    """The percentage of requests that the server of `ctrflow up` writes to `request_log`."""
    labels: Text | None = None
    """The file, folder, glob or URL of the labels of logged requests, with which the monitor measures AUC and
    [A/B tests](ab-tests.md). It needs `request_log`. If unset, neither is measured on logged requests.
    """
    rows: int = Field(default=50_000, ge=200, le=1_000_000)
    """The number of newest rows that the monitor compares with the champion's baseline."""
    ignore: Names = ()
    """The columns that the monitor does not check. Name `score`, or `score_LABEL` for a label after the
    first, to leave out the distribution of those scores.
    """
    distance: float = Field(default=0.1, gt=0, le=1)
    """The smallest change in a distribution that counts as drift, as the share of rows that would have to
    change (the total variation distance).
    """
    auc_drop: float = Field(default=0.02, gt=0, le=1)
    """The smallest fall in AUC, from the champion's AUC on its test rows, that counts as drift."""
    error_rate: float = Field(default=DEFAULT_ERROR_RATE, ge=0, le=1)
    """The share of the servers' requests that may fail before the monitor reports
    [errors](monitoring.md#errors).
    """
    traffic: Text | None = None
    """The local folder of the servers' [traffic history](status.md#the-traffic-history), as in their
    flag `--traffic`. If unset, it is `CTRFLOW_HOME/traffic`.
    """
    retrain: bool = True
    """Whether drift starts a retrain, under `ctrflow up` or after `ctrflow deploy`."""
    cool_down: Duration = Duration(seconds=6 * 3600)
    """The least time between two retrains that drift starts, and between two notifications of drift or of
    errors.
    """

    def traffic_folder(self, base: Path) -> Path | None:
        """Returns the folder that `traffic` names, for a config that lies in the folder `base`."""
        return base / Path(self.traffic).expanduser() if self.traffic else None

    @field_validator("traffic")
    @classmethod
    def _is_local(cls, folder: str | None) -> str | None:
        if folder and "://" in folder:
            raise ValueError("give a local folder, such as a volume that the servers share")
        return folder

    @model_validator(mode="after")
    def _labels_are_the_logs(self) -> Self:
        if self.labels and not self.request_log:
            raise ValueError("labels are joined to request_log, so set that too")
        return self


class AbTestConfig(Settings):
    """These keys say how the monitor judges a canary. [A/B tests](ab-tests.md) explains them."""

    metric: AbMetric = "click_rate"
    """The figure that decides which version has won. Choose `logloss` if the scores do not decide what users
    are shown.
    """
    promote: bool = False
    """Whether the monitor promotes a challenger that has won, if it has also passed the gate. It needs
    `monitor.labels`.
    """
    min_duration: Duration = Duration(seconds=7 * 86_400)
    """How long the test must have run before `promote` acts on a win. A week covers each weekday."""


class ScoreConfig(Location):
    """These keys give the defaults of [the score flow](scoring.md#to-parquet), which scores files into
    Parquet.
    """

    IS_OPTIONAL: ClassVar[bool] = True

    path: Text | None = None
    """The file, folder, glob, URL or Delta Lake table of the rows to score. If unset, and `iceberg` and `sql`
    are too, each run must name its data.
    """
    output: Text | None = None
    """The Parquet file or URL to write the scores to, in which `{date}` stands for today's date in UTC. If
    unset, each run of the flow must name its output.
    """
    keep: Names = ()
    """The input columns, such as ids, to copy into the output as text. If unset, none is copied."""
    device: Literal["cpu", "cuda"] = "cpu"
    """The device that runs the model. A GPU's scores differ from the CPU's in their last digits."""


class CleanConfig(Settings):
    """These keys say what [the clean flow](operations.md#clean) deletes."""

    after: Duration = Duration(seconds=7 * 86_400)
    """How long stages and downloads must be unused, and how old versions must be, before they are deleted."""
    versions: NonNegativeInt = 10
    """The number of newest versions that are kept whatever their age."""
    request_log: Duration | None = None
    """How long the files of a local request log are kept. If unset, they are never deleted."""


class NotifyConfig(Settings):
    """These keys say who is notified, and of what. [Notifications](operations.md#notifications) explains
    them.
    """

    blocks: Annotated[tuple[Annotated[str, AfterValidator(_block)], ...], BeforeValidator(listed)] = ()
    """The Prefect notification blocks to send to, each written as `type/name`, such as
    `slack-webhook/ml-team`. If unset, no notification is sent.
    """
    events: Annotated[tuple[Notice, ...], BeforeValidator(listed)] = (
        "failure",
        "promotion",
        "approval",
        "rollback",
        "held",
        "stuck",
        "errors",
        "ab_test",
    )
    """The events that are sent to the notification blocks."""


RETRIES = tuple(Duration(seconds=seconds) for seconds in (10, 60, 300))  # the default of `retries`
