"""The body of MLflow's POST /invocations."""

import json
from typing import Any

from ctrflow.errors import InputError

MAX_ROWS = 100_000


def parse_rows(body: bytes) -> list[Any]:
    """Records, from `dataframe_records` or `dataframe_split`."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not JSON: {error}.") from None
    forms = request.keys() & {"dataframe_records", "dataframe_split"} if isinstance(request, dict) else set()
    if len(forms) != 1:
        raise InputError('The body needs exactly one of "dataframe_records" and "dataframe_split".')
    if "dataframe_records" in forms:
        return _rows(request["dataframe_records"], "dataframe_records")

    split = request["dataframe_split"]
    columns = split.get("columns") if isinstance(split, dict) else None
    if not isinstance(columns, list) or not all(isinstance(name, str) for name in columns):
        raise InputError('dataframe_split needs "columns", a list of names, and "data", a list of rows.')
    if len(set(columns)) < len(columns):
        raise InputError("dataframe_split.columns names a column more than once.")
    rows = _rows(split.get("data"), "dataframe_split.data")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(columns):
            raise InputError(f"dataframe_split.data, row {number}: give a list of {len(columns)} values.")
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _rows(rows: object, name: str) -> list[Any]:
    if not isinstance(rows, list):
        raise InputError(f"{name} must be a list of rows.")
    if len(rows) > MAX_ROWS:
        raise InputError(
            f"{name} has {len(rows):,} rows, and the limit is {MAX_ROWS:,}. Send several requests."
        )
    return rows
