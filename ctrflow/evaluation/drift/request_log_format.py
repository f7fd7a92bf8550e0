"""The request log's format version, which the server writes and the monitor checks."""

import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.data.sources.data_file import DataFile
from ctrflow.errors import InputError, refuse_newer_format

KEY, FORMAT = b"ctrflow.request_log", 1


def with_format(table: pa.Table) -> pa.Table:
    return table.replace_schema_metadata({KEY: str(FORMAT)})


def check_format(file: DataFile) -> None:
    """A file without one is read as the first, since tools that merge or convert files drop the key."""
    with file.seekable() as opened:
        try:
            found = (pq.read_schema(opened).metadata or {}).get(KEY, b"1")
        except pa.ArrowInvalid:  # the reader of its rows says what is wrong with it, if anything is
            return
    if not found.isdigit():
        raise InputError(f"{file} is damaged: its format is not a number. Delete it.")
    refuse_newer_format(file, int(found), FORMAT)
