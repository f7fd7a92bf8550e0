"""What an operator may ask of a device, beyond the array operations that NumPy and torch share.

Each device has its own form of three things. On a CPU they are NumPy and Arrow arrays.

| Name | Holds |
|---|---|
| `Array` | Numbers |
| `Texts` | Texts without nulls. It has `len` and `take` |
| `Cells` | A checked column: an Array of floats in which NaN is null, or ids, which have `len` and `take` |
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.keyed_table import KeyedTable

T = TypeVar("T")
Array: TypeAlias = Any
Texts: TypeAlias = Any
Cells: TypeAlias = Any


class Values(NamedTuple):
    """The checked values of one column, or of one sparse feature, as a flat array."""

    cells: Cells
    offsets: Array | None = None  # for bags, [rows + 1] int64: where each row's ids start in `cells`


class Counter(Protocol):
    """Counts how often each of the numbers from 0 to some size occurs."""

    def add(self, places: Array) -> None:
        """Counts these integers. One thread at a time may call this."""

    def result(self) -> np.ndarray:
        """Returns the [size] int64 counts."""


class Device(Protocol):
    """A CPU or a GPU."""

    name: str  # for the log
    xp: Any  # the module `numpy` or `torch`

    def batches(self, partitions: Sequence[Path]) -> Iterator[Sequence[Path]]:
        """Yields the partitions in order, in the groups that the device takes at once."""

    def load(self, tables: Sequence[pa.Table], keys: Collection[str]) -> Mapping[str, Values]:
        """Returns these columns of a batch's checked rows, from its tables, which may be narrowed."""

    def array(self, values: np.ndarray) -> Array:
        """Returns a host array on the device."""

    def numpy(self, values: Array) -> np.ndarray:
        """Returns an array of the device on the host."""

    def cast(self, values: Array, kind: str) -> Array:
        """Returns the values in the type of this name, such as int32."""

    def arange(self, size: int) -> Array:
        """Returns the int64 numbers below `size`."""

    def full(self, size: int, value: int) -> Array:
        """Returns `size` int32 of this value."""

    def take(self, values: Array, places: Array) -> Array:
        """Returns the values at these indices."""

    def repeat(self, values: Array, counts: Array) -> Array:
        """Returns each value as many times over as its count says."""

    def entries(self, cells: Cells) -> tuple[Texts | Array, Array]:
        """Returns values that are not null, and [cells] int32: each cell's index among them, or their count.

        A coder then works on those values alone. A value may be among them more than once.
        """

    def join(self, columns: Sequence[Cells], separator: str) -> Cells:
        """Returns the ids of each row as one id, with `separator` between them. A null counts as empty."""

    def hashes(self, texts: Texts) -> Array:
        """Returns each text's hash, as `ctrflow.data.storage.hashing` defines it."""

    def integers(self, texts: Texts) -> Array:
        """Returns the numbers that texts of decimal digits spell."""

    def sort_order(self, numbers: Array, texts: Texts) -> Array:
        """Returns the indices that sort distinct texts by their `numbers`, and ties by their UTF-8 bytes."""

    def finder(self, table: KeyedTable) -> Callable[[Texts], Array]:
        """Returns a function that does what `table.find` does."""

    def lookup(self, values: np.ndarray) -> Callable[[Array], Array]:
        """Returns a function that gives the `values` at some indices."""

    def counter(self, size: int) -> Counter:
        """Returns a new counter of the numbers below `size`."""

    def lower(self, lowest: Array, places: Array, values: Array) -> None:
        """Lowers the int32 `lowest` at each of `places` to the entry of `values`, where that is less."""

    def count_numbers(self, values: Array, labels: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Returns the arguments of `Histogram.add` that count these values, as float32, by their labels."""
