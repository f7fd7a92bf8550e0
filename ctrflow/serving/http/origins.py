"""Keeping web pages away from a server whose only protection is that it listens on loopback.

A browser on this machine can reach loopback for any page that it shows. The page can post to it directly, and
the request then bears the page's `Origin`. Or the page's own domain can be pointed at 127.0.0.1 (DNS
rebinding), which lets it read the answers too, and the request then bears that domain as its `Host`.

gRPC needs no such check, since no browser speaks HTTP/2 without TLS.
"""

import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from ctrflow.errors import quote
from ctrflow.serving.protocol.limits import Refusal
from ctrflow.serving.settings import TOKEN

_PROXY_HEADERS = frozenset([b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip"])
_REMEDY = f"Behind a proxy, start the server with {TOKEN} set, or with --no-auth."


def check_origin(headers: dict[bytes, bytes], own_name: str, may_be_proxied: bool) -> None:
    """Refuse a request that a web page of another site may have sent.

    `own_name` is the server's `--host`. A rebound page can imitate a proxy's headers, but not leave `Origin`
    out of a POST. So `may_be_proxied` is for POSTs, and for routes that are open even with a token.
    """
    host, origin = headers.get(b"host"), headers.get(b"origin")
    if origin is not None and origin.lower().partition(b"://")[2] != (host or b"/").lower():
        raise Refusal(403, f"This server takes no requests from pages of {_quoted(origin)}. {_REMEDY}")
    if host is None or _is_this_machine(host, own_name):
        return
    if not (may_be_proxied and origin is None and headers.keys() & _PROXY_HEADERS):
        raise Refusal(403, f"This server answers to localhost, and not to {_quoted(host)}. {_REMEDY}")


@lru_cache(64)
def _is_this_machine(host: bytes, own_name: str) -> bool:
    """Whether a `Host` header names this machine. Any port will do, since a tunnel may forward another."""
    try:
        name = (urlsplit(f"//{host.decode('ascii')}").hostname or "").removesuffix(".")
        if name in ("localhost", own_name.lower()) or name.endswith(".localhost"):
            return True
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def _quoted(header: bytes) -> str:
    return quote(header.decode(errors="replace"), 200)
