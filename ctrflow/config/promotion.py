"""The config's `promotion` section. docs/gate.md gives the reasons for the defaults."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from ctrflow.config.data import Names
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


# The defaults are shares, since rare clicks make log losses so small that a fixed margin would pass anything.
Margin = Annotated[float | str, BeforeValidator(_margin)]


def in_log_loss(margin: Margin, champion_loss: float) -> float:
    return float(margin.removesuffix("%")) / 100 * champion_loss if isinstance(margin, str) else margin


class PromotionConfig(Settings):
    """[The gate](gate.md) explains these, and gives the error rates of the defaults."""

    approval: Literal["auto", "manual"] = "auto"
    """With `manual`, a version that passes [waits at the `challenger` alias](promotion.md#manual-approval).
    """
    margin: Margin = "0.5%"
    """How far the bound on the challenger's log loss may exceed the champion's: a share of the champion's, or
    a log loss such as `0.002`.
    """
    min_rows: PositiveInt = 50
    """With fewer to judge on, the verdict is inconclusive."""
    min_clicks: PositiveInt = 5
    """The same for clicks, and for non-clicks."""
    min_users: int = Field(default=10, ge=2, le=100)  # they are counted by their blocks
    """The same for `evaluation.user`."""
    min_auc: float = Field(default=0.55, ge=0.5, lt=1)
    """The least AUC of any champion."""
    calibration_margin: float = Field(default=0.1, ge=0)
    """How much further off than the champion the predicted clicks may be."""
    max_click_rate_change: float = Field(default=1.5, gt=1)
    """The factor by which the click rate may differ from that of the champion's data. Past it, the labels are
    not trusted until the change has lasted.
    """
    slices: Names | None = None
    """The columns whose slices are checked: features, or columns under `evaluation`. If unset,
    `evaluation.slices`.
    """
    slice_margin: Margin = "2%"
    """As `margin`, for one slice."""
    parity_tolerance: float | None = Field(default=None, ge=0)
    """The largest difference between two ways of computing a score. If unset, as in export: 1e-5 to 1e-3."""
    latency_ratio: PositiveFloat = 3.0
    """How many times the champion's latency is allowed."""
    latency_floor_ms: float = Field(default=5.0, ge=0)
    """The latency that is always allowed."""
    max_latency_ms: PositiveFloat | None = None
    """A limit for a request of one record."""
    on_schema_change: Literal["stop", "warn"] = "stop"
    """What [broken or changed data](data.md#the-profile-and-the-schema-check) does to a run."""
