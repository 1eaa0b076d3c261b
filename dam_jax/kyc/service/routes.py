"""The routes. docs/kyc-service.md describes them."""

import asyncio
import functools
import logging
import secrets
from typing import Annotated, Any

import pydantic
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import Field

from dam_jax.data import counting
from dam_jax.data.counting import Sketch
from dam_jax.errors import InputError
from dam_jax.kyc import inference
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.service import batching, limits, registry
from dam_jax.kyc.service.registry import Digest, Registry

_log = logging.getLogger(__name__)

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_NEWCOMERS = ""  # share one client's allowance


class Texts(pydantic.BaseModel):
    texts: Annotated[
        list[Annotated[str, Field(max_length=limits.LONGEST_TEXT)]], Field(max_length=limits.MOST_TEXTS, fail_fast=True)
    ]


def _takes(shape: type[pydantic.BaseModel]) -> dict[str, Any]:
    """For the OpenAPI page: the routes read their own bodies, since FastAPI would read one of any size."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": shape.model_json_schema()}}}}


def _unknown(what: str = "token") -> HTTPException:
    return HTTPException(401, f"the {what} is missing or wrong", {"WWW-Authenticate": "Bearer"})


def application(model: KycModel, clients: Registry, operator_key: str | None = None) -> FastAPI:
    app = FastAPI(title="dam-jax KYC", summary=f"A {model.task} model that fits each client from its word counts.")
    fingerprint, admission = model.fingerprint(), limits.Admission()
    batcher = batching.Batcher(functools.partial(batching.answer, model))

    def digest_of(sketch: Sketch) -> tuple[Digest, dict[str, str]]:
        try:
            client = inference.client_of(model, model.vocabulary.count(sketch))
        except InputError as error:
            raise HTTPException(422, str(error)) from None
        warning = {"warning": inference.NO_KNOWN_WORD} if client.is_anonymous else {}
        return Digest(fingerprint, client.to_bytes()), warning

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

    @app.exception_handler(registry.Unavailable)
    async def unavailable(request: Request, error: Exception) -> JSONResponse:
        _log.error("%s", error)
        return JSONResponse({"detail": "the database is not available"}, 503, {"Retry-After": "5"})

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "task": model.task, "model": fingerprint}

    @app.post("/clients", status_code=201, openapi_extra=_takes(Sketch))
    async def register(request: Request, bearer: _Bearer) -> dict[str, str]:
        """Gives an `id` and a `token`, which is not shown again. If the operator set a key, it is the bearer token."""
        if operator_key and not (bearer and secrets.compare_digest(bearer.credentials.encode(), operator_key.encode())):
            raise _unknown("operator's key")
        with admission.place(_NEWCOMERS):
            sketch = await limits.read(request, Sketch, counting.MOST_BYTES)
            digest, warning = await asyncio.to_thread(digest_of, sketch)
            return await asyncio.to_thread(clients.add, sketch, digest) | warning

    @app.put("/clients/{id}", openapi_extra=_takes(Sketch))
    async def replace(id: str, request: Request, bearer: _Bearer) -> dict[str, str]:
        """Replaces the client's sketch. Its token stays."""
        with admission.place(caller(bearer, id)[0]):
            sketch = await limits.read(request, Sketch, counting.MOST_BYTES)
            digest, warning = await asyncio.to_thread(digest_of, sketch)
            if not await asyncio.to_thread(clients.replace, id, sketch, digest):
                raise _unknown()
            return {"id": id} | warning

    @app.delete("/clients/{id}", status_code=204)
    async def erase(id: str, bearer: _Bearer) -> None:
        """Erases the client and its sketch."""
        await asyncio.to_thread(clients.remove, caller(bearer, id)[0])

    @app.post("/predict", openapi_extra=_takes(Texts))
    async def predict(request: Request, bearer: _Bearer) -> dict[str, list[dict[str, Any]]]:
        """Gives `predictions`, one for each text, fitted to the token's client."""
        name, digest = caller(bearer)
        with admission.place(name):
            body = await limits.read(request, Texts, limits.MOST_TEXT_BYTES)
            if digest.model != fingerprint:  # the model was retrained, or the operator added the client
                digest = await asyncio.to_thread(renewed, name, digest)
            assert digest.value is not None
            return {"predictions": await batcher.predict(name, inference.Client.from_bytes(digest.value), body.texts)}

    return app
