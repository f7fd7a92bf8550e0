"""Reading the server's request log as training data.

Its files differ from other logs in two ways. A row that a challenger scored in shadow repeats a row of
another file. And a file has only the columns that callers sent in its own minute.
"""

import pyarrow.compute as pc

from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.values.checking import CheckedRows
from ctrflow.data.values.columns import Column

PREFIX = "ctrflow_"  # of the log's own columns
ID, ROLE = (Column(name=PREFIX + name, role="group", nulls=()) for name in ("request_id", "role"))


def is_request_log(file: RawFile) -> bool:
    """Returns whether the server wrote these rows. The columns tell, since conversions drop metadata."""
    return ID.name in file.names and ROLE.name in file.names


def without_shadows(rows: CheckedRows) -> CheckedRows:
    """Returns the rows whose scores were sent to the caller. `rows` must have the column ROLE."""
    is_sent = pc.not_equal(rows.table[ROLE.key].cast("string"), "shadow").fill_null(True).to_numpy()
    return rows if is_sent.all() else CheckedRows(rows.table.filter(is_sent), rows.numbers[is_sent])
