"""Prefect's server, made to try again when its SQLite file is busy.

A request that reads and then writes is rolled back and answered 503 if another has written meanwhile, as the
worker's polls do. Prefect's Python client then asks again, but its dashboard does not, and starts no run.
"""

import asyncio

from prefect.server.api import server
from prefect.settings import PREFECT_UI_URL
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ctrflow.environment import skip_full_collections
from ctrflow.stack.listening import serve

PAUSES = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)  # seconds


def create_app() -> ASGIApp:
    skip_full_collections()
    prefect = server.create_app()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await prefect(scope, receive, send)
        received: list[Message] = []

        async def is_answered(is_last: bool) -> bool:
            replay, is_busy = list(received), False

            async def read() -> Message:
                if replay:
                    return replay.pop(0)
                received.append(await receive())
                return received[-1]

            async def write(message: Message) -> None:
                nonlocal is_busy
                is_busy |= message.get("status") == 503 and not is_last
                if not is_busy:
                    await send(message)

            try:
                await prefect(dict(scope), read, write)
            except Exception:  # Starlette raises the cause again after its answer
                if not is_busy:
                    raise
            return not is_busy

        for pause in PAUSES:
            if await is_answered(is_last=False):
                return
            await asyncio.sleep(pause)
        await is_answered(is_last=True)

    return app


if __name__ == "__main__":
    serve(create_app(), PREFECT_UI_URL.value())
