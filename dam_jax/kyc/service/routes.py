"""The routes. docs/reference/service.md describes them."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from typing import Annotated, Any

import jax
import prometheus_client
import pydantic
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import Field

from dam_jax.data import counting
from dam_jax.data.counting import Sketch
from dam_jax.data.disk import stored
from dam_jax.errors import InputError
from dam_jax.kyc import inference
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.service import batching, limits, metrics, registry, workers
from dam_jax.kyc.service.registry import Digest, Registry
from dam_jax.kyc.service.work import Work

_log = logging.getLogger(__name__)

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_REGISTRATIONS = ""  # all registrations count as this one client against the limits


class Texts(pydantic.BaseModel):
    texts: Annotated[
        list[Annotated[str, Field(max_length=limits.MAX_TEXT_LENGTH)]],
        Field(max_length=limits.MAX_TEXTS, fail_fast=True),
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
    429: "Too many such requests are in flight.",
    503: "The service or its database is busy.",
}
_BODY_ERRORS = (408, 413, 422, 429)
_PLAIN_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}}}}


def _responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _CAUSES[status]} for status in (401, 503, *statuses)}


def _request_body(shape: type[pydantic.BaseModel]) -> dict[str, Any]:
    """For the OpenAPI page: the routes read their own bodies, since FastAPI would read one of any size."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": shape.model_json_schema()}}}}


def _unauthorised(what: str = "token") -> HTTPException:
    return HTTPException(401, f"the {what} is missing or wrong", {"WWW-Authenticate": "Bearer"})


def application(
    model: KycModel, clients: Registry, operator_key: str | None = None, background: workers.Worker | None = None
) -> FastAPI:
    """`background` handles large sketches, and on a CPU large predictions too. Without it, threads handle them."""
    app = FastAPI(title="dam-jax KYC", summary=f"A {model.task} model that adapts to each client's word counts.")
    work, admission, service_metrics = Work(model, clients), limits.Admission(), metrics.Metrics(clients.count)
    fingerprint = work.fingerprint
    # Only one process can use an accelerator, so the background process has no access to it.
    cpu_background = background if jax.default_backend() == "cpu" else None
    scheduler = batching.Scheduler(workers.in_threads(work), cpu_background or workers.in_threads(work))
    sketch_queue = limits.SketchQueue(workers.in_threads(work, 2), background or workers.in_threads(work, 2))
    app.add_middleware(metrics.MetricsMiddleware, metrics=service_metrics)

    async def run_for_client(name: str, size: int, method: Callable[..., Any], *arguments: Any) -> Any:
        if (result := await sketch_queue.run(name, size, method, name, *arguments)) is None:  # it was erased meanwhile
            raise _unauthorised()
        return result

    def caller(bearer: _Bearer, claimed: str | None = None) -> tuple[str, Digest]:
        # This may run in the event loop, since in WAL mode a read never waits for a writer.
        if not (found := bearer and clients.find(bearer.credentials)):
            raise _unauthorised()
        if claimed not in (None, found[0]):
            raise HTTPException(403, "the token is another client's")
        return found

    def require_the_operator(bearer: _Bearer) -> None:
        if operator_key and not (bearer and secrets.compare_digest(bearer.credentials.encode(), operator_key.encode())):
            raise _unauthorised("operator's key")

    @app.exception_handler(registry.Unavailable)
    async def unavailable(request: Request, error: Exception) -> JSONResponse:
        _log.error("%s", error)
        return JSONResponse({"detail": "the database is not available"}, 503, {"Retry-After": "5"})

    @app.exception_handler(workers.WorkerLost)
    async def lost(request: Request, error: Exception) -> JSONResponse:
        _log.error("%s", error)
        return JSONResponse({"detail": "large requests cannot be answered just now"}, 503, {"Retry-After": "30"})

    @app.exception_handler(InputError)
    async def bad_body(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 422)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "task": model.task, "model": fingerprint}

    @app.get("/metrics", name="metrics", responses=_responses() | _PLAIN_TEXT)
    async def exposition(bearer: _Bearer) -> Response:
        """In Prometheus's text format. If the operator set a key, it is the bearer token."""
        require_the_operator(bearer)
        text = prometheus_client.generate_latest(service_metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.post("/clients", status_code=201, openapi_extra=_request_body(Sketch), responses=_responses(*_BODY_ERRORS))
    async def register(request: Request, bearer: _Bearer) -> dict[str, str]:
        """Gives an `id` and a `token`, which is not shown again. If the operator set a key, it is the bearer token."""
        require_the_operator(bearer)
        with admission.admit(_REGISTRATIONS):
            body = await limits.read(request, counting.MAX_BYTES)
            return await sketch_queue.run(_REGISTRATIONS, len(body), Work.add, body)

    @app.get("/clients/{id}", responses=_responses(403, 422, 429))
    async def coverage(id: str, bearer: _Bearer) -> dict[str, Any]:
        """Says whether the client's sketch `is_used`, and how many of its `words` are `known` to the model."""
        with admission.admit(caller(bearer, id)[0]):
            return await run_for_client(id, clients.sketch_size(id), Work.coverage)

    @app.put("/clients/{id}", openapi_extra=_request_body(Sketch), responses=_responses(403, *_BODY_ERRORS))
    async def replace(id: str, request: Request, bearer: _Bearer) -> dict[str, str]:
        """Replaces the client's sketch. Its token stays."""
        with admission.admit(caller(bearer, id)[0]):
            body = await limits.read(request, counting.MAX_BYTES)
            return await run_for_client(id, len(body), Work.replace, body)

    @app.delete("/clients/{id}", status_code=204, responses=_responses(202, 403, 422))
    async def erase(id: str, bearer: _Bearer) -> Response:
        """Erases the client and its sketch."""
        await asyncio.to_thread(clients.remove, caller(bearer, id)[0])
        if await asyncio.to_thread(clients.scrub):
            return Response(status_code=204)
        return JSONResponse({"detail": f"{registry.NOT_YET_ERASED}; they are erased once it ends"}, 202)

    @app.post("/predict", openapi_extra=_request_body(Texts), responses=_responses(*_BODY_ERRORS))
    async def predict(request: Request, bearer: _Bearer) -> dict[str, list[dict[str, Any]]]:
        """Gives `predictions`, one for each text, adapted to the token's client."""
        name, digest = caller(bearer)
        with admission.admit(name):
            texts = stored.parsed(await limits.read(request, limits.MAX_TEXT_BYTES), Texts).texts
            if digest.model != fingerprint:  # the model was retrained, or the operator added the client
                digest = await run_for_client(name, clients.sketch_size(name), Work.update_digest, digest)
            assert digest.value is not None
            predictions = await scheduler.predict(name, inference.Client.from_bytes(digest.value), texts)
            service_metrics.texts.inc(len(texts))
            return {"predictions": predictions}

    return app
