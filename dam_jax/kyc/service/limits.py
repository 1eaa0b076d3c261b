"""What one request may hold, and how many may be under way."""

import asyncio
import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pydantic
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from dam_jax.data import stored

MOST_TEXTS, LONGEST_TEXT, MOST_TEXT_BYTES = 1024, 100_000, 2**21
PER_CLIENT, IN_ALL = 32, 256
_BODY_SECONDS = 60
_SKETCH_THREADS = 2

Body = TypeVar("Body", bound=pydantic.BaseModel)
Result = TypeVar("Result")


async def read(request: Request, most: int) -> bytes:
    """Stops reading at `most` bytes, or before the first if the header promises more."""
    too_large, body = HTTPException(413, f"the body is over {most >> 20} MB"), bytearray()
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    return bytes(body)


def parsed(body: bytes, shape: type[Body]) -> Body:
    try:
        return shape.model_validate_json(body.decode("utf-8-sig"))
    except pydantic.ValidationError as error:
        raise HTTPException(422, stored.first_cause(error)) from None
    except UnicodeDecodeError:
        raise HTTPException(422, "the body is not UTF-8") from None


class Admission:
    """Counts requests from before their bodies are read. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self._open, self._total = Counter[str](), 0

    @contextlib.contextmanager
    def place(self, name: str) -> Iterator[None]:
        if self._open[name] >= PER_CLIENT:
            raise HTTPException(429, f"at most {PER_CLIENT} such requests may be under way", {"Retry-After": "1"})
        if self._total >= IN_ALL:
            raise HTTPException(503, "the service is busy", {"Retry-After": "1"})
        self._open[name] += 1
        self._total += 1
        try:
            yield
        finally:
            self._open -= Counter([name])  # which drops a zero
            self._total -= 1


class SketchWork:
    """Threads for reading sketches. A client gets one at a time, so that its largest leave room for another's."""

    def __init__(self) -> None:
        self._threads, self._turns = (
            ThreadPoolExecutor(_SKETCH_THREADS),
            weakref.WeakValueDictionary[str, asyncio.Lock](),
        )

    async def run(self, name: str, work: Callable[..., Result], *arguments: Any) -> Result:
        async with self._turns.setdefault(name, asyncio.Lock()):
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
