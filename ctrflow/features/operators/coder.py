"""The base class of coders, which are the operators that turn values into ids."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ctrflow.features.devices.base import Array, Cells, Device, Texts
from ctrflow.features.devices.cpu import CPU
from ctrflow.records import Record

# The reserved ids, as in NVTabular. PADDING's embedding is zero, and values get the ids from FIRST on.
PADDING, NULL, FIRST = 0, 1, 2


class Coding(NamedTuple):
    """A coder that is loaded and ready to apply, as `Coder.load` returns it."""

    many: Callable[[Texts | Array], Array]  # gives the ids of texts, or of float64 numbers, without nulls
    null: int = NULL  # the id of a null
    arrays: tuple[np.ndarray, ...] = ()  # the hash table or the edges, for the compiled encoder

    def of_numbers(self, values: np.ndarray) -> np.ndarray:
        """Returns the [rows] ids of float64 values, in which a null is NaN."""
        ids, known = np.full(len(values), self.null), values == values
        ids[known] = self.many(values[known])
        return ids

    def of_cells(self, cells: Cells, device: Device = CPU) -> Array:
        """Returns the int32 id of each cell. The coder is applied to `Device.entries`, and never to null."""
        values, places = device.entries(cells)
        ids = device.xp.concatenate([device.cast(self.many(values), "int32"), device.full(1, self.null)])
        return device.take(ids, places)


class Coder(Record):
    """The stored settings and fitted state of one way to turn values into ids."""

    @property
    def rows(self) -> int:
        """How many rows the embedding table needs, which is one more than the largest id."""
        raise NotImplementedError

    @property
    def unknown(self) -> slice:
        """The range of ids that stand for values which training did not keep. Most coders have none."""
        return slice(0)

    def design(self) -> Self:
        """Returns the coder without what fitting has learnt, and without options a retrain may change."""
        return self

    def load(self, stem: Path, device: Device = CPU) -> Coding:
        """Returns the coder ready to apply on a device.

        `stem` is the path of its files without a suffix, if it has any.
        """
        raise NotImplementedError
