"""The bodies of the Open Inference Protocol's inference route over HTTP: JSON, then any binary tensors."""

from typing import Any

from pydantic_core import to_json

from ctrflow.errors import InputError, quote
from ctrflow.serving.http.bodies import read_json
from ctrflow.serving.protocol.limits import check_id
from ctrflow.serving.protocol.requests import DecodedRequest, ScoredRequest
from ctrflow.serving.protocol.tensors import NULL_INTEGER, OUTPUT, Tensor, check_output, to_columns

JSON_LENGTH = "Inference-Header-Content-Length"


def decode_inference(body: bytes, json_length: str | None) -> DecodedRequest:
    """Read a request's tensors into columns.

    `json_length` is the `JSON_LENGTH` header: the bytes of JSON that come before the binary tensors.
    """
    at = len(body)
    if json_length is not None:
        if not (json_length.isdecimal() and len(json_length) < 12 and int(json_length) <= len(body)):
            raise InputError(f"{JSON_LENGTH} must be a number of bytes, at most the body's {len(body):,}.")
        at = int(json_length)
    request, tensors = read_json(body[:at]), []
    for number, given in enumerate(_objects(request.get("inputs"), "inputs")):
        name, datatype, shape = given.get("name"), given.get("datatype"), given.get("shape")
        if not (type(name) is str and type(datatype) is str and type(shape) is list):
            raise InputError(f'inputs[{number}] needs a "name" and a "datatype" as text, and a "shape" list.')
        if (size := _parameters(given).get("binary_data_size")) is None:
            if type(data := given.get("data")) is not list:
                raise InputError(f'Input {quote(name)}: give "data" as a list, or a binary_data_size.')
        elif type(size) is int and 0 <= size <= len(body) - at and "data" not in given:
            data = body[at : (at := at + size)]
        else:
            raise InputError(
                f"Input {quote(name)}: binary_data_size must be at most the {len(body) - at:,} bytes "
                f'left after {JSON_LENGTH}, and there must be no "data".'
            )
        tensors.append(Tensor(name, datatype, shape, data))
    if at < len(body):
        raise InputError(f"The body ends in {len(body) - at:,} bytes that no binary_data_size claims.")
    parameters, outputs = _parameters(request), _objects(request.get("outputs") or [], "outputs")
    wants_binary = parameters.get("binary_data_output")
    for output in outputs:
        check_output(output.get("name"), own := _parameters(output))
        wants_binary = own.get("binary_data", wants_binary)
    columns = to_columns(tensors, parameters.get(NULL_INTEGER))
    return DecodedRequest(columns, check_id(request.get("id"), "id"), wants_binary is True)


def encode_inference(scored: ScoredRequest) -> tuple[bytes, bytes]:
    """Return the response's JSON, and its binary tensor, which is empty unless the request asked for one."""
    output: dict[str, Any] = {"name": OUTPUT, "datatype": "FP32", "shape": [len(scored.scores)]}
    binary = scored.scores.tobytes() if scored.wants_binary else b""
    if scored.wants_binary:
        output["parameters"] = {"binary_data_size": len(binary)}
    else:
        output["data"] = scored.scores.tolist()
    response = {"model_name": scored.model_name, "model_version": scored.model_version, "id": scored.id}
    return to_json({**response, "outputs": [output]}), binary


def _objects(given: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not set(map(type, given)) <= {dict}:
        raise InputError(f'"{where}" must be a list of objects, one for each tensor. See /docs.')
    return given


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    if type(parameters := owner.get("parameters") or {}) is not dict:
        raise InputError(f'"parameters" of {quote(owner.get("name", "the request"))} must be an object.')
    return parameters
