"""Who may call an HTTP route: the origin check, and then the token."""

import base64
from contextlib import suppress

from ctrflow.serving.http.origins import check_origin
from ctrflow.serving.protocol.limits import Refusal
from ctrflow.serving.runtime.service import Service
from ctrflow.serving.settings import TOKEN


class SignInNeeded(Refusal):
    """A page was asked for without the token. The response makes a browser ask its user for a password."""

    def __init__(self) -> None:
        super().__init__(401, f"Sign in with any name, and the server's {TOKEN} as the password.")


class AccessCheck:
    """The one check that every HTTP request passes before its route sees it."""

    def __init__(self, service: Service, is_loopback: bool) -> None:
        self._service = service
        # A web page has no token, and --no-auth says that something else decides who may call.
        self._checks_origin = is_loopback and not (service.settings.token or service.settings.no_auth)

    def check(self, method: str, headers: dict[bytes, bytes], is_probe: bool = False) -> None:
        """Raise a 403 or 401 `Refusal` unless the request may go on. A probe needs no token."""
        if self._checks_origin:
            check_origin(headers, self._service.settings.host, may_be_proxied=is_probe or method == "POST")
        if not is_probe:
            self._service.check_token(header_text(headers, b"authorization"))

    def check_page(self, headers: dict[bytes, bytes]) -> None:
        """Check a GET of a page, where a browser may send the token as the password of a basic login.

        No other route takes that login, since the browser would also send it for a form on another site.
        """
        scheme, _, login = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                headers = headers | {
                    b"authorization": b"Bearer " + base64.b64decode(login).partition(b":")[2]
                }
        try:
            self.check("GET", headers)
        except Refusal as refusal:
            raise (SignInNeeded() if refusal.status == 401 else refusal) from None


def header_text(headers: dict[bytes, bytes], name: bytes) -> str | None:
    """The value of the header `name`, which is in lower case, or None if the request lacks that header."""
    return None if (value := headers.get(name)) is None else value.decode(errors="replace")
