"""Reading ORC files."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyarrow import orc

from ctrflow.data.readers.columnar import flat_names, top_names
from ctrflow.data.sources.data_file import DataFile


class OrcTables:
    """An ORC file, read a stripe at a time."""

    def __init__(self, file: DataFile) -> None:
        self._file = file

    def names(self) -> list[str]:
        with self._file.seekable() as source:
            return flat_names(orc.ORCFile(source).schema)

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        with self._file.seekable() as source:
            reader = orc.ORCFile(source)
            for stripe in range(reader.nstripes):
                yield pa.table(reader.read_stripe(stripe, top_names(reader.schema, names)))
