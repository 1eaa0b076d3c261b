"""All clients' texts share the trunk's batches. Clients take turns, so that none can crowd out another."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from dam_jax.kyc import features, inference, trunks
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.tasks.interface import Prediction

_CHARACTERS, _TEXTS = 8192, 64  # in a batch, unless one text is longer


class Job(NamedTuple):
    client: inference.Client
    text: str
    answer: "asyncio.Future[Prediction]"


def answer(model: KycModel, jobs: Sequence[Job]) -> list[Prediction]:
    """One pass of the trunk, and then each client's own head. A client's jobs are next to each other."""
    encoded, found = features.encode(model, [job.text for job in jobs], trunks.QUICK), []
    for _, pairs in itertools.groupby(zip(jobs, encoded), lambda pair: id(pair[0].client)):
        own, texts = zip(*pairs)
        found += inference.decide(model, texts, own[0].client)
    return found


class Batcher:
    """It never waits to fill a batch: whatever arrives during one makes the next."""

    def __init__(self, work: Callable[[Sequence[Job]], list[Any]]) -> None:
        self._work, self._thread = work, ThreadPoolExecutor(1)
        self._waiting: dict[str, deque[Job]] = {}
        self._task: asyncio.Task[None] | None = None

    async def predict(self, name: str, client: inference.Client, texts: Sequence[str]) -> list[Prediction]:
        jobs = [Job(client, text, asyncio.get_running_loop().create_future()) for text in texts]
        if jobs:
            self._waiting.setdefault(name, deque()).extend(jobs)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await asyncio.gather(*(job.answer for job in jobs))

    def _take(self) -> list[Job]:
        jobs, size = list[Job](), 0
        while self._waiting and size < _CHARACTERS and len(jobs) < _TEXTS:
            name = next(iter(self._waiting))
            own = self._waiting.pop(name)
            jobs.append(own.popleft())
            size += len(jobs[-1].text)
            if own:
                self._waiting[name] = own  # at the back
        return sorted(jobs, key=lambda job: id(job.client))

    async def _drain(self) -> None:
        while jobs := self._take():
            done = asyncio.get_running_loop().run_in_executor(self._thread, self._work, jobs)
            await asyncio.wait([done])
            for i, job in enumerate(jobs):
                if job.answer.done():  # its request was cancelled
                    continue
                if error := done.exception():
                    job.answer.set_exception(error)
                else:
                    job.answer.set_result(done.result()[i])
