"""What all operators that give ids have in common."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.records import Record

PADDING, NULL, FIRST = 0, 1, 2  # as in NVTabular. A coder gives ids from FIRST on


class Coding(NamedTuple):
    """Neither function is given a null."""

    many: Callable[[pa.Array], np.ndarray]
    one: Callable[[Any], int]
    null: int = NULL


class Coder(Record):
    @property
    def rows(self) -> int:
        """Of its table: one more than its largest id."""
        raise NotImplementedError

    @property
    def unknown(self) -> slice:
        """The ids that stand for values which training did not keep."""
        return slice(0)

    def load(self, stem: Path) -> Coding:
        """`stem` names its files, if it has any."""
        raise NotImplementedError
