"""Ids by hashing, which needs no vocabulary."""

from pathlib import Path
from typing import Literal

from ctrflow.features.devices.base import Device
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.operators.coder import FIRST, Coder, Coding


class Hashing(Coder):
    """A coder that spreads values over `buckets` ids by their hash. Different values may share an id."""

    kind: Literal["hashing"] = "hashing"
    buckets: int

    @property
    def rows(self) -> int:
        return FIRST + self.buckets

    def load(self, stem: Path, device: Device = CPU) -> Coding:
        return Coding(lambda values: FIRST + device.hashes(values) % self.buckets)
