"""The service's computations. They are separate from the routes so that the background process can run them too."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dam_jax.data.counting import Sketch
from dam_jax.data.disk import stored
from dam_jax.kyc import backbones, features, inference, usage
from dam_jax.kyc.backbones import TokenizedText
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.service import registry
from dam_jax.kyc.service.registry import Digest, Registry
from dam_jax.kyc.tasks.interface import Prediction


class Job(NamedTuple):
    number: int  # unique
    client: inference.Client
    text: str


class _Progress(NamedTuple):
    text: TokenizedText
    windows_read: int
    scores: list[np.ndarray]


class Work:
    """A method that is given a client's name returns None if that client is gone."""

    def __init__(self, model: KycModel, clients: Registry) -> None:
        self.model, self._clients, self.fingerprint = model, clients, model.fingerprint()
        self._unfinished: dict[int, _Progress] = {}

    def advance(self, jobs: Sequence[Job], tokens: int) -> list[Prediction | None]:
        """Processes about `tokens` more tokens of each text. An unfinished one gets None, and must be submitted again.

        The backbone runs once on all the texts, and then the head once for each client, whose jobs must be adjacent.
        """
        model, windows = self.model, max(1, tokens // self.model.backbone.window)
        progress = list(map(self._resume, jobs))
        parts = [each.text.part(each.windows_read, each.windows_read + windows) for each in progress]
        encoded, scores = features.encode_tokenized(model, parts, backbones.SERVING_BUCKETS), []
        for _, pairs in itertools.groupby(zip(jobs, encoded), lambda pair: id(pair[0].client)):
            client_jobs, texts = zip(*pairs)
            scores += inference.scores(model, texts, client_jobs[0].client)
        return [
            self._finish(job, _Progress(each.text, each.windows_read + windows, [*each.scores, new]))
            for job, each, new in zip(jobs, progress, scores)
        ]

    def _resume(self, job: Job) -> _Progress:
        if job.number in self._unfinished:
            return self._unfinished.pop(job.number)
        return _Progress(features.tokenize(self.model, [job.text])[0], 0, [])

    def _finish(self, job: Job, progress: _Progress) -> Prediction | None:
        if progress.windows_read < len(progress.text.windows):
            self._unfinished[job.number] = progress
            return None
        return self.model.task_definition.predict(self.model.labels, progress.text, np.concatenate(progress.scores))

    def _digest(self, sketch: Sketch) -> tuple[Digest, dict[str, str]]:
        client = inference.embed_client(self.model, self.model.vocabulary.count(sketch))
        warning = inference.warning(self.model, sketch, client)
        return Digest(self.fingerprint, client.to_bytes()), {"warning": warning} if warning else {}

    def add(self, body: bytes) -> dict[str, str]:
        sketch = stored.parsed(body, Sketch)
        digest, warning = self._digest(sketch)
        return self._clients.add(sketch, digest) | warning

    def replace(self, name: str, body: bytes) -> dict[str, str] | None:
        sketch = stored.parsed(body, Sketch)
        digest, warning = self._digest(sketch)
        if not self._clients.replace(name, sketch, digest):
            return None
        return {"id": name} | warning | ({} if self._clients.scrub() else {"detail": registry.NOT_YET_ERASED})

    def update_digest(self, name: str, old: Digest) -> Digest | None:
        if (sketch := self._clients.sketch(name)) is None:
            return None
        new = self._digest(sketch)[0]
        self._clients.update_digest(name, old, new)
        return new

    def coverage(self, name: str) -> dict[str, Any] | None:
        if (sketch := self._clients.sketch(name)) is None:
            return None
        return {"id": name} | usage.coverage(self.model, sketch)
