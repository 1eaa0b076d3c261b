"""Starts the service. Checks that can fail come before the slow steps of loading and compiling."""

import functools
import ipaddress
import logging
import socket
from pathlib import Path

import jax
import uvicorn

from dam_jax.errors import InputError
from dam_jax.kyc import inference
from dam_jax.kyc import model as kyc_model
from dam_jax.kyc.service import connections, routes, workers
from dam_jax.kyc.service.registry import Registry
from dam_jax.kyc.service.work import Work
from dam_jax.runs import announcements
from dam_jax.training import machine

_log = logging.getLogger(__name__)


def serve(run: str, database: Path, host: str, port: int, operator_key: str | None) -> None:
    if database.resolve().is_relative_to(Path(run).resolve()):
        raise InputError(f"{database} is inside the run; keep it outside, so that it outlives the model")
    with _bind(host, port, operator_key) as listener:
        model = kyc_model.load(run)
        clients = Registry(database, create=True)
        announcements.announce()
        _log.info("compiling")
        inference.warm_up(model)
        background = workers.BackgroundProcess(functools.partial(_work_on_the_cpu, run, clients), model.fingerprint())
        app = routes.application(model, clients, operator_key, background)
        app.router.on_shutdown.append(background.close)
        with clients.kept_open():
            listener.listen()
            shown = f"[{host}]" if ":" in host else host
            _log.info("serving %s on http://%s:%d, with docs at /docs", run, shown, listener.getsockname()[1])
            config = uvicorn.Config(
                connections.PauseHeaderTimeout(app),
                http=connections.Connection,
                log_level="warning",
                access_log=False,
                timeout_graceful_shutdown=30,
            )
            uvicorn.Server(config).run([listener])


def _work_on_the_cpu(run: str, clients: Registry) -> Work:
    """Runs in the background process, which reuses the service's programs through the compilation cache."""
    jax.config.update("jax_platforms", "cpu")
    machine.keep_freed_memory()
    machine.cache_compilations()
    return Work(kyc_model.load(run), clients)


def _bind(host: str, port: int, operator_key: str | None) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (operator_key or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(f"{host} can be reached from other machines, so it needs a key in DAM_OPERATOR_KEY")
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if `protocol` is TCP
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}") from None
    return listener
