"""Ids of a time by its hour (0 to 23) or its weekday (Monday is 0), in a time zone."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from ctrflow.config.features import CalendarPart
from ctrflow.features.operators.coder import FIRST, Coder, Coding

_QUARTER_HOUR = 900  # zones and their changes keep to these
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_RANGE = (-62e9, 253e9)  # of Python's dates, in seconds, with room for any zone


class Calendar(Coder):
    kind: Literal["calendar"] = "calendar"
    part: CalendarPart
    zone: str

    @property
    def rows(self) -> int:
        return FIRST + (24 if self.part == "hour" else 7)

    def load(self, stem: Path) -> Coding:
        zone = ZoneInfo(self.zone)

        def one(seconds: float) -> int:
            start = min(max(seconds // _QUARTER_HOUR * _QUARTER_HOUR, _RANGE[0]), _RANGE[1])
            moment = (_EPOCH + timedelta(seconds=start)).astimezone(zone)
            return FIRST + (moment.hour if self.part == "hour" else moment.weekday())

        def many(seconds: pa.Array) -> np.ndarray:
            quarters, places = np.unique(seconds.to_numpy() // _QUARTER_HOUR, return_inverse=True)
            return np.array([one(quarter * _QUARTER_HOUR) for quarter in quarters.tolist()], np.int32)[places]

        return Coding(many)
