"""Estimating how many rows some files hold, so that a progress bar can show the time that is left."""

from collections.abc import Mapping, Sequence
from operator import methodcaller

import pyarrow.parquet as pq

from ctrflow.data.sources.data_file import DataFile
from ctrflow.threads import in_threads

SAMPLE_BYTES = 4 << 20
MIN_BYTES = 16 << 20  # fewer are read before a progress bar would appear


def file_sizes(files: Sequence[DataFile]) -> dict[DataFile, int]:
    """Returns each file's bytes, or 1 if they are unknown, as for a part of a table."""
    return {
        file: size or 1 for file, size in zip(files, in_threads(methodcaller("size"), files), strict=True)
    }


class RowEstimate:
    """The expected rows of files that are being read: their bytes, times the rows per byte of the first."""

    def __init__(self, sizes: Mapping[DataFile, int]) -> None:
        self._sizes, self._bytes = sizes, sum(sizes.values())
        self._begun: set[DataFile] = set()
        self._rows = self._begun_bytes = 0
        self._rows_per_byte: float | None = None
        self._is_sampled = False

    def add(self, file: DataFile, rows: int) -> int | None:
        """Counts a batch of this file, and returns the estimate for all files, or None if there is none."""
        if not self._begun:
            self._rows_per_byte = _rows_per_byte(file, self._sizes[file]) if self._bytes > MIN_BYTES else None
            self._is_sampled = self._rows_per_byte is not None
        elif file not in self._begun and not self._is_sampled:  # the files before this one are taken as read
            self._rows_per_byte = self._rows / self._begun_bytes
        self._begun_bytes += self._sizes[file] * (file not in self._begun)
        self._begun.add(file)
        self._rows += rows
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
