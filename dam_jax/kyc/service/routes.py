"""The routes. docs/kyc-service.md describes them."""

import asyncio
import functools
import logging
import secrets
from typing import Annotated, Any

import prometheus_client
import pydantic
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import Field

from dam_jax.data import counting
from dam_jax.data.counting import Sketch
from dam_jax.errors import InputError
from dam_jax.kyc import inference
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.service import batching, limits, metrics, registry
from dam_jax.kyc.service.registry import Digest, Registry

_log = logging.getLogger(__name__)

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_NEWCOMERS = ""  # share one client's allowance


class Texts(pydantic.BaseModel):
    texts: Annotated[
        list[Annotated[str, Field(max_length=limits.LONGEST_TEXT)]], Field(max_length=limits.MOST_TEXTS, fail_fast=True)
    ]


class Problem(pydantic.BaseModel):
    detail: str


_CAUSES = {
    202: "The client is gone, but its bytes are not yet overwritten.",
    401: "The token is missing or wrong.",
    403: "The token is another client's.",
    408: "The body took too long.",
    413: "The body is too large.",
    422: "The request is not as described.",
    429: "Too many such requests are under way.",
    503: "The service or its database is busy.",
}
_OF_A_BODY = (408, 413, 422, 429)
_PLAIN_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}}}}


def _may_answer(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _CAUSES[status]} for status in (401, 503, *statuses)}


def _takes(shape: type[pydantic.BaseModel]) -> dict[str, Any]:
    """For the OpenAPI page: the routes read their own bodies, since FastAPI would read one of any size."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": shape.model_json_schema()}}}}


def _unknown(what: str = "token") -> HTTPException:
    return HTTPException(401, f"the {what} is missing or wrong", {"WWW-Authenticate": "Bearer"})


def application(model: KycModel, clients: Registry, operator_key: str | None = None) -> FastAPI:
    app = FastAPI(title="dam-jax KYC", summary=f"A {model.task} model that fits each client from its word counts.")
    fingerprint, admission = model.fingerprint(), limits.Admission()
    batcher, sketch_work = batching.Batcher(functools.partial(batching.answer, model)), limits.SketchWork()
    measured = metrics.Metrics(clients.count)
    app.add_middleware(metrics.Measured, metrics=measured)

    def digest_of(sketch: Sketch) -> tuple[Digest, dict[str, str]]:
        try:
            client = inference.client_of(model, model.vocabulary.count(sketch))
        except InputError as error:
            raise HTTPException(422, str(error)) from None
        warning = {"warning": inference.NO_KNOWN_WORD} if client.is_anonymous else {}
        return Digest(fingerprint, client.to_bytes()), warning

    def added(body: bytes) -> dict[str, str]:
        sketch = limits.parsed(body, Sketch)
        digest, warning = digest_of(sketch)
        return clients.add(sketch, digest) | warning

    def replaced(name: str, body: bytes) -> dict[str, str]:
        sketch = limits.parsed(body, Sketch)
        digest, warning = digest_of(sketch)
        if not clients.replace(name, sketch, digest):
            raise _unknown()
        return {"id": name} | warning | ({} if clients.scrub() else {"detail": registry.NOT_YET_ERASED})

    def renewed(name: str, old: Digest) -> Digest:
        if (sketch := clients.sketch(name)) is None:
            raise _unknown()
        new = digest_of(sketch)[0]
        clients.renew(name, old, new)
        return new

    def caller(bearer: _Bearer, claimed: str | None = None) -> tuple[str, Digest]:
        # In the event loop: a reader of a write-ahead log waits for no writer.
        if not (found := bearer and clients.find(bearer.credentials)):
            raise _unknown()
        if claimed not in (None, found[0]):
            raise HTTPException(403, "the token is another client's")
        return found

    def require_the_operator(bearer: _Bearer) -> None:
        if operator_key and not (bearer and secrets.compare_digest(bearer.credentials.encode(), operator_key.encode())):
            raise _unknown("operator's key")

    @app.exception_handler(registry.Unavailable)
    async def unavailable(request: Request, error: Exception) -> JSONResponse:
        _log.error("%s", error)
        return JSONResponse({"detail": "the database is not available"}, 503, {"Retry-After": "5"})

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "task": model.task, "model": fingerprint}

    @app.get("/metrics", name="metrics", responses=_may_answer() | _PLAIN_TEXT)
    async def exposition(bearer: _Bearer) -> Response:
        """In Prometheus's text format. If the operator set a key, it is the bearer token."""
        require_the_operator(bearer)
        text = prometheus_client.generate_latest(measured.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.post("/clients", status_code=201, openapi_extra=_takes(Sketch), responses=_may_answer(*_OF_A_BODY))
    async def register(request: Request, bearer: _Bearer) -> dict[str, str]:
        """Gives an `id` and a `token`, which is not shown again. If the operator set a key, it is the bearer token."""
        require_the_operator(bearer)
        with admission.place(_NEWCOMERS):
            return await sketch_work.run(_NEWCOMERS, added, await limits.read(request, counting.MOST_BYTES))

    @app.put("/clients/{id}", openapi_extra=_takes(Sketch), responses=_may_answer(403, *_OF_A_BODY))
    async def replace(id: str, request: Request, bearer: _Bearer) -> dict[str, str]:
        """Replaces the client's sketch. Its token stays."""
        with admission.place(caller(bearer, id)[0]):
            return await sketch_work.run(id, replaced, id, await limits.read(request, counting.MOST_BYTES))

    @app.delete("/clients/{id}", status_code=204, responses=_may_answer(202, 403, 422))
    async def erase(id: str, bearer: _Bearer) -> Response:
        """Erases the client and its sketch."""
        await asyncio.to_thread(clients.remove, caller(bearer, id)[0])
        if await asyncio.to_thread(clients.scrub):
            return Response(status_code=204)
        return JSONResponse({"detail": f"{registry.NOT_YET_ERASED}; they are erased once it ends"}, 202)

    @app.post("/predict", openapi_extra=_takes(Texts), responses=_may_answer(*_OF_A_BODY))
    async def predict(request: Request, bearer: _Bearer) -> dict[str, list[dict[str, Any]]]:
        """Gives `predictions`, one for each text, fitted to the token's client."""
        name, digest = caller(bearer)
        with admission.place(name):
            texts = limits.parsed(await limits.read(request, limits.MOST_TEXT_BYTES), Texts).texts
            if digest.model != fingerprint:  # the model was retrained, or the operator added the client
                digest = await sketch_work.run(name, renewed, name, digest)
            assert digest.value is not None
            predictions = await batcher.predict(name, inference.Client.from_bytes(digest.value), texts)
            measured.texts.inc(len(texts))
            return {"predictions": predictions}

    return app
