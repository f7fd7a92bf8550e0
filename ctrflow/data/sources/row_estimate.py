"""Estimating how many rows some files hold, so that a progress bar can show the time that is left."""

from collections.abc import Sequence
from operator import methodcaller

import pyarrow.parquet as pq

from ctrflow.data.sources.data_file import DataFile
from ctrflow.threads import in_threads

SAMPLE_BYTES = 4 << 20
MIN_BYTES = 16 << 20  # fewer are read before a progress bar would appear


class RowEstimate:
    """The expected rows of files that are read in order: their bytes, times the rows per byte so far."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        sizes = in_threads(methodcaller("size"), files)
        self._sizes = {file: size or 1 for file, size in zip(files, sizes, strict=True)}  # tables give none
        self._bytes = sum(self._sizes.values())
        self._current: DataFile | None = None
        self._rows = self._finished_bytes = 0
        self._rows_per_byte: float | None = None

    def add(self, file: DataFile, rows: int) -> int | None:
        """Counts a batch of this file, and returns the estimate for all files, or None if there is none."""
        if self._current is None:
            self._rows_per_byte = _rows_per_byte(file, self._sizes[file]) if self._bytes > MIN_BYTES else None
        elif file != self._current:
            self._finished_bytes += self._sizes[self._current]
            self._rows_per_byte = self._rows / self._finished_bytes
        self._current, self._rows = file, self._rows + rows
        return max(round(self._rows_per_byte * self._bytes), self._rows) if self._rows_per_byte else None


def _rows_per_byte(file: DataFile, size: int) -> float | None:
    """Returns the rate of a Parquet file or a text file. Other formats show theirs once they are read."""
    if file.size() is None:
        return None
    start, stored = file.start(SAMPLE_BYTES)
    if start.startswith(b"PAR1"):
        with file.seekable() as source:
            return int(pq.read_metadata(source).num_rows) / size
    return None if b"\0" in start else start.count(b"\n") / stored
