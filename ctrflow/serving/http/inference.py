"""The bodies of the Open Inference Protocol's inference route over HTTP: JSON, then any binary tensors."""

from typing import Any

from pydantic_core import to_json

from ctrflow.errors import InputError, quote
from ctrflow.serving.http.bodies import read_json
from ctrflow.serving.protocol.limits import check_id
from ctrflow.serving.protocol.parameters import INFERENCE_PARAMETERS, read_top_k
from ctrflow.serving.protocol.requests import DecodedRequest, ScoredRequest
from ctrflow.serving.protocol.tensors import (
    NULL_INTEGER,
    Tensor,
    check_output,
    datatype_of,
    to_bytes,
    to_columns,
)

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
    top_k, wants_binary = read_top_k(parameters, INFERENCE_PARAMETERS), parameters.get("binary_data_output")
    wanted = {
        check_output(output.get("name"), own): own.get("binary_data", wants_binary) is True
        for output, own in zip(outputs, map(_parameters, outputs), strict=True)
    }
    columns = to_columns(tensors, parameters.get(NULL_INTEGER))
    return DecodedRequest(columns, check_id(request.get("id"), "id"), wants_binary is True, wanted, top_k)


def encode_inference(scored: ScoredRequest) -> tuple[bytes, bytes | None]:
    """Return the response's JSON, and its binary tensors, or None if the request asked for none."""
    outputs, binary, request = [], list[bytes](), scored.request
    for name, scores in scored.scores.items():
        output: dict[str, Any] = {"name": name, "datatype": datatype_of(scores), "shape": [len(scores)]}
        if request.outputs.get(name, request.wants_binary):
            binary.append(to_bytes(scores))
            output["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            output["data"] = scores.tolist()
        outputs.append(output)
    response = {"model_name": scored.model_name, "model_version": scored.model_version, "id": scored.id}
    return to_json({**response, "outputs": outputs}), b"".join(binary) if binary else None


def _objects(given: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not set(map(type, given)) <= {dict}:
        raise InputError(f'"{where}" must be a list of objects, one for each tensor. See /docs.')
    return given


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    if type(parameters := owner.get("parameters") or {}) is not dict:
        raise InputError(f'"parameters" of {quote(owner.get("name", "the request"))} must be an object.')
    return parameters
