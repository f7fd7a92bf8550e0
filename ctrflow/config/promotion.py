"""The config's `promotion` section. docs/benchmarks/reliability.md gives the error rates of the defaults."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from ctrflow.config.values import Names
from ctrflow.records import Settings


def _margin(value: Any) -> float | str:
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(
            "give a share of the champion's log loss, such as 0.5%, or a log loss, such as 0.002"
        )
    return text if text.endswith("%") else number


# A margin is a log loss, or a percentage such as "0.5%". The defaults are percentages, since rare clicks make
# log losses so small that a fixed margin would pass anything.
Margin = Annotated[float | str, BeforeValidator(_margin)]


def in_log_loss(margin: Margin, champion_loss: float) -> float:
    """Returns a margin as a log loss. A percentage is taken of the champion's log loss."""
    return float(margin.removesuffix("%")) / 100 * champion_loss if isinstance(margin, str) else margin


class PromotionConfig(Settings):
    """These keys are the thresholds of [the gate](gate.md). [Reliability](benchmarks/reliability.md#the-gate)
    gives the error rates of the defaults. With several labels, each label must pass them.
    """

    approval: Literal["auto", "manual"] = "auto"
    """Whether a version that passes the gate becomes the champion at once (`auto`), or [waits at the
    `challenger` alias](promotion.md#manual-approval) for a person (`manual`).
    """
    margin: Margin = "0.5%"
    """How much worse than the champion's the challenger's log loss may be, at its 95% upper bound. Give a
    percentage of the champion's log loss, or a log loss such as `0.002`.
    """
    min_rows: PositiveInt = 50
    """The fewest rows that the gate judges on. With fewer, the verdict is inconclusive."""
    min_clicks: PositiveInt = 5
    """The fewest clicks, and the fewest non-clicks, that the gate judges on. With fewer, the verdict is
    inconclusive.
    """
    min_users: int = Field(default=10, ge=2, le=100)  # the gate counts users by their blocks
    """The fewest users that the gate judges on, if `evaluation.user` is set. With fewer, the verdict is
    inconclusive.
    """
    min_auc: float = Field(default=0.55, ge=0.5, lt=1)
    """The lowest test AUC that a challenger may have. Below it, the challenger is rejected."""
    calibration_margin: float = Field(default=0.1, ge=0)
    """How much further than the champion's the challenger's ratio of predicted to observed clicks may be from
    1. A value of 0.1 allows a further factor of 1.1.
    """
    max_click_rate_change: float = Field(default=1.5, gt=1)
    """The factor by which the click rate may differ from that of the champion's data. Past that factor,
    versions are [held](gate.md#held-versions) until the change has lasted.
    """
    slices: Names | None = None
    """The columns in whose slices the gate compares the two models. Each must be a feature, or a column named
    under `evaluation`. If unset, the gate checks `evaluation.slices`.
    """
    slice_margin: Margin = "2%"
    """How much worse than the champion's the challenger's log loss may be shown to be in any one slice. Give
    a percentage of the champion's log loss in that slice, or a log loss.
    """
    group_margin: float = Field(default=0.005, ge=0, le=1)
    """How much lower than the champion's the challenger's AUC within groups may be shown to be, if
    `evaluation.group` or `evaluation.user` is set.
    """
    parity_tolerance: float | None = Field(default=None, ge=0)
    """The largest difference in a score that is allowed between the bundle and torch, and between requests
    and batches. If unset, the gate takes the export's tolerance, from 1e-5 to 1e-3.
    """
    latency_ratio: PositiveFloat = 3.0
    """The most that the challenger's latency may be, as a multiple of the champion's."""
    latency_floor_ms: float = Field(default=5.0, ge=0)
    """The latency, in milliseconds for one record, up to which `latency_ratio` is not applied. For a batch of
    256 records, the floor is ten times as high.
    """
    max_latency_ms: PositiveFloat | None = None
    """The longest time, in milliseconds, that the challenger may take to score one record. If unset, only
    `latency_ratio` limits the latency.
    """
    on_schema_change: Literal["stop", "warn"] = "stop"
    """Whether data that looks [broken, or unfit for the champion](reference/input.md#the-schema-check),
    stops the run before training (`stop`), or only causes a warning (`warn`).
    """
