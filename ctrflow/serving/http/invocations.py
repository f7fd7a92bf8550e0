"""The bodies of MLflow's POST /invocations."""

import csv
import io
from typing import Any

from pydantic_core import to_json

from ctrflow.bundle.format.signature import SCORE
from ctrflow.bundle.ranking import TOP_K
from ctrflow.errors import InputError
from ctrflow.features.encoder.selecting import RecordColumns
from ctrflow.serving.http.bodies import read_json
from ctrflow.serving.http.json_tables import has_many_rows, read_table
from ctrflow.serving.protocol.limits import Refusal, check_rows, check_values
from ctrflow.serving.protocol.parameters import read_top_k
from ctrflow.serving.protocol.requests import DecodedRequest, ScoredRequest

FORMS = ("dataframe_records", "dataframe_split", "inputs", "instances")


def decode_invocation(body: bytes, content_type: str | None = None) -> DecodedRequest:
    """Read the rows of a body in CSV, or in one of MLflow's JSON `FORMS`.

    An unknown content type is read as JSON, since curl labels whatever it sends as a form.
    """
    kind = (content_type or "").lower()
    if kind.startswith("text/csv"):
        return DecodedRequest(_csv(body))
    if kind.startswith("application/vnd.apache.parquet"):
        raise Refusal(415, "Parquet is not read here. Send application/json or text/csv.")
    return (has_many_rows(body) and decode_table(body)) or decode_json(body)


def decode_json(body: bytes) -> DecodedRequest:
    """Read any JSON body into Python values."""
    request = read_json(body, "dataframe_records")
    if len(forms := request.keys() & FORMS) != 1:
        raise InputError(f"The body needs exactly one of {', '.join(FORMS)}.")
    given = request[form := forms.pop()]
    if not isinstance(params := request.get("params") or {}, dict) or request.keys() & {TOP_K, "parameters"}:
        raise InputError(f'Give parameters as an object under "params", such as "params": {{"{TOP_K}": 10}}.')
    top_k = read_top_k(params, [TOP_K])
    if form == "dataframe_split":
        return DecodedRequest(_split(given), top_k=top_k)
    rows = given if form == "inputs" and isinstance(given, dict) else _rows(given, form)
    return DecodedRequest(rows, top_k=top_k)


def decode_table(body: bytes) -> DecodedRequest | None:
    """Read a JSON body whose rows are a plain table, with no Python object for each value.

    Returns None for any other body. All but the later rows still goes through `decode_json`, so that the
    column names, the parameters and the errors have one source.
    """
    if not (table := read_table(body)):
        return None
    request = decode_json(table.first_row_body)
    is_records = isinstance(request.rows, list)
    names = request.rows[0] if is_records else request.rows
    if len(names) != len(table.columns):  # the records have a key twice
        return None
    columns = zip(names, table.columns, strict=True)
    return request._replace(rows=RecordColumns(columns) if is_records else dict(columns))


def encode_predictions(scored: ScoredRequest) -> bytes:
    """Return the response's JSON, as MLflow's own server writes it.

    Every other output has a key beside it.
    """
    return to_json(
        {"predictions" if name == SCORE else name: own.tolist() for name, own in scored.scores.items()}
    )


def _split(split: object) -> dict[str, list[Any]]:
    if not isinstance(split, dict) or not isinstance(names := split.get("columns"), list):
        raise InputError('dataframe_split needs "columns", a list of names, and "data", a list of rows.')
    if not set(map(type, names)) <= {str}:
        raise InputError("dataframe_split.columns must hold only names, as text.")
    return _columns(names, split.get("data"), "dataframe_split.columns", "dataframe_split.data")


def _csv(body: bytes) -> dict[str, list[Any]]:
    """Read CSV into columns of text. No value becomes a number here, so the id "007" keeps its zeros."""
    check_values(body.count(b",") + max(body.count(b"\n"), body.count(b"\r")), "The body")
    text = body.decode("utf-8-sig", "surrogateescape")  # bad text is left for the column's own error
    reader = csv.reader(io.StringIO(text.rstrip("\r\n"), newline=""), strict=True)
    try:
        return _columns(next(reader, []), list(reader), "The header", "The body")
    except csv.Error as error:
        raise InputError(f"The body is not CSV, in line {reader.line_num}: {error}.") from None


def _columns(names: list[str], data: object, header: str, where: str) -> dict[str, list[Any]]:
    if len(set(names)) < len(names):
        raise InputError(f"{header} names a column more than once.")
    rows = _rows(data, where)
    for number, row in enumerate(rows, 1):
        if type(row) is not list or len(row) != len(names):
            raise InputError(f"{where}, row {number}: give a list of {len(names)} values.")
    return dict(zip(names, map(list, zip(*rows, strict=True) if rows else [()] * len(names)), strict=True))


def _rows(rows: object, where: str) -> list[Any]:
    if not isinstance(rows, list):
        raise InputError(f"{where} must be a list of rows.")
    check_rows(len(rows), where)
    return rows
