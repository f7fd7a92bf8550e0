"""JSON responses, and the status, headers and body that an error gets."""

import json

from starlette.responses import PlainTextResponse, Response

from ctrflow.serving.http.access import SignInNeeded
from ctrflow.serving.protocol.limits import message_of, status_of

_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    503: {"retry-after": "1"},
}
_MLFLOW_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "ENDPOINT_NOT_FOUND",
    500: "INTERNAL_ERROR",
    503: "TEMPORARILY_UNAVAILABLE",
}


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Respond with JSON in ASCII. Starlette's `JSONResponse` fails on a lone surrogate in a client's text."""
    return Response(json.dumps(content), status, headers, "application/json")


def error_response(error: Exception, path: str) -> Response:
    """Report `error` in the Open Inference Protocol's shape under /v2, and elsewhere in MLflow's shape."""
    status, message = status_of(error), message_of(error)
    if isinstance(error, SignInNeeded):
        return PlainTextResponse(message, status, {"www-authenticate": 'Basic realm="ctrflow"'})
    if path.startswith("/v2"):
        body = {"error": message}
    else:
        body = {"error_code": _MLFLOW_CODES.get(status, "BAD_REQUEST"), "message": message}
    return json_response(body, status, _ERROR_HEADERS.get(status))
