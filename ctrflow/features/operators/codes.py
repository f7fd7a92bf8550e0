"""Ids for a column that is already encoded as whole numbers from 0."""

from pathlib import Path
from typing import Literal

from ctrflow.features.devices.base import Device
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.operators.coder import FIRST, Coder, Coding


class Codes(Coder):
    """A coder for the codes from 0 to `size - 1`. The column's reader has already checked that range.

    A code's id is FIRST plus the code, since the user's code 0 may be an ordinary value, while row 0 of a
    table is always zero.
    """

    kind: Literal["codes"] = "codes"
    size: int

    @property
    def rows(self) -> int:
        return FIRST + self.size

    def load(self, stem: Path, device: Device = CPU) -> Coding:
        return Coding(lambda values: FIRST + device.integers(values))
