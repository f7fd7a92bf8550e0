"""What all operators that give ids have in common."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from ctrflow.records import Record

PADDING, NULL, FIRST = 0, 1, 2  # as in NVTabular. A coder gives ids from FIRST on


class Coding(NamedTuple):
    many: Callable[[pa.Array], np.ndarray]  # it is given no null
    null: int = NULL
    arrays: tuple[np.ndarray, ...] = ()  # that the compiled encoder reads

    def of_numbers(self, values: np.ndarray) -> np.ndarray:
        """Nulls are NaN."""
        ids, known = np.full(len(values), self.null), values == values
        ids[known] = self.many(pa.array(values[known]))
        return ids


class Coder(Record):
    @property
    def rows(self) -> int:
        """Of its table: one more than its largest id."""
        raise NotImplementedError

    @property
    def unknown(self) -> slice:
        """The ids that stand for values which training did not keep."""
        return slice(0)

    def design(self) -> Self:
        """The coder without what fitting has learnt, and without the options that a retrain may change."""
        return self

    def load(self, stem: Path) -> Coding:
        """`stem` names its files, if it has any."""
        raise NotImplementedError
