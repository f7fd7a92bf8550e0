"""The HTTP routes as an OpenAPI document, with the served model's columns.

The document is written out, since no framework parses the bodies for scores and their schemas change with
the champion. Having FastAPI generate it takes about as much code, for stand-in endpoints and models that
nothing else uses. A test validates the document against the OpenAPI specification.
"""

from datetime import UTC, datetime
from typing import Any

from ctrflow import __version__
from ctrflow.bundle.format.signature import SCORE
from ctrflow.bundle.ranking import INDICES, KEYS, TOP_K
from ctrflow.data.types import type_of
from ctrflow.data.types.bag import MAX_BAG_LENGTH
from ctrflow.data.types.base import WireType
from ctrflow.serving.http.events import IDEMPOTENCY_KEY
from ctrflow.serving.live.posted import EventReader
from ctrflow.serving.protocol.limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_ROWS, MAX_VALUES
from ctrflow.serving.protocol.metadata import wire_types
from ctrflow.serving.protocol.tensors import DATATYPES
from ctrflow.serving.runtime.loaded_models import LoadedModels
from ctrflow.serving.settings import ServerSettings

_TEXT = {"type": "string"}
_TOP_K = "Return only this many rows, best first. One row without a side table's key ranks all of its keys"
_PARAMETERS = {
    "type": "object",
    "properties": {TOP_K: {"type": "integer", "minimum": 1, "description": _TOP_K}},
}
_LIMITS = (
    f"A request holds at most {MAX_BODY_BYTES >> 20} MiB, {MAX_ROWS:,} rows, {MAX_VALUES:,} values, "
    f"{MAX_BAG_LENGTH:,} ids in a bag and {MAX_DEPTH} levels of nesting. Any value may be null. "
    "A column of one value is shared by all rows."
)
_ERRORS = {
    "400": "A bad request. The message names the field",
    "401": "The bearer token is missing or wrong",
    "403": "A server on loopback, without a token, was called with a foreign Host or Origin",
    "404": "No such model or version is being served",
    "413": "The body is too large",
    "415": "The body is Parquet, or is compressed with neither gzip nor deflate",
    "503": "The queue is full. Try again",
}
# The summaries of the GET routes that need no token, and then of those that do.
_PROBES = {
    "/health": "Whether the server is ready, and its versions",
    "/v2/health/live": "Whether the server runs",
    "/v2/health/ready": "Whether the server takes requests",
    "{model}/ready": "Whether the model takes requests",
}
_GUARDED = {
    "/version": "The version of ctrflow, as text",
    "/v2": "The server's name and extensions",
    "{model}": "The model's versions, inputs and outputs",
    "{model}/config": "The same, as Triton's model configuration",
    "/metrics": "Prometheus metrics",
}


def openapi_document(loaded: LoadedModels, settings: ServerSettings) -> dict[str, Any]:
    """Describe the routes in OpenAPI 3.1, with the champion's columns and an example that can be scored."""
    model = loaded.champion
    signature, base = model.bundle.signature, f"/v2/models/{model.name}"
    types = wire_types(signature.inputs)
    cells = {name: wire.schema for name, wire in (wire_types(signature.optional_inputs) | types).items()}
    scores = {"predictions" if name == SCORE else name: _list({"type": "number"}) for name in model.outputs}
    example = {name: cells[name]["examples"][0] for name in types}
    record = _object(cells, *types)
    split = _object({"columns": _list(_TEXT), "data": _list(_list({}))}, "columns", "data")
    forms = {
        "dataframe_records": _list(record),
        "dataframe_split": split,
        "inputs": _object({name: _list(cell) for name, cell in cells.items()}, *types),
        "instances": _list(record),
    }
    fields = {"name": _TEXT, "datatype": {"enum": list(DATATYPES)}, "shape": _list({"type": "integer"})}
    tensors = _list(_object({**fields, "data": _list({}), "parameters": _object({})}, *fields))
    infer = _scoring(
        "Score one tensor for each column, by the Open Inference Protocol",
        _object({"id": _TEXT, "parameters": _PARAMETERS, "inputs": tensors}, "inputs"),
        {"inputs": [_example_tensor(name, wire) for name, wire in types.items()]},
        _object({"model_name": _TEXT, "model_version": _TEXT, "id": _TEXT, "outputs": tensors}, "outputs"),
    )
    version = [{"name": "version", "in": "path", "required": True, "schema": _TEXT, "example": model.version}]
    paths: dict[str, Any] = {
        "/invocations": _scoring(
            "Score rows, in MLflow's format",
            {"oneOf": [_object({name: form, "params": _PARAMETERS}, name) for name, form in forms.items()]},
            {"dataframe_records": [example]},
            _object(scores | {INDICES: _list({"type": "integer"}), KEYS: _list(_TEXT)}, *scores),
        ),
        f"{base}/infer": infer,
        f"{base}/versions/{{version}}/infer": {**infer, "parameters": version},
    }
    paths["/invocations"]["post"]["requestBody"]["content"]["text/csv"] = {"schema": _TEXT}
    if loaded.event_reader:
        paths["/events"] = _events(loaded.event_reader)
    for path, summary in (_PROBES | _GUARDED).items():
        operation = {"summary": summary, "responses": {"200": {"description": summary}}}
        paths[path.replace("{model}", base)] = {
            "get": operation | ({"security": []} if path in _PROBES else {})
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": f"{model.name}, served by ctrflow", "version": __version__, "description": _LIMITS},
        "servers": [{"url": "."}],  # relative, so that it holds behind a proxy that adds a prefix
        "paths": paths,
        "components": {
            "schemas": {"Row": record},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if settings.token else [],
    }


def _events(reader: EventReader) -> dict[str, Any]:
    """The path item of POST /events. Its schema shows one of the forms that /invocations takes."""
    label = {"description": "A label, as in the log", "examples": [1]}
    cells = {
        column.name: label if column.role == "label" else type_of(column).wire_type(column).schema
        for column in (*reader.optional, *reader.required)
    }
    time = next(column.name for column in reader.required if column.role == "time")
    cells[time] = cells[time] | {"examples": [f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"]}
    records = _list(_object(cells, *dict.fromkeys(column.name for column in reader.required)))
    example = {
        "dataframe_records": [{column.name: cells[column.name]["examples"][0] for column in reader.required}]
    }
    # A viewer offers the first example, and a made-up event would count as if it were real.
    examples = {
        "none": {"summary": "No event, which only tries the route", "value": {"dataframe_records": []}},
        "one": {"summary": "One event, which is stored and counted if you send it", "value": example},
    }
    accepted = {"application/json": {"schema": _object({"accepted": {"type": "integer"}}, "accepted")}}
    errors = _ERRORS | {
        "404": "The model has no live features",
        "503": "The store is down or busy. Try again",
    }
    operation = {
        "summary": "Store log rows for the live features, in any body that /invocations takes",
        "parameters": [
            {
                "name": IDEMPOTENCY_KEY,
                "in": "header",
                "description": "A text that is unique to this body, which then counts once if it is resent",
                "schema": {"type": "string"},
            }
        ],
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": _object({"dataframe_records": records}), "examples": examples}
            },
        },
        "responses": {
            "200": {"description": "All the events are stored", "content": accepted},
            **{status: {"description": text} for status, text in errors.items()},
        },
    }
    return {"post": operation}


def _example_tensor(name: str, wire: WireType) -> dict[str, Any]:
    shape = [1, wire.width] if wire.width else [1]
    return {"name": name, "datatype": wire.datatype, "shape": shape, "data": wire.schema["examples"][:1]}


def _scoring(summary: str, request: dict[str, Any], example: object, response: object) -> dict[str, Any]:
    """The path item of a route for scores, from the JSON Schemas of its request and its response."""
    headers = {
        "X-Request-Id": "Names the request in the log",
        "X-Routing-Key": "Decides whether the canary gets the request",
    }
    success = {
        "description": "One score for each row, in order, or with top_k for the best rows",
        "headers": {name: {"schema": _TEXT} for name in ("X-Model-Version", "X-Request-Id")},
        "content": {"application/json": {"schema": response}},
    }
    operation = {
        "summary": summary,
        "parameters": [
            {"name": n, "in": "header", "description": d, "schema": _TEXT} for n, d in headers.items()
        ],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": request, "example": example}},
        },
        "responses": {"200": success, **{status: {"description": text} for status, text in _ERRORS.items()}},
    }
    return {"post": operation}


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def _list(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}
