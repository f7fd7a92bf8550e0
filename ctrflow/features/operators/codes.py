"""Ids of a column that is already encoded as whole numbers from 0. Reading it has checked their range."""

from pathlib import Path
from typing import Literal

import pyarrow as pa

from ctrflow.features.operators.coder import FIRST, Coder, Coding


class Codes(Coder):
    """Shifted, since a team's code 0 may be a value like any other, while our row 0 is always zero."""

    kind: Literal["codes"] = "codes"
    size: int

    @property
    def rows(self) -> int:
        return FIRST + self.size

    def load(self, stem: Path) -> Coding:
        return Coding(lambda values: FIRST + values.cast(pa.int32()).to_numpy())
