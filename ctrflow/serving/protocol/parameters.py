"""The parameters of a request, beside its rows."""

from collections.abc import Collection, Mapping

from ctrflow.bundle.ranking import TOP_K, check_top_k
from ctrflow.errors import InputError, quote, suggest
from ctrflow.serving.protocol.tensors import NULL_INTEGER

# The parameters of the Open Inference Protocol. Its stock clients send the last four, which change nothing
# here.
INFERENCE_PARAMETERS = (
    TOP_K,
    NULL_INTEGER,
    "binary_data_output",
    "content_type",
    "priority",
    "timeout",
    "triton_enable_empty_final_response",
)


def read_top_k(parameters: Mapping[str, object], known: Collection[str]) -> int | None:
    """Return a request's `top_k`, if it has one. A parameter that is not `known` raises `InputError`."""
    for name in parameters:
        if name not in known:
            raise InputError(f"There is no parameter {quote(name)}. {suggest(name, known)}")
    return None if parameters.get(TOP_K) is None else check_top_k(parameters[TOP_K])
