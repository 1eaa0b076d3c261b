"""Dynamic batching of all clients' texts, scheduled round-robin so that no client can starve another."""

import asyncio
import itertools
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from dam_jax.kyc import inference
from dam_jax.kyc.service.work import Job, Work
from dam_jax.kyc.service.workers import Worker
from dam_jax.kyc.tasks.interface import Prediction

_BATCH_TOKENS = 2048
_BYTES_PER_TOKEN, _MIN_TOKENS = 4, 16  # estimates a text's tokens without tokenising it; shorter ones are padded
_SMALL_QUANTUM, _LARGE_QUANTUM = 128, 1024  # tokens that a client may add to a batch
_SMALL_BACKLOG = 1024  # tokens in flight for one client

_job_numbers = itertools.count()


def _tokens(text: str) -> int:
    return max(_MIN_TOKENS, len(text.encode()) // _BYTES_PER_TOKEN)


class _Waiting(NamedTuple):
    job: Job
    tokens: int
    answer: "asyncio.Future[Prediction]"


class Batcher:
    """Takes up to `quantum` tokens from each client in turn. It never waits to fill a batch."""

    def __init__(self, worker: Worker, quantum: int) -> None:
        self._worker, self._quantum = worker, quantum
        self._waiting: dict[str, deque[_Waiting]] = {}
        self._task: asyncio.Task[None] | None = None

    async def predict(self, name: str, client: inference.Client, texts: Sequence[str]) -> list[Prediction]:
        loop = asyncio.get_running_loop()
        items = [_Waiting(Job(next(_job_numbers), client, text), _tokens(text), loop.create_future()) for text in texts]
        if items:
            self._waiting.setdefault(name, deque()).extend(items)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await asyncio.gather(*(each.answer for each in items))

    def _take(self) -> list[tuple[str, _Waiting]]:
        """Fills a batch round-robin. The clients that were served move to the back of the queue."""
        taken, size = list[tuple[str, _Waiting]](), 0
        for name in list(self._waiting):
            queue, end_of_quantum = self._waiting.pop(name), size + self._quantum
            while queue and size < end_of_quantum:
                taken.append((name, queue.popleft()))
                size += min(taken[-1][1].tokens, self._quantum)
            if queue:
                self._waiting[name] = queue
            if size >= _BATCH_TOKENS:
                break
        return taken

    async def _drain(self) -> None:
        while taken := self._take():
            results: Sequence[Prediction | Exception | None]
            try:
                results = await self._worker(Work.advance, [each.job for _, each in taken], self._quantum)
            except Exception as error:
                results = [error] * len(taken)
            for (name, each), result in zip(taken, results):
                if result is None:  # unfinished; requeue it even if cancelled, or the worker would keep its state
                    self._waiting.setdefault(name, deque()).appendleft(each)
                elif each.answer.done():  # its request was cancelled
                    continue
                elif isinstance(result, Exception):
                    each.answer.set_exception(result)
                else:
                    each.answer.set_result(result)


class Scheduler:
    """Routes a client with few tokens in flight to the low-latency worker, and any other to the bulk worker."""

    def __init__(self, for_small: Worker, for_large: Worker) -> None:
        self._small, self._large = Batcher(for_small, _SMALL_QUANTUM), Batcher(for_large, _LARGE_QUANTUM)
        self._backlog = Counter[str]()

    async def predict(self, name: str, client: inference.Client, texts: Sequence[str]) -> list[Prediction]:
        tokens = sum(map(_tokens, texts))
        self._backlog[name] += tokens
        try:
            batcher = self._small if self._backlog[name] <= _SMALL_BACKLOG else self._large
            return await batcher.predict(name, client, texts)
        finally:
            self._backlog -= Counter({name: tokens})  # subtraction also removes entries that reach zero
