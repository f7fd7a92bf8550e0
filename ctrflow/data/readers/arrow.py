"""Reading Arrow's own two formats."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from ctrflow.data.readers.columnar import flat_names
from ctrflow.data.sources.data_file import DataFile


class ArrowTables:
    """An Arrow IPC stream, or an IPC file, which is also called Feather. It is read a batch at a time."""

    def __init__(self, file: DataFile, is_stream: bool) -> None:
        self._file, self._is_stream = file, is_stream

    def names(self) -> list[str]:
        with self._file.seekable() as source:
            return flat_names(self._open(source).schema)

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        with self._file.seekable() as source:
            reader = self._open(source)
            for batch in (
                reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches))
            ):
                batch.validate(full=True)  # Arrow trusts the offsets in its own format
                yield pa.table(batch)

    def _open(self, source: pa.NativeFile) -> pa.ipc.RecordBatchStreamReader | pa.ipc.RecordBatchFileReader:
        source.seek(0)
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(source)
