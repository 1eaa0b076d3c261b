"""Where `Work` runs: in a thread of the service, or in a background process of low priority.

A thread cannot keep large requests from delaying small ones, since they would share the GIL.
"""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from dam_jax.kyc.service.work import Work

Worker = Callable[..., Awaitable[Any]]  # (a method of Work, its arguments)

_NICENESS = 15  # leaves it a few percent of a busy core, so that it never starves


class WorkerLost(Exception):
    """The process died, or cannot serve the same model."""


def in_threads(work: Work, count: int = 1) -> Worker:
    threads = ThreadPoolExecutor(count)
    return lambda method, *arguments: asyncio.get_running_loop().run_in_executor(threads, method, work, *arguments)


class BackgroundProcess:
    """A worker process that calls `make_work` at its start. If it dies, its pending calls fail and it is restarted."""

    def __init__(self, make_work: Callable[[], Work], fingerprint: str) -> None:
        self._make_work, self._fingerprint = make_work, fingerprint
        self._start()

    def _start(self) -> None:
        # JAX's threads do not survive a fork.
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialise, (self._make_work,))
        self._pool.submit(os.getpid)  # so that it loads the model now, and not at the first request

    async def __call__(self, method: Callable[..., Any], *arguments: Any) -> Any:
        pool = self._pool
        try:
            return await asyncio.wrap_future(pool.submit(_call, self._fingerprint, method, *arguments))
        except BrokenProcessPool as error:
            if pool is self._pool:
                self._start()
            raise WorkerLost("the process for large requests died; another is starting") from error

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


_work: Work  # in the background process


def _initialise(make_work: Callable[[], Work]) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both processes; the service must drain first
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _lower_priority()
    _work = make_work()


def _lower_priority() -> None:
    """Linux keeps a priority for each thread, and macOS one for the process. Windows has neither call."""
    if hasattr(os, "setpriority"):
        for thread in [int(each.name) for each in Path("/proc/self/task").glob("*")] or [0]:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended, or has a lower priority
                os.setpriority(os.PRIO_PROCESS, thread, _NICENESS)


def _exit_with_parent() -> None:
    """Exits when the service does, even if that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(fingerprint: str, method: Callable[..., Any], *arguments: Any) -> Any:
    if _work.fingerprint != fingerprint:
        raise WorkerLost("the run has changed on the disk since the service started; restart the service")
    return method(_work, *arguments)
