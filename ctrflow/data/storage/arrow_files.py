"""Tables as uncompressed Arrow files, which are read by memory-mapping them."""

from pathlib import Path

import pyarrow as pa

from ctrflow.data.storage.dictionaries import whole


def write_table(table: pa.Table, path: Path) -> None:
    """Writes a table as a file of one batch."""
    batch = pa.record_batch([whole(column) for column in table.columns], schema=table.schema)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)


def read_table(path: Path) -> pa.Table:
    """Memory-maps a file, which must not be overwritten while the table is in use."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()
