"""Limits on the size of a request, and on the number of requests in flight."""

import asyncio
import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from dam_jax.kyc.service.workers import Worker

MAX_TEXTS, MAX_TEXT_LENGTH, MAX_TEXT_BYTES = 1024, 100_000, 2**21
MAX_REQUESTS_PER_CLIENT, MAX_REQUESTS = 32, 256
_BODY_SECONDS = 60
SMALL_SKETCH_BYTES = 2**16


async def read(request: Request, max_bytes: int) -> bytes:
    """Reads the body, and refuses it as soon as it, or its Content-Length, exceeds `max_bytes`."""
    too_large, body = HTTPException(413, f"the body is over {max_bytes >> 20} MB"), bytearray()
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    return bytes(body)


class Admission:
    """Admission control. A request counts from before its body is read. Only the event loop's thread may use this."""

    def __init__(self) -> None:
        self._open, self._total = Counter[str](), 0

    @contextlib.contextmanager
    def admit(self, name: str) -> Iterator[None]:
        if self._open[name] >= MAX_REQUESTS_PER_CLIENT:
            raise HTTPException(
                429, f"at most {MAX_REQUESTS_PER_CLIENT} such requests may be in flight", {"Retry-After": "1"}
            )
        if self._total >= MAX_REQUESTS:
            raise HTTPException(503, "the service is busy", {"Retry-After": "1"})
        self._open[name] += 1
        self._total += 1
        try:
            yield
        finally:
            self._open -= Counter([name])  # subtraction also removes entries that reach zero
            self._total -= 1


class SketchQueue:
    """Processes each client's sketches one at a time, so that one client cannot occupy every worker thread."""

    def __init__(self, for_small: Worker, for_large: Worker) -> None:
        self._for_small, self._for_large = for_small, for_large
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def run(self, name: str, size: int, method: Callable[..., Any], *arguments: Any) -> Any:
        """`size` is the sketch's, in bytes. If the client already has one in progress, this one counts as large."""
        lock = self._locks.setdefault(name, asyncio.Lock())
        worker = self._for_large if size > SMALL_SKETCH_BYTES or lock.locked() else self._for_small
        async with lock:
            return await worker(method, *arguments)
