"""The request log's format version, which the server writes and the monitor checks."""

import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.data.sources.data_file import DataFile
from ctrflow.errors import InputError, refuse_newer_format

KEY, FORMAT = b"ctrflow.request_log", 1


def with_format(table: pa.Table) -> pa.Table:
    """Returns the table with the format version in its metadata, ready to be written to the log."""
    return table.replace_schema_metadata({KEY: str(FORMAT)})


def check_format(file: DataFile) -> None:
    """Raises an InputError if a log file's format version is damaged, or newer than this release reads.

    A file without a version counts as format 1, since tools that merge or convert files drop the metadata.
    """
    with file.seekable() as opened:
        try:
            found = (pq.read_schema(opened).metadata or {}).get(KEY, b"1")
        except pa.ArrowInvalid:  # the file is not Parquet, and reading its rows reports any fault
            return
    if not found.isdigit():
        raise InputError(f"{file} is damaged: its format is not a number. Delete it.")
    refuse_newer_format(file, int(found), FORMAT)
