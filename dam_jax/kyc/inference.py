"""From a sketch to a client's digest, once; and from texts and a digest to predictions."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from dam_jax.data.counting import Sketch
from dam_jax.kyc import corrections, features, heads, sketches, trunks
from dam_jax.kyc.corrections import WordTable
from dam_jax.kyc.features import Encoded
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.tasks import TASKS, Prediction
from dam_jax.kyc.vocabulary import Tally
from dam_jax.training import machine
from dam_kernels import sparse_counts

NO_KNOWN_WORD = "the sketch has no word that the model knows, stop words aside, so predictions ignore it"
TEXTS_PER_BATCH = 256
_UNITS = (1, 16, 64, 256)  # that a head takes at once; each is compiled once


class Client(NamedTuple):
    """What `register` returns. It belongs to the model that made it."""

    digest: np.ndarray  # empty for the plain head; float16, since a language model's has a number for every word
    table: WordTable

    @property
    def is_anonymous(self) -> bool:
        return not len(self.digest)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({"digest": self.digest, **self.table._asdict()})

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Client":
        arrays = safetensors.numpy.load(stored)
        return cls(arrays.pop("digest"), WordTable(**arrays))


ANONYMOUS = Client(np.zeros(0, np.float16), corrections.NO_WORDS)

_digest = partial(jax.jit, static_argnums=(0, 1))(heads.digest)


def client_of(model: KycModel, tally: Tally) -> Client:
    if not tally.counts @ model.vocabulary.is_content:
        return ANONYMOUS
    digest = _digest(model.settings.head, model.task, model.weights, sketches.evidence(model, tally))
    return Client(np.asarray(digest).astype(np.float16), sketches.word_table(model, tally))


def register(model: KycModel, sketch: Sketch) -> Client:
    """Fits the model to a client, with no training."""
    client = client_of(model, model.vocabulary.tally(sketch))
    if client.is_anonymous:
        logging.getLogger(__name__).warning(NO_KNOWN_WORD)
    return client


def predict(
    model: KycModel, texts: Iterable[str], client: Client | Sketch | None = None, *, batch: int = TEXTS_PER_BATCH
) -> Iterator[Prediction]:
    """One for each text. Reads `batch` texts ahead. With no client, the head that reads no sketch answers."""
    if isinstance(texts, str):
        raise TypeError("predict takes an iterable of texts; wrap a single string in a list")
    machine.announce()
    known, remaining = register(model, client) if isinstance(client, Sketch) else client or ANONYMOUS, iter(texts)
    chunks = iter(lambda: list(itertools.islice(remaining, batch)), [])
    return (each for chunk in chunks for each in decide(model, features.encode(model, chunk, trunks.QUICK), known))


@partial(jax.jit, static_argnums=(0, 1))
def _head(name: str, task: str, weights: Any, x: Any, digest: Any, cues: Any, words: Any) -> jax.Array:
    log_p = heads.log_probabilities(name, task, weights, x, digest.astype(x.dtype), cues)
    return jnp.take_along_axis(log_p, words[:, None], 1)[:, 0] if task == "lm" else log_p


def decide(model: KycModel, texts: Sequence[Encoded], client: Client) -> list[Prediction]:
    """For one client's texts, of which there is at least one."""
    by_text = zip(texts, scores(model, texts, client))
    return [TASKS[model.task].predict(model.labels, each.cut, own) for each, own in by_text]


def scores(model: KycModel, texts: Sequence[Encoded], client: Client) -> list[np.ndarray]:
    """Each text's log-probabilities, as `Task.predict` takes them."""
    name = heads.PLAIN if client.is_anonymous else model.settings.head
    x = features.standardised(model, np.concatenate([each.features for each in texts]))
    words = [word for each in texts for word in each.cut.words]
    cues = corrections.cues(client.table, model.vocabulary, words, len(x))
    columns = model.vocabulary.look_up(words) if model.task == "lm" else np.zeros(len(x), np.int32)
    found = []
    for part, size in trunks.batches(len(x), _UNITS):
        rows = np.arange(len(x))[part]
        at = np.resize(rows, size)
        log_p = _head(name, model.task, model.weights, x[at], client.digest, cues[at], columns[at])
        found.append(np.asarray(log_p)[: len(rows)])
    ends = np.cumsum([each.cut.units for each in texts])
    return np.split(np.concatenate(found or [np.zeros((0, len(model.labels)))]), ends[:-1])


def warm_up(model: KycModel) -> None:
    """Compiles every shape that `register` and `predict` can need."""
    for length in trunks.QUICK.lengths_to(model.trunk.window):
        for rows in trunks.QUICK.rows_for(length):
            list(trunks.features(model.trunk, [trunks.Window([0] * length, [0])] * rows, trunks.QUICK))
    known = list(itertools.compress(model.vocabulary.words, model.vocabulary.is_content))
    for power in range((len(known) // sparse_counts.BLOCK).bit_length() + 1):
        counts = dict.fromkeys(known[: (sparse_counts.BLOCK << power) - 1], 1)
        sketch = Sketch(texts=1, words=len(counts), counts=counts, summary=["a"])
        client = client_of(model, model.vocabulary.tally(sketch))
    word = features.encode(model, ["a"], trunks.QUICK)
    for size, each in itertools.product(_UNITS, (client, ANONYMOUS)):
        decide(model, word * size, each)
