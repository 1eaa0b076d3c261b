"""Closes a connection whose headers do not arrive. uvicorn has a time limit only for one that sends nothing at all."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 20


class Connection(H11Protocol):
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_a_request()

    def on_response_complete(self) -> None:
        self._await_a_request()  # first, since the next request may already be waiting
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        super().connection_lost(exc)

    def _await_a_request(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(HEADER_SECONDS, self._close_if_still_after, self.cycle)

    def _close_if_still_after(self, last_request: object) -> None:
        if self.cycle is last_request:  # uvicorn makes a new one once it has the headers
            self.transport.close()
