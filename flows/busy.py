"""Making a Prefect server try a request again when its SQLite file is busy.

A request that reads and then writes is rolled back and answered 503 if another has written meanwhile, as logs
and a worker's polls do. Prefect's Python client then pauses for 2 s before it asks again. Its dashboard does
not ask again, and starts no run.
"""

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from tenacity import AsyncRetrying, retry_if_not_result, wait_exponential

ATTEMPTS = 8
FIRST_PAUSE = 0.03  # seconds. The pause doubles, so all of them add up to almost four seconds


def retrying_when_busy(app: ASGIApp) -> ASGIApp:
    """Wrap an ASGI app so that a request which it answers with 503 is replayed, up to `ATTEMPTS` in all."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        received: list[Message] = []  # the request's body so far
        attempts = 0

        async def attempt() -> bool:
            """Pass the request on, and return whether its answer was sent. The last answer always is."""
            nonlocal attempts
            attempts += 1
            replay, is_busy = list(received), False

            async def read() -> Message:
                if replay:
                    return replay.pop(0)
                received.append(await receive())
                return received[-1]

            async def write(message: Message) -> None:
                nonlocal is_busy
                is_busy |= message.get("status") == 503 and attempts < ATTEMPTS
                if not is_busy:
                    await send(message)

            try:
                await app(dict(scope), read, write)
            except Exception:  # Starlette raises the cause again after it has answered
                if not is_busy:
                    raise
            return not is_busy

        await AsyncRetrying(retry=retry_if_not_result(bool), wait=wait_exponential(FIRST_PAUSE))(attempt)

    return wrapped
