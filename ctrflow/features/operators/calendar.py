"""Calendar features: the hour or the weekday of a time."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np

from ctrflow.config.features import CalendarPart
from ctrflow.features.devices.base import Array, Device
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.operators.coder import FIRST, Coder, Coding

_QUARTER_HOUR = 900  # in seconds. Zones' offsets, and the moments when they change, are multiples of this
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_RANGE = (-62e9, 253e9)  # the range of Python's dates in seconds since 1970, with a margin for any zone


class Calendar(Coder):
    """A coder for times, by the hour (0 to 23) or the weekday (Monday is 0) in the time zone `zone`."""

    kind: Literal["calendar"] = "calendar"
    part: CalendarPart
    zone: str

    @property
    def rows(self) -> int:
        return FIRST + (24 if self.part == "hour" else 7)

    def load(self, stem: Path, device: Device = CPU) -> Coding:
        zone = ZoneInfo(self.zone)

        def one(seconds: float) -> int:
            start = min(max(seconds // _QUARTER_HOUR * _QUARTER_HOUR, _RANGE[0]), _RANGE[1])
            moment = (_EPOCH + timedelta(seconds=start)).astimezone(zone)
            return FIRST + (moment.hour if self.part == "hour" else moment.weekday())

        def many(seconds: Array) -> Array:
            quarters, inverse = device.xp.unique(seconds // _QUARTER_HOUR, return_inverse=True)
            ids = [one(quarter * _QUARTER_HOUR) for quarter in quarters.tolist()]
            return device.array(np.array(ids, np.int32))[inverse]

        return Coding(many)
