"""The CPU as a `Device`, with NumPy, Arrow and compiled loops. Its batch is one partition."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.dictionaries import add_counts, positions, whole
from ctrflow.data.storage.gathering import filled
from ctrflow.data.storage.hashing import hash_all
from ctrflow.data.storage.keyed_table import KeyedTable
from ctrflow.features.devices.base import Cells, Values
from ctrflow.jit import jit


class HostCounter:
    """A `Counter` in host memory."""

    def __init__(self, size: int) -> None:
        self._counts = np.zeros(size, np.int64)

    def add(self, places: np.ndarray) -> None:
        add_counts(self._counts, places)

    def result(self) -> np.ndarray:
        return self._counts


class Cpu:
    """Implements `Device`. Ids are Arrow's dictionary arrays."""

    name = "the CPU"
    xp: Any = np

    def __reduce__(self) -> str:
        return "CPU"  # a Dask worker uses its own

    def batches(self, partitions: Sequence[Path]) -> Iterator[Sequence[Path]]:
        return ([path] for path in partitions)

    def load(self, tables: Sequence[pa.Table], keys: Collection[str]) -> Mapping[str, Values]:
        [table] = tables
        return {key: host_values(table[key]) for key in keys}

    def array(self, values: np.ndarray) -> np.ndarray:
        return values

    numpy = array

    def cast(self, values: np.ndarray, kind: str) -> np.ndarray:
        return values.astype(kind, copy=False)

    def arange(self, size: int) -> np.ndarray:
        return np.arange(size)

    def full(self, size: int, value: int) -> np.ndarray:
        return np.full(size, value, np.int32)

    def take(self, values: np.ndarray, places: np.ndarray) -> np.ndarray:
        return np.asarray(values.take(places))

    def repeat(self, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return values.repeat(counts)

    def entries(self, cells: Cells) -> tuple[pa.Array | np.ndarray, np.ndarray]:
        if not isinstance(cells, np.ndarray):
            return cells.dictionary, positions(cells)
        distinct = pa.array(cells, from_pandas=True).dictionary_encode()  # from_pandas makes NaN null
        return np.asarray(distinct.dictionary), positions(distinct)

    def join(self, columns: Sequence[pa.Array], separator: str) -> pa.Array:
        texts = [column.dictionary_decode() for column in columns]
        return pc.binary_join_element_wise(*texts, separator, null_handling="replace").dictionary_encode()

    def hashes(self, texts: pa.Array) -> np.ndarray:
        return hash_all(texts)

    def integers(self, texts: pa.Array) -> np.ndarray:
        return np.asarray(texts.cast(pa.int32()))

    def sort_order(self, numbers: np.ndarray, texts: pa.Array) -> np.ndarray:
        keys = pa.table({"number": numbers, "text": texts})
        return np.asarray(pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]))

    def finder(self, table: KeyedTable) -> Callable[[pa.Array], np.ndarray]:
        return table.find

    def lookup(self, values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return np.asarray(values).take

    def counter(self, size: int) -> HostCounter:
        return HostCounter(size)

    def lower(self, lowest: np.ndarray, places: np.ndarray, values: np.ndarray) -> None:
        _lower(lowest, places, values)

    def count_numbers(self, values: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, None]:
        return values.astype(np.float32), labels, None


CPU = Cpu()


@jit(nogil=True)
def _lower(lowest: np.ndarray, places: np.ndarray, values: np.ndarray) -> None:
    """`np.minimum.at` would hold the GIL."""
    for at, place in enumerate(places):
        lowest[place] = min(lowest[place], values[at])


def host_values(column: pa.ChunkedArray) -> Values:
    """Returns a checked column of numbers, ids or bags in the CPU's form."""
    cells = whole(column)
    if pa.types.is_list(cells.type):
        offsets = cells.offsets.to_numpy().astype(np.int64)
        return Values(cells.flatten(), offsets - offsets[0])
    return Values(cells) if pa.types.is_dictionary(cells.type) else Values(filled(cells, np.float64))
