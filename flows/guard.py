"""Access control for the Prefect and MLflow servers that ctrflow starts.

Whoever can call Prefect can run commands, and whoever can call MLflow can change the champion. Listening on
loopback keeps out neither the machine's other accounts nor the pages in the user's browser, so every request
must carry a secret. A program sends it in the Authorization header. A browser opens `/?secret=...` once, and
gets a cookie.
"""

import base64
import hashlib
import hmac
import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ctrflow.environment import home

SECRET_VARIABLE = "_CTRFLOW_DASHBOARD_SECRET"  # private: how a server's process is given the secret
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_HEALTH_CHECKS = ("/health", "/api/health")
_COOKIE_SECONDS = 365 * 86_400
_SIGN_IN = (
    "Sign in by opening the address that `ctrflow up` printed, and then reload this page. A program sends "
    "the contents of the file CTRFLOW_HOME/secret as a bearer token, such as in MLFLOW_TRACKING_TOKEN. The "
    "secret is new at each start.\n"
)


def sign_in_url(address: str, secret: str) -> str:
    """The link that signs a browser in to the dashboard at `address`."""
    return f"{address}/?secret={secret}"


def client_settings(secret: str) -> dict[Any, str]:
    """The Prefect settings with which its clients and its worker get past the guard."""
    return {
        "PREFECT_API_AUTH_STRING": secret,
        # Prefect leaves the string above out of the handshake of most of its websockets.
        "PREFECT_CLIENT_CUSTOM_HEADERS": json.dumps({"Authorization": f"Bearer {secret}"}),
    }


class Guard:
    """ASGI middleware that refuses requests without the secret, and those from other sites.

    Args:
        app: The server to protect.
        secret: What callers must know.
        public_url: The address of the user's proxy in front of this server, if there is one.
    """

    def __init__(self, app: ASGIApp, secret: str, public_url: str | None = None) -> None:
        self._app, self._secret = app, secret.encode()
        # Browsers send a cookie to every port, so one serves both dashboards. Each home has its own.
        self._cookie_name = f"ctrflow-{hashlib.sha256(bytes(home())).hexdigest()[:8]}"
        self._public = urlsplit(public_url) if public_url else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (answer := self._intercept(HTTPConnection(scope))):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # the handshake is answered with status 403
        else:
            await answer(scope, receive, send)

    def _intercept(self, request: HTTPConnection) -> Response | None:
        """The guard's own answer, or None if the request may go on to the server."""
        if not self._is_own_host(request.headers.get("host", "")):
            return PlainTextResponse("This server answers only as 127.0.0.1 or localhost.\n", 403)
        if self._is_from_another_site(request):
            return PlainTextResponse("This server takes no requests from other web pages.\n", 403)
        is_get, path = request.scope.get("method") == "GET", request.scope["path"]
        if is_get and path == "/" and self._is_secret(request.query_params.get("secret", "").encode()):
            # The redirect takes the secret out of the address bar. Links in notifications need "lax".
            answer = RedirectResponse("./", 303, {"Cache-Control": "no-store"})
            cookie = self._cookie(request)
            answer.set_cookie(self._cookie_name, cookie, _COOKIE_SECONDS, httponly=True, samesite="lax")
            return answer
        if (is_get and path in _HEALTH_CHECKS) or self._has_header(request) or self._has_cookie(request):
            return None
        return PlainTextResponse(_SIGN_IN, 401)

    def _is_own_host(self, host: str) -> bool:
        """Another name that resolves to this machine is DNS rebinding. An SSH tunnel may change the port."""
        name, _, port = host.rpartition(":")
        name = name if port.isdigit() else host
        return name in _LOOPBACK_NAMES or bool(self._public and name == self._public.hostname)

    def _is_from_another_site(self, request: HTTPConnection) -> bool:
        """Another site, which includes another port of this machine, may link here but do nothing else."""
        headers, origins = request.headers, [None, f"http://{request.headers['host']}"]
        if self._public:
            origins.append(f"{self._public.scheme}://{self._public.netloc}")
        is_link = request.scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
        is_foreign = headers.get("sec-fetch-site") in ("same-site", "cross-site")
        return headers.get("origin") not in origins or (is_foreign and not is_link)

    def _has_header(self, request: HTTPConnection) -> bool:
        """The secret may be a bearer token, a basic password, or Prefect's whole auth string."""
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                return self._is_secret(base64.b64decode(credentials).rpartition(b":")[2])
        return scheme.lower() == "bearer" and self._is_secret(credentials.encode())

    def _has_cookie(self, request: HTTPConnection) -> bool:
        sent = request.cookies.get(self._cookie_name)
        return bool(sent and hmac.compare_digest(sent.encode(), self._cookie(request).encode()))

    def _cookie(self, request: HTTPConnection) -> str:
        """A cookie is valid only for the account that signed in.

        The browser also sends it to any server that another account runs on this machine.
        """
        return hmac.new(self._secret, f"account {_calling_account(request)}".encode(), "sha256").hexdigest()

    def _is_secret(self, given: bytes) -> bool:
        return hmac.compare_digest(given, self._secret)


def _calling_account(request: HTTPConnection) -> str | None:
    """The id of the user who owns the other end of a loopback connection. Only Linux tells."""
    (_, theirs), (_, ours) = request.scope["client"], request.scope["server"]
    established = f" 0100007F:{theirs:04X} 0100007F:{ours:04X} 01 "  # both ends at 127.0.0.1
    with suppress(OSError), Path("/proc/net/tcp").open() as sockets:
        return next((line.split()[7] for line in sockets if established in line), None)
    return None
