"""Measuring the memory that rows take once they are decoded, by which batches and partitions are cut."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_ITEM_BYTES = 4  # for each item of a list, beside its text


def row_bytes(table: pa.Table) -> np.ndarray:
    """Returns the bytes of each row's texts and lists. Single numbers, of a fixed size, are left out."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        start = 0
        for cells in column.chunks:
            sizes[start : start + len(cells)] += cell_bytes(cells)
            start += len(cells)
    return sizes


def cell_bytes(cells: pa.Array) -> np.ndarray | int:
    """Returns each cell's bytes, or 0 for numbers. A dictionary's entry counts for each cell using it."""
    kind = cells.type
    if isinstance(cells, pa.ExtensionArray):
        return cell_bytes(cells.storage)
    if pa.types.is_dictionary(kind):
        entries = np.broadcast_to(cell_bytes(cells.dictionary), len(cells.dictionary))
        return np.asarray(pa.array(entries).take(cells.indices).fill_null(0))
    if kind in (pa.string_view(), pa.binary_view()):
        return cell_bytes(cells.cast(pa.large_binary()))
    if kind in _TEXTS or pa.types.is_fixed_size_binary(kind):
        return np.asarray(pc.binary_length(cells).fill_null(0))
    if pa.types.is_struct(kind):
        return sum(map(cell_bytes, cells.flatten()))
    if pa.types.is_nested(kind) and not pa.types.is_map(kind):
        lengths = np.asarray(pc.list_value_length(cells).fill_null(0), np.int64)
        sizes, is_filled = _ITEM_BYTES * lengths, lengths > 0
        if isinstance(items := cell_bytes(pc.list_flatten(cells)), np.ndarray):
            sizes[is_filled] += np.add.reduceat(
                items, (lengths.cumsum() - lengths)[is_filled], dtype=np.int64
            )
        return sizes
    return 0


def bytes_at_most(table: pa.Table) -> int:
    """Returns a quick upper limit on the sum of `row_bytes`, which looks up no cell in a dictionary."""
    return sum(_bytes_at_most(cells) for column in table.columns for cells in column.chunks)


def _bytes_at_most(cells: pa.Array) -> int:
    if isinstance(cells, pa.DictionaryArray):
        if (texts := cells.dictionary).type != pa.string() or not len(texts):
            return len(cells) * int(np.max(cell_bytes(texts), initial=0))
        offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
        return len(cells) * int((offsets[1:] - offsets[:-1]).max())
    return 0 if pa.types.is_primitive(cells.type) else int(np.sum(cell_bytes(cells)))


def slices(table: pa.Table, most_bytes: int) -> Iterator[pa.Table]:
    """Yields the table in pieces of at most `most_bytes`. A row that is larger is a piece by itself."""
    if len(table) and bytes_at_most(table) <= most_bytes:
        yield table
        return
    ends, start = row_bytes(table).cumsum(), 0
    while start < len(table):
        before = ends[start - 1] if start else 0
        stop = max(int(np.searchsorted(ends, before + most_bytes, "right")), start + 1)
        yield table[start:stop]
        start = stop
