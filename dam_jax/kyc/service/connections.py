"""A timeout for request headers, which uvicorn lacks.

Its keep-alive timer starts only after a response, and any byte cancels it, so a client that sends nothing, or half of
its headers, could hold a connection for ever. `Connection` starts a timer, and the middleware `PauseHeaderTimeout`
suspends it while a request is in flight. They share it through the ASGI state, and read none of uvicorn's own.
"""

import asyncio
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 20
_KEY = "header_deadline"


class _Deadline:
    def __init__(self) -> None:
        self.transport: asyncio.BaseTransport | None = None
        self._in_flight = 0  # a count, since a pipelined request may start before the previous one returns
        self._timer: asyncio.TimerHandle | None = None

    def restart(self, new_requests: int = 0) -> None:
        self._in_flight += new_requests
        if self._timer:
            self._timer.cancel()
        if self.transport and not self._in_flight:
            self._timer = asyncio.get_running_loop().call_later(HEADER_SECONDS, self.transport.close)


class Connection(H11Protocol):
    def __init__(self, *, app_state: dict[str, Any], **others: Any) -> None:
        self._deadline = _Deadline()
        super().__init__(app_state=app_state | {_KEY: self._deadline}, **others)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._deadline.transport = transport
        self._deadline.restart()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.transport = None
        self._deadline.restart()
        super().connection_lost(exc)


class PauseHeaderTimeout:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline = scope.get("state", {}).get(_KEY) or _Deadline()
        deadline.restart(+1)
        try:
            await self._app(scope, receive, send)
        finally:
            deadline.restart(-1)
