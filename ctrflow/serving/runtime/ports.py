"""The server's two ports, which the supervisor holds for its workers."""

import errno
import ipaddress
import os
import socket
from contextlib import suppress

from ctrflow.errors import InputError, quote
from ctrflow.serving.settings import TOKEN, ServerSettings


def bind_http(settings: ServerSettings) -> socket.socket:
    """Bind the HTTP port, but do not listen: the first worker that is ready does that.

    An address beyond loopback is refused unless the server has a token or `--no-auth`.
    """
    try:
        found = socket.getaddrinfo(settings.host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"--host {quote(settings.host)} is no address of this machine.") from None
    family, _, _, _, (host, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (ipaddress.ip_address(host).is_loopback or settings.token or settings.no_auth):
        raise InputError(
            f"--host {settings.host} lets other machines call this server. Set {TOKEN} to a secret that they "
            "must send as a bearer token, or pass --no-auth."
        )
    listener = _bind(family, str(host), settings.port, "--port")
    # Accepted sockets inherit this. Without it, a reply's body waits 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def reserve_grpc(settings: ServerSettings, http: socket.socket) -> socket.socket:
    """Hold the gRPC port, which each worker binds too. By default it follows HTTP's, or is any free one."""
    host, port = http.getsockname()[:2]
    if settings.grpc_port == port:
        raise InputError(f"--port and --grpc-port are both {port}. Pick two.")
    if settings.grpc_port is None and 0 < settings.port < 65535:
        with suppress(InputError):
            return _reserve(http.family, host, port + 1)
    return _reserve(http.family, host, settings.grpc_port or 0)


def address_of(bound: socket.socket) -> str:
    """Return HOST:PORT of a socket, with an IPv6 host in brackets."""
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if bound.family == socket.AF_INET6 else f"{host}:{port}"


def _reserve(family: socket.AddressFamily, host: str, port: int) -> socket.socket:
    """Bind before allowing reuse, or the port could be shared with another server's workers."""
    reserved = _bind(family, host, port, "--grpc-port")
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return reserved


def _bind(family: socket.AddressFamily, host: str, port: int, flag: str) -> socket.socket:
    bound = socket.socket(family)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRNOTAVAIL:
            raise InputError(f"--host {host} is no address of this machine.") from None
        cause = os.strerror(error.errno or 0)
        raise InputError(f"Port {port} cannot be used: {cause}. Pick another with {flag}.") from None
    return bound
