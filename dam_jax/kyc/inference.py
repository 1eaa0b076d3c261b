"""Registration, which turns a sketch into a digest (the client embedding), and prediction with that digest."""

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
from dam_jax.kyc import backbones, features, heads, sketches, word_tables
from dam_jax.kyc.features import Encoded
from dam_jax.kyc.heads import counts as counts_head
from dam_jax.kyc.heads import layers
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.tasks.interface import Prediction
from dam_jax.kyc.vocabulary import WordCounts
from dam_jax.kyc.word_tables import WordTable
from dam_jax.runs import announcements
from dam_kernels import sparse_counts

NO_KNOWN_WORD = "the sketch has no word that the model knows, stop words aside, so predictions ignore it"
TEXTS_PER_BATCH = 256
_HEAD_BATCHES = (1, 16, 64, 256)  # the numbers of units that a head is compiled for


class Client(NamedTuple):
    """What `register` returns. It belongs to the model that made it."""

    digest: np.ndarray  # empty without a sketch; float16, since a language model's has an entry for every word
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


ANONYMOUS = Client(np.zeros(0, np.float16), word_tables.EMPTY)


@partial(jax.jit, static_argnums=0)
def _digest(head: heads.Head, params: Any, client_features: Any) -> jax.Array:
    return head.digest(params, client_features)


def embed_client(model: KycModel, counts: WordCounts) -> Client:
    if not (counts.cased if model.reads_any_word else counts.by_column @ model.vocabulary.is_content):
        return ANONYMOUS
    digest = _digest(model.head(), model.weights[model.settings.head], sketches.client_features(model, counts))
    return Client(np.asarray(digest).astype(np.float16), sketches.word_table(model, counts))


def format_warning(model: KycModel, sketch: Sketch) -> str | None:
    if sketch.version >= model.vocabulary.word_rule:
        return None
    return "the sketch has format 1, which splits words wrongly in Hindi and other scripts; run dam kyc sketch again"


def warning(model: KycModel, sketch: Sketch, client: Client) -> str | None:
    return NO_KNOWN_WORD if client.is_anonymous else format_warning(model, sketch)


def register(model: KycModel, sketch: Sketch) -> Client:
    """Adapts the model to a client by one forward pass, with no gradient steps.

    Args:
        model: What `load` returned.
        sketch: The client's word counts. If the model knows none of its words, or was trained on a newer format,
            there is a warning.

    Returns:
        What `predict` needs of the client.

    >>> register(kyc.load(kyc_run), kyc.sketch(["joy", "more joy"])).is_anonymous
    False
    """
    client = embed_client(model, model.vocabulary.count(sketch))
    if message := warning(model, sketch, client):
        logging.getLogger(__name__).warning(message)
    return client


def predict(
    model: KycModel, texts: Iterable[str], client: Client | Sketch | None = None, *, batch: int = TEXTS_PER_BATCH
) -> Iterator[Prediction]:
    """Predicts for each of one client's texts.

    Args:
        model: What `load` returned.
        texts: They are read `batch` at a time, so the iterable may be endless.
        client: What `register` returned, or a sketch to register first. Without one, no sketch is used.
        batch: How many texts are read ahead.

    Returns:
        An iterator with a dictionary for each text. docs/guides/kyc.md lists its keys for each task.

    >>> [answer["label"] for answer in predict(kyc.load(kyc_run), ["bax is joy", "bax is woe"])]
    ['up', 'down']
    """
    if isinstance(texts, str):
        raise TypeError("predict takes an iterable of texts; wrap a single string in a list")
    announcements.announce()
    registered = register(model, client) if isinstance(client, Sketch) else client or ANONYMOUS
    return _predictions(model, iter(texts), registered, batch)


def _predictions(model: KycModel, texts: Iterator[str], client: Client, batch: int) -> Iterator[Prediction]:
    while chunk := list(itertools.islice(texts, batch)):
        yield from predict_encoded(model, features.encode(model, chunk, backbones.SERVING_BUCKETS), client)


def predict_encoded(model: KycModel, texts: Sequence[Encoded], client: Client) -> list[Prediction]:
    """Predictions for one client's texts, of which there must be at least one."""
    predict_one = model.task_definition.predict
    return [predict_one(model.labels, each.text, log_p) for each, log_p in zip(texts, scores(model, texts, client))]


@partial(jax.jit, static_argnums=0)
def _head_scores(
    head: heads.Head, weights: Any, embedding: Any, digest: Any, unit_features: Any, word_features: Any, classes: Any
) -> jax.Array:
    """Log-probabilities. With `classes`, only those of the targets, since a whole vocabulary's are slow to transfer."""
    params, plain = (layers.tied(each, embedding) for each in weights)
    digest = digest.astype(unit_features.dtype)
    log_p = head.log_probabilities(params, unit_features, digest, plain, word_features)
    if classes is None:
        return log_p
    target_log_p = jnp.take_along_axis(log_p, classes[:, None], 1)
    if counts_head.MIXES_WITH_PLAIN not in params:
        return target_log_p[:, 0]
    plain_log_p = heads.get(heads.PLAIN).log_probabilities(plain, unit_features, digest, plain, word_features)
    return jnp.hstack([target_log_p, jnp.take_along_axis(plain_log_p, classes[:, None], 1)])


def scores(model: KycModel, texts: Sequence[Encoded], client: Client) -> list[np.ndarray]:
    """Each text's log-probabilities, as `Task.predict` takes them."""
    name = heads.PLAIN if client.is_anonymous else model.settings.head
    weights = model.weights[name], model.weights[heads.PLAIN]
    score = partial(_head_scores, model.head(name), weights, model.shared_embedding, client.digest)
    unit_features = features.standardised(model, np.concatenate([each.features for each in texts]))
    units, words = len(unit_features), [word for each in texts for word in each.text.words]
    word_features = sketches.word_features(model, client.table, words, units)
    classes = np.array([i for each in texts for i in each.text.classes], np.int32) if model.predicts_words else None

    by_batch = []
    for part, size in backbones.batches(units, _HEAD_BATCHES):
        rows = np.arange(units)[part]
        padded = np.resize(rows, size)
        log_p = score(unit_features[padded], word_features[padded], None if classes is None else classes[padded])
        by_batch.append(np.asarray(log_p)[: len(rows)])
    ends = np.cumsum([each.text.units for each in texts])
    return np.split(np.concatenate(by_batch or [np.zeros((0, len(model.labels)))]), ends[:-1])


def warm_up(model: KycModel) -> None:
    """Compiles every shape that `register` and `predict` can need."""
    buckets = backbones.SERVING_BUCKETS
    for length in buckets.lengths_up_to(model.backbone.window):
        for rows in buckets.batch_sizes_for(length):
            list(backbones.features(model.backbone, [backbones.Window([0] * length, [0])] * rows, buckets))
    known = list(itertools.compress(model.vocabulary.words, model.vocabulary.is_content))
    for power in range((len(known) // sparse_counts.BLOCK).bit_length() + 1):
        counts = dict.fromkeys(known[: (sparse_counts.BLOCK << power) - 1], 1)
        sketch = Sketch(texts=1, words=len(counts), counts=counts, summary=["a"])
        client = embed_client(model, model.vocabulary.count(sketch))
    one_word = features.encode(model, ["a"], buckets)
    for size, each in itertools.product(_HEAD_BATCHES, (client, ANONYMOUS)):
        predict_encoded(model, one_word * size, each)
