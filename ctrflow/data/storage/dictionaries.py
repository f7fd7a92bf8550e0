"""Dictionary-encoded Arrow arrays. Logs repeat their ids, so work is done once for each distinct value."""

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.gathering import filled
from ctrflow.jit import jit


def encode(cells: pa.Array) -> pa.DictionaryArray:
    """Returns the cells with int32 indices, and with a dictionary of only the values that occur."""
    if not pa.types.is_dictionary(cells.type):
        return cells.dictionary_encode()
    if cells.dictionary.null_count:
        return cells.dictionary_decode().dictionary_encode()
    if cells.indices.type != pa.int32():
        cells = pa.DictionaryArray.from_arrays(cells.indices.cast(pa.int32()), cells.dictionary)
    indices, size = cells.indices, len(cells.dictionary)
    if size > 8 * len(cells):  # as when a few rows are taken from a large side table
        renumbered = indices.dictionary_encode()
        return pa.DictionaryArray.from_arrays(
            renumbered.indices, cells.dictionary.take(renumbered.dictionary)
        )
    moved, used = _renumber(positions(cells).view(np.uint32), size)
    if len(used) == size:
        return cells
    valid = cells.is_valid().buffers()[1] if cells.null_count else None
    indices = pa.Array.from_buffers(pa.int32(), len(cells), [valid, pa.py_buffer(moved)])
    return pa.DictionaryArray.from_arrays(indices, cells.dictionary.take(used), safe=False)


@jit(nogil=True, boundscheck=True)
def _renumber(places: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Renumbers indices into a dictionary of `size` values, so that they skip its unused values.

    Returns the new indices, which are empty if every value is used, and the old index of each used value.
    """
    ranks, used, count = np.zeros(size + 1, np.int32), np.empty(size + 1, np.int32), 0
    for row in range(len(places)):
        ranks[places[row]] = 1
    for place in range(size):
        used[count] = place
        ranks[place], count = count, count + ranks[place]
    ranks[size] = 0
    moved = np.empty(len(places) if count < size else 0, np.int32)
    for row in range(len(moved)):
        moved[row] = ranks[places[row]]
    return moved, used[:count]


def positions(cells: pa.DictionaryArray) -> np.ndarray:
    """Returns each cell's index in the dictionary. A null gets the index after the dictionary's end."""
    if cells.type.index_type == pa.int32() and not cells.null_count:
        return np.asarray(cells.indices)
    return filled(cells, np.int32, len(cells.dictionary))


def counts(cells: pa.DictionaryArray) -> np.ndarray:
    """Returns how often each entry of the dictionary occurs."""
    return tally(positions(cells), len(cells.dictionary) + 1)[:-1]


def tally(places: np.ndarray, size: int) -> np.ndarray:
    """Returns [size] int64: how often each of the `places` occurs. `np.bincount` would hold the GIL."""
    add_counts(found := np.zeros(size, np.int64), places)
    return found


def add_counts(counts: np.ndarray, places: np.ndarray) -> None:
    """Adds 1 to the int64 `counts` at each of the integer `places`."""
    _add_counts(counts, places.view(f"u{places.itemsize}"))


@jit(nogil=True, boundscheck=True)
def _add_counts(counts: np.ndarray, places: np.ndarray) -> None:
    for row in range(len(places)):
        counts[places[row]] += 1


def whole(column: pa.ChunkedArray) -> pa.Array:
    """Returns a chunked column as a single array."""
    return column.chunk(0) if column.num_chunks == 1 else column.unify_dictionaries().combine_chunks()


def compact(table: pa.Table) -> pa.Table:
    """Returns the table as one chunk, whose dictionaries hold only the values that its rows use."""

    def compacted(cells: pa.Array) -> pa.Array:
        if pa.types.is_list(cells.type):
            offsets = cells.offsets.to_numpy()
            return pa.ListArray.from_arrays(offsets - offsets[0], encode(cells.flatten()))
        return encode(cells) if pa.types.is_dictionary(cells.type) else cells

    # Each chunk first, so that joining them has fewer values to hash.
    columns = (list(map(compacted, column.chunks or [whole(column)])) for column in table.columns)
    return pa.table([whole(pa.chunked_array(chunks)) for chunks in columns], table.column_names)
