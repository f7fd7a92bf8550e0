"""Reading Parquet files.

A file's footer does not say how large its rows are once they are decoded: a dictionary holds a long text once
for any number of rows. So a row group that is small as it is stored is read with its texts left in
dictionaries, and then cut by their decoded size. Any other is read a few rows at a time.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.data.readers.columnar import MAX_BATCH_BYTES, MAX_BATCH_VALUES, batch_rows, flat_names
from ctrflow.data.readers.pieces import Piece
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.storage.sizes import row_bytes

MAX_DICTIONARY_BYTES = 128 << 20  # of a row group's stored text, all of which may end up in its dictionaries
# For reading a few rows at a time. Steps stay short, since the next rows may be far longer than the last.
FIRST_STEP_ROWS, MAX_STEP_ROWS, STEP_BYTES = 8, 4096, 4 << 20
_MAX_FIXED_BYTES = 64  # of a value of fixed length, which Arrow never keeps in a dictionary


class ParquetTables:
    """A Parquet file, read a part of a row group at a time."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self.groups: range | None = None  # if this is set, only these row groups are read

    def names(self) -> list[str]:
        with self._file.seekable() as source:
            return flat_names(pq.read_schema(source))

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        with self._file.seekable() as source:
            yield from _tables(source, names, self.groups)

    def pieces(self, size: int) -> list[Piece]:
        """Returns pieces of whole row groups, of about `size` stored bytes."""
        with self._file.seekable() as source:
            footer, count = pq.read_metadata(source), round(source.size() / size)
        before = np.cumsum([0, *(footer.row_group(group).num_rows for group in range(footer.num_row_groups))])
        firsts = np.unique(np.searchsorted(before, np.arange(count) * before[-1] / count)).tolist()
        spans = starmap(range, pairwise([*firsts, footer.num_row_groups]))
        return [Piece(span, int(before[span.start])) for span in spans if span]


def _tables(source: Any, names: Sequence[str], groups: range | None) -> Iterator[pa.Table]:
    footer, wanted = pq.read_metadata(source), set(names)
    leaves = {
        number: leaf
        for number, leaf in enumerate(map(footer.schema.column, range(footer.num_columns)))
        if _is_part_of(leaf.path, wanted)
    }
    texts = [leaf.path for leaf in leaves.values() if leaf.physical_type == "BYTE_ARRAY"]
    options = {"metadata": footer, "buffer_size": 1 << 20, "pre_buffer": False}
    options["coerce_int96_timestamp_unit"] = "us"  # in nanoseconds, Spark's 9999-12-31 would wrap round
    plain = pq.ParquetFile(source, **options)
    with_dictionaries = pq.ParquetFile(source, read_dictionary=texts, **options)
    most_rows = batch_rows(len(leaves))
    for group in groups or range(footer.num_row_groups):
        yield from (
            map(pa.table, with_dictionaries.iter_batches(most_rows, [group], names))
            if _is_small(footer.row_group(group), leaves)
            else _read_in_steps(plain, group, names, most_rows)
        )


def _is_part_of(path: str, names: set[str]) -> bool:
    """Whether a path such as `user.tags.list.element` lies in one of these columns."""
    parts = path.split(".")
    return any(".".join(parts[: count + 1]) in names for count in range(len(parts)))


def _is_small(group: pq.RowGroupMetaData, leaves: dict[int, pq.ColumnSchema]) -> bool:
    """Whether the footer shows that these columns take little memory, if their texts stay in dictionaries."""
    text_bytes = list_items = 0
    for number, leaf in leaves.items():
        chunk = group.column(number)
        if leaf.physical_type == "BYTE_ARRAY":
            # Arrow makes no dictionary of the delta encodings.
            if any(name.startswith("DELTA") for name in chunk.encodings):
                return False
            text_bytes += chunk.total_uncompressed_size
        elif leaf.length > _MAX_FIXED_BYTES:
            return False
        list_items += chunk.num_values if leaf.max_repetition_level else 0
    return text_bytes <= MAX_DICTIONARY_BYTES and list_items <= MAX_BATCH_VALUES


def _read_in_steps(
    file: pq.ParquetFile, group: int, names: Sequence[str], most_rows: int
) -> Iterator[pa.Table]:
    """Yields a row group in batches. The size of each step's rows decides how many the next step reads."""
    steps: list[pa.Table] = []
    rows = size = 0
    for step in map(pa.table, file.iter_batches(FIRST_STEP_ROWS, [group], names)):
        step_bytes = int(row_bytes(step).sum())
        # Joining the steps copies them, so they may take only half of a batch's bytes.
        if steps and (rows + len(step) > most_rows or 2 * (size + step_bytes) > MAX_BATCH_BYTES):
            yield pa.concat_tables(steps).combine_chunks()
            steps, rows, size = [], 0, 0
        steps.append(step)
        rows, size = rows + len(step), size + step_bytes
        fitting = STEP_BYTES * len(step) // max(step_bytes, 1)
        file.reader.set_batch_size(max(min(fitting, 4 * len(step), MAX_STEP_ROWS, most_rows), 1))
    if steps:
        yield pa.concat_tables(steps).combine_chunks()
