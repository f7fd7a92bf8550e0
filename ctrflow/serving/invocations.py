"""The bodies of MLflow's POST /invocations."""

from typing import Any

from pydantic_core import to_json

from ctrflow.errors import InputError
from ctrflow.serving.bodies import read_json
from ctrflow.serving.calls import Answer, Asked
from ctrflow.serving.limits import check_rows

FORMS = ("dataframe_records", "dataframe_split", "inputs", "instances")


def decode_invocation(body: bytes) -> Asked:
    request = read_json(body)
    if len(forms := request.keys() & FORMS) != 1:
        raise InputError(f"The body needs exactly one of {', '.join(FORMS)}.")
    given = request[form := forms.pop()]
    if form == "dataframe_split":
        return Asked(_split(given))
    return Asked(given if form == "inputs" and isinstance(given, dict) else _rows(given, form))


def encode_predictions(answer: Answer) -> bytes:
    return to_json({"predictions": answer.scores.tolist()})


def _split(split: object) -> dict[str, list[Any]]:
    if not isinstance(split, dict) or not isinstance(names := split.get("columns"), list):
        raise InputError('dataframe_split needs "columns", a list of names, and "data", a list of rows.')
    if not set(map(type, names)) <= {str}:
        raise InputError("dataframe_split.columns must hold only names, as text.")
    if len(set(names)) < len(names):
        raise InputError("dataframe_split.columns names a column more than once.")
    rows = _rows(split.get("data"), "dataframe_split.data")
    for number, row in enumerate(rows, 1):
        if type(row) is not list or len(row) != len(names):
            raise InputError(f"dataframe_split.data, row {number}: give a list of {len(names)} values.")
    return dict(zip(names, map(list, zip(*rows, strict=True) if rows else [()] * len(names)), strict=True))


def _rows(rows: object, where: str) -> list[Any]:
    if not isinstance(rows, list):
        raise InputError(f"{where} must be a list of rows.")
    check_rows(len(rows), where)
    return rows
