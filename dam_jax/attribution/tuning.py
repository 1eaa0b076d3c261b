"""Fine-tunes a model on a file's rows, and records the run so that it can be differentiated."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import lax

from dam_jax import models, training
from dam_jax.attribution import batching, examples
from dam_jax.attribution.examples import Example
from dam_jax.attribution.settings import Settings
from dam_jax.attribution.tables import Row
from dam_jax.errors import InputError
from dam_jax.models import language, pretrained
from dam_jax.models.language import packing
from dam_jax.models.language.packing import Packed
from dam_jax.training import machine

_COMPILE_TOKENS = {True: 4_000, False: 500_000}  # on a CPU, and on an accelerator
_QUERY_TOKENS = 512  # the target length of a sequence of packed queries
_ACTIVATION_BYTES = 400  # per token, layer and unit of width, under second derivatives


def precision() -> AbstractContextManager[None]:
    """TF32 on a GPU, and three bfloat16 passes on a TPU."""
    return jax.default_matmul_precision("high")


class Tuning:
    """A fine-tuning job, whose runs share their compiled steps. The constructor only validates the input."""

    def __init__(self, settings: Settings, rows: Sequence[Row], queries: Sequence[Row]) -> None:
        model = models.load(settings.model, kinds=pretrained.DECODERS)
        self.examples, self.queries = (examples.of_rows(model, table, settings) for table in (rows, queries))
        self.token_counts = np.array([len(example.scored) for example in self.examples])
        if not self.token_counts.any():
            raise InputError(f"no training row has a token to score; the first is {rows[0].location}")
        if empty := next((row for row, example in zip(queries, self.queries) if not len(example.scored)), None):
            raise InputError(
                f"{empty.location}: this query has no token to score; a text needs two, and a chat an answer"
            )

        self.settings, self._key = settings, jax.random.key(settings.seed)
        self.model = (
            model if settings.all_weights else language.with_lora(model, settings.rank, key=self._key)
        ).on_device()
        self.mask = settings.all_weights or language.select(self.model, parts=("lora",))
        self.batches = batching.Batches(self.examples, settings, _COMPILE_TOKENS[jax.default_backend() == "cpu"])
        self.slot_rows = [self.batches.slot_rows(number) for number in range(len(self.batches))]
        self.learning_rates = _learning_rates(settings, len(self.batches))

        longest = max(len(example.tokens) for example in (*self.examples, *self.queries))
        activations = _ACTIVATION_BYTES * model.config.layers * model.config.width * max(self.batches.longest, longest)
        self._losses = packing.losses(model, longest, recompute=activations > machine.device_memory() / 2)
        self.query_loss = jax.jit(self._query_loss)

    def record(
        self,
        eps_root: float,
        weights: Sequence[np.ndarray] | None = None,
        *,
        steps: Sequence[int] | None = None,
        learning_rate: float | None = None,
        folder: Path | None = None,
        keeps_checkpoints: bool = False,
    ) -> training.Run:
        """`steps` lists the batches to train on, in order. A trial uses a few, at a constant `learning_rate`."""
        learning_rates = (
            self.learning_rates if learning_rate is None else np.full_like(self.learning_rates, learning_rate)
        )
        batches = self.batches if steps is None else self.batches.subset(steps)
        hyper = {"learning_rates": learning_rates, "eps_root": eps_root}
        options: dict[str, Any] = {
            "checkpoints": None if keeps_checkpoints else 1,
            "show_progress": learning_rate is None,
        }
        return self._first_step.rerecord(weights, hyper, batches=batches, folder=folder, **options)

    @functools.cached_property
    def _first_step(self) -> training.Run:
        """A one-step run that holds the compiled programs. All other runs are rerecorded from it."""
        return training.record(
            lambda params, batch, key, hyper: self._losses(params, batch),
            self.model.params,
            [self.batches[0]],
            self._key,
            optimizer=self._optimizer,
            hyper={"learning_rates": self.learning_rates, "eps_root": 1.0},
            mask=self.mask,
            microbatches=self.settings.microbatches,
            show_progress=False,
        )

    def row_scores(self, scores: Sequence[np.ndarray], steps: Sequence[int] | None = None) -> np.ndarray:
        """`[rows, queries]`: the sums over each row's tokens, and over the epochs."""
        found = np.zeros((len(self.examples), scores[0].shape[-1]))
        for step_scores, number in zip(scores, range(len(scores)) if steps is None else steps):
            rows = self.slot_rows[number]
            np.add.at(found, rows[rows >= 0], step_scores[rows >= 0])
        return found

    def token_scores(self, scores: Sequence[np.ndarray], wanted: set[int]) -> dict[int, np.ndarray]:
        """For each wanted row, its scores `[scored tokens, queries]`."""
        found: dict[int, Any] = dict.fromkeys(wanted, 0)
        for step_scores, rows in zip(scores, self.slot_rows):
            for row in wanted.intersection(rows.ravel().tolist()):
                found[row] = found[row] + step_scores[rows == row]
        return found

    def losses_of(self, params: Any, queries: Packed) -> np.ndarray:
        return np.array([self.query_loss(params, Packed(*leaves)) for leaves in zip(*queries)], float)

    def _query_loss(self, params: Any, query: Packed) -> jax.Array:
        if len(query.tokens) == 1:
            return self._losses(params, query).sum()
        of_sequence = jax.checkpoint(
            lambda sequence: self._losses(params, Packed(*(leaf[None] for leaf in sequence))).sum()
        )
        return lax.map(of_sequence, query).sum()

    def _optimizer(self, hyper: dict[str, Any]) -> optax.GradientTransformation:
        learning_rates, decay = hyper["learning_rates"], self.settings.weight_decay
        return optax.adamw(lambda count: learning_rates[count], eps_root=hyper["eps_root"], weight_decay=decay)


def pack_separately(queries: Sequence[Example]) -> Packed:
    """Packs each query separately, for `queries=`. `Tuning.query_loss` then gives each one's mean token loss."""
    bins = [[number] for number in range(len(queries))]
    return Packed(*(leaf[:, None] for leaf in batching.pack(queries, bins, batching.shape_of(queries, bins))))


def pack_as_one(queries: Sequence[Example]) -> Packed:
    """Packs all the queries as a single one, whose loss is the mean of their losses."""
    lengths = np.array([len(query.tokens) for query in queries])
    bins = batching.balanced_bins(
        range(len(queries)), lengths, min(len(queries), math.ceil(lengths.sum() / _QUERY_TOKENS))
    )
    packed = batching.pack(queries, bins, batching.shape_of(queries, bins))
    return Packed(*(leaf[None] for leaf in packed._replace(loss_scales=packed.loss_scales / len(queries))))


def _learning_rates(settings: Settings, steps: int) -> np.ndarray:
    """A warm-up and a decay that never reach zero, since the rows of such a step would have almost no effect."""
    warmup = int(settings.warmup * steps)
    done = np.arange(steps - warmup) / (steps - warmup)
    decay = {"linear": 1 - done, "cosine": (1 + np.cos(np.pi * done)) / 2, "constant": np.ones_like(done)}
    return settings.peak_learning_rate * np.append(np.arange(1, warmup + 1) / (warmup + 1), decay[settings.schedule])
