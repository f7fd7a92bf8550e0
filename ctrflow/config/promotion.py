"""The config's `promotion` section. docs/gate.md gives the reasons for the defaults."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator

from ctrflow.config.data import Text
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
    approval: Literal["auto", "manual"] = "auto"
    margin: Margin = "0.5%"
    min_rows: PositiveInt = 50
    min_clicks: PositiveInt = 5
    min_users: int = Field(default=10, ge=2, le=100)  # they are counted by their blocks
    min_auc: float = Field(default=0.55, ge=0.5, lt=1)
    calibration_margin: float = Field(default=0.1, ge=0)
    max_click_rate_change: float = Field(default=2.0, gt=1)
    slices: tuple[Text, ...] | None = None
    slice_margin: Margin = "2%"
    parity_tolerance: float | None = Field(default=None, ge=0)
    latency_ratio: PositiveFloat = 3.0
    latency_floor_ms: float = Field(default=5.0, ge=0)
    max_latency_ms: PositiveFloat | None = None
    on_schema_change: Literal["stop", "warn"] = "stop"

    @field_validator("slices", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names
