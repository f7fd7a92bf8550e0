"""Serving a dashboard on the socket that `ctrflow up` holds for it."""

import os
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from ctrflow.flows.guard import SECRET_VARIABLE, Guard


def serve(app: ASGIApp, public_url: str | None) -> None:
    """Serve `app` behind a `Guard` until the process is told to stop.

    The process's only argument is the socket's file descriptor. `public_url` is the address of the user's
    proxy, if there is one.
    """
    guarded = Guard(app, os.environ.pop(SECRET_VARIABLE), public_url)
    # An access log would hold the sign-in address. The guard needs the true peer, not a forwarded one.
    config = uvicorn.Config(guarded, access_log=False, proxy_headers=False)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
