"""The config's `promotion` section."""

from typing import Literal

from pydantic import Field, PositiveInt

from ctrflow.records import Settings


class PromotionConfig(Settings):
    margin: float | None = Field(default=None, ge=0)
    min_rows: PositiveInt = 50
    on_schema_change: Literal["stop", "warn"] = "stop"
