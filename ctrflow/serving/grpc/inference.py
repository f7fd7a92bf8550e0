"""Decoding the requests of `ModelInfer` and `ModelStreamInfer`, and encoding their responses."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ctrflow.errors import InputError, quote
from ctrflow.serving.grpc.messages import MESSAGES, parse
from ctrflow.serving.protocol.limits import check_id, check_values, message_of
from ctrflow.serving.protocol.parameters import INFERENCE_PARAMETERS, read_top_k
from ctrflow.serving.protocol.requests import DecodedRequest, PendingRequest, ScoredRequest
from ctrflow.serving.protocol.tensors import (
    NULL_INTEGER,
    Tensor,
    check_output,
    datatype_of,
    decode_texts,
    to_bytes,
    to_columns,
)

# The field of `InferTensorContents` that holds each datatype.
_CONTENTS_FIELDS = {
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def pending_request(data: bytes, headers: Mapping[str, str]) -> PendingRequest:
    """Read the model and the id of a serialised `ModelInferRequest`. Its tensors are decoded later."""
    header = parse("InferRequestHeader", data)
    return PendingRequest(
        decode=partial(_decode, data),
        size=len(data),
        id=check_id(header.id or headers.get("x-request-id"), "id"),
        routing_key=headers.get("x-routing-key"),
        model_name=header.model_name,
        model_version=header.model_version or None,
    )


def infer_response(scored: ScoredRequest) -> Any:
    """Build the `ModelInferResponse`, with the scores as raw bytes."""
    return MESSAGES["ModelInferResponse"](
        model_name=scored.model_name,
        model_version=scored.model_version,
        id=scored.id,
        outputs=[
            {"name": name, "datatype": datatype_of(own), "shape": [len(own)]}
            for name, own in scored.scores.items()
        ],
        raw_output_contents=list(map(to_bytes, scored.scores.values())),
    )


def stream_error(data: bytes, error: Exception) -> Any:
    """Build the `ModelStreamInferResponse` for the request `data`, which failed.

    The request's id is also in the error's text, since tritonclient's Python callback is given nothing else.
    """
    try:
        request_id = check_id(parse("InferRequestHeader", data).id, "id")
    except InputError:
        request_id = None
    text = f"[request id: {request_id}] {message_of(error)}" if request_id else message_of(error)
    return MESSAGES["ModelStreamInferResponse"](error_message=text, infer_response={"id": request_id})


def _decode(data: bytes) -> DecodedRequest:
    request = parse("ModelInferRequest", data)
    inputs, raw = request.inputs, request.raw_input_contents
    if raw and parse("InferRequestMergedInputs", data).inputs.HasField("contents"):
        name = next(tensor.name for tensor in inputs if tensor.HasField("contents"))
        raise InputError(f"Input {quote(name)}: give all inputs as contents, or all as raw_input_contents.")
    if raw and len(raw) != len(inputs):
        raise InputError(
            f"raw_input_contents has {len(raw):,} entries, but there are {len(inputs):,} inputs."
        )
    outputs = {
        check_output(output.name, {key: _value(own) for key, own in output.parameters.items()}): True
        for output in request.outputs
    }
    parameters = {name: _value(own) for name, own in request.parameters.items()}
    top_k = read_top_k(parameters, INFERENCE_PARAMETERS)
    pairs = zip(inputs, raw or map(_typed_contents, inputs), strict=True)
    tensors = (Tensor(tensor.name, tensor.datatype, tensor.shape[:], values) for tensor, values in pairs)
    return DecodedRequest(to_columns(tensors, parameters.get(NULL_INTEGER)), outputs=outputs, top_k=top_k)


def _value(parameter: Any) -> object:
    return getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")


def _typed_contents(tensor: Any) -> list[Any] | bytes:
    if tensor.datatype not in _CONTENTS_FIELDS:
        raise InputError(f"Input {quote(tensor.name)}: contents cannot hold {quote(tensor.datatype)}.")
    values = getattr(tensor.contents, _CONTENTS_FIELDS[tensor.datatype])
    check_values(len(values), f"Input {quote(tensor.name)}")
    if tensor.datatype == "BYTES":
        return decode_texts(tensor.name, values)
    # FP32 stays binary, so that an id which has lost digits is still refused.
    return np.array(values, "<f4").tobytes() if tensor.datatype == "FP32" else list(values)
