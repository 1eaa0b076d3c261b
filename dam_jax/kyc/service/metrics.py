"""The service's Prometheus metrics. None of them identifies a client."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, count_clients: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("dam_kyc_requests", "Answered requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "dam_kyc_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.in_flight = Gauge("dam_kyc_requests_under_way", "Requests not yet answered.", registry=registry)
        self.texts = Counter("dam_kyc_texts", "Texts predicted.", registry=registry)
        Gauge("dam_kyc_clients", "Registered clients.", registry=registry).set_function(count_clients)
        ProcessCollector(registry=registry)


class MetricsMiddleware:
    """Counts and times requests. They are labelled by the route's name, since a path may hold a client's id."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500  # unless a response starts

        async def record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            with self._metrics.in_flight.track_inprogress():
                await self._app(scope, receive, record_status)
        finally:
            route = getattr(scope.get("route"), "name", "other")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
