"""The two kinds of training stage: the backbone on windows of tokens, and the heads on cached features.

A batch has `Settings.groups` groups, each drawn from one virtual client. The plain head is trained alongside the chosen
one, on the same batches.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from dam_jax.kyc import backbones, features, heads, sketches
from dam_jax.kyc.backbones import TokenizedText
from dam_jax.kyc.features import Encoded
from dam_jax.kyc.heads import HeadBatch, layers
from dam_jax.kyc.heads.layers import Params
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.virtual import TrainingSet
from dam_jax.training import descent, machine
from dam_jax.training.loop import Stage
from dam_kernels import sparse_counts

_BACKBONE_STREAM, _HEAD_STREAM = 0, 1  # random streams; stored runs need these values to resume
_EMBEDDING = "embedding"  # the key of a frozen backbone's embedding, when the heads' output layer is tied to it

DrawGroup = Callable[[int, np.random.Generator], Any]  # from a virtual client's index to its group in a batch


def new_weights(model: KycModel, key: jax.Array, plain: Params | None = None) -> Params:
    """Initialises the chosen head, and the plain head unless it is given."""
    settings = model.settings
    sizes = heads.Sizes(
        features=model.backbone.width,
        classes=model.backbone.config.vocab_size if model.predicts_words else len(model.labels),
        sketch=sketches.KINDS[settings.sketch].size(model),
        sketch_hidden=settings.sketch_hidden,
        digest=settings.digest,
        hidden=settings.hidden or 0,
        experts=len(model.clients),
        expert_kernels=not model.predicts_words,
    )
    plain = plain or model.head(heads.PLAIN).init(jax.random.fold_in(key, 0), sizes)
    chosen = model.head(settings.head).init(jax.random.fold_in(key, 1), sizes, plain)
    if settings.unigram_share:
        chosen = chosen | {"unigram_share": np.array(settings.unigram_share, np.float32)}
    return {settings.head: chosen, heads.PLAIN: plain}


def heads_with_ties(model: KycModel, trained: Params) -> Params:
    """The heads from a backbone stage's weights, with the embedding filled in as any tied output kernel."""
    embedding = trained["trunk"]["embedding"] if model.task_definition.encoder.tied_output else None
    return {name: layers.tied(params, embedding) for name, params in trained["heads"].items()}


def backbone_stage(model: KycModel, data: TrainingSet, seed: int) -> tuple[Stage, descent.Averaged]:
    """Trains the backbone with whichever heads `model.weights` has."""
    settings, backbone = model.settings, model.backbone
    texts = [features.tokenize(model, [row.text for row in pool.scored]) for pool in data.pools]
    targets, client_features = _targets(model, data, texts), _client_features(model, data)
    network, positions_per_window = backbone.network(settings.dropout), 1 if backbone.pooled else backbone.window
    # Each client's (row, window) pairs. Sampling these uniformly weights a row by its number of windows.
    windows_by_client = [
        [(row, window) for row in client.rows for window in range(len(texts[client.pool][row].windows))]
        for client in data.clients
    ]

    def draw_group(index: int, rng: np.random.Generator) -> Any:
        pool, available = data.clients[index].pool, windows_by_client[index]
        windows, batch_targets = [], np.full((settings.trunk_rows, positions_per_window), -1, np.int32)
        for window_targets, drawn in zip(batch_targets, rng.integers(len(available), size=settings.trunk_rows)):
            row, window_index = available[drawn]
            *earlier, window = texts[pool][row].windows[: window_index + 1]
            first_unit = sum(len(each.unit_positions) for each in earlier)
            positions = window.unit_positions
            window_targets[positions] = targets[pool][row][first_unit : first_unit + len(positions)]
            windows.append(window)
        tokens, mask = backbones.padded(windows, backbone.window)
        return tokens, mask, HeadBatch(batch_targets.ravel(), client_features[index], data.pools[pool].owner)

    def loss(weights: Params, group: Any, key: jax.Array) -> jax.Array:
        tokens, mask, batch = group
        states = backbones.states(network, backbone.pooled, weights["trunk"], tokens, mask, key)
        return _heads_loss(model, heads_with_ties(model, weights), states.reshape(-1, backbone.width), batch)

    batch_at = _batches(model, draw_group, list(map(len, windows_by_client)), (seed, _BACKBONE_STREAM))
    step, state = _start(loss, {"trunk": backbone.params, "heads": model.weights}, {}, _backbone_optimizer(model))
    return Stage("trunk", settings.trunk_steps or 0, step, batch_at), state


def head_stage(
    name: str, model: KycModel, data: TrainingSet, encoded: Sequence[Sequence[Encoded]], seed: int
) -> tuple[Stage, descent.Averaged]:
    """Trains the heads on the features that the backbone gave each pool's rows."""
    settings, texts = model.settings, [[row.text for row in rows] for rows in encoded]
    targets, client_features = _targets(model, data, texts), _client_features(model, data)
    tables = [sketches.word_table(model, client.counts) for client in data.clients]
    # The cumulative number of units over each client's rows.
    row_ends = [np.cumsum([texts[client.pool][row].units for row in client.rows]) for client in data.clients]
    all_units = sum(text.units for pool_texts in texts for text in pool_texts)
    penalty = (settings.weight_penalty or 0) * model.backbone.width / all_units

    def draw_group(index: int, rng: np.random.Generator) -> Any:
        client, ends = data.clients[index], row_ends[index]
        drawn = rng.integers(ends[-1], size=settings.head_units)
        in_rows = np.searchsorted(ends, drawn, side="right")
        # Each unit's row, and its position in that row, counted from the end.
        units = list(zip(client.rows[in_rows].tolist(), (drawn - ends[in_rows]).tolist()))
        unit_features = np.stack([encoded[client.pool][row].features[position] for row, position in units])
        batch_targets = np.array([targets[client.pool][row][position] for row, position in units], np.int32)
        words = [texts[client.pool][row].words[position] for row, position in units] if model.word_lookup else []
        word_features = sketches.word_features(model, tables[index], words, len(units))
        batch = HeadBatch(batch_targets, client_features[index], data.pools[client.pool].owner, word_features)
        return features.standardised(model, unit_features), batch

    def loss(weights: Params, group: Any, key: jax.Array) -> jax.Array:
        trained = {name: weights[name] for name in model.weights}
        with_ties = {name: layers.tied(params, weights.get(_EMBEDDING)) for name, params in trained.items()}
        total = _heads_loss(model, with_ties, *group)
        return total + penalty * layers.squared_output_weights(trained) if penalty else total

    batch_at = _batches(model, draw_group, [ends[-1] for ends in row_ends], (seed, _HEAD_STREAM))
    frozen = {} if model.shared_embedding is None else {_EMBEDDING: model.shared_embedding}
    step, state = _start(loss, model.weights, frozen, _adam(settings, settings.head_rate))
    return Stage(name, settings.head_steps or 0, step, batch_at), state


def _heads_loss(model: KycModel, weights: Params, unit_features: jax.Array, batch: HeadBatch) -> Any:
    plain = weights[heads.PLAIN]
    return sum(model.head(name).loss(params, unit_features, batch, plain) for name, params in weights.items())


def _adam(settings: Settings, learning_rate: Any, drop_step: int | None = None) -> descent.Optimizer:
    return descent.adam(learning_rate, settings.warmup_steps, settings.clip_norm, drop_step)


def _backbone_optimizer(model: KycModel) -> descent.Optimizer:
    """Adam, with the heads at their own learning rate.

    At the backbone's small learning rate a new head learns so slowly that the backbone shifts towards the majority
    class instead, and forgets its pretraining.
    """
    settings = model.settings
    assert settings.head_rate is not None and settings.trunk_rate is not None
    optimizer = _adam(settings, settings.trunk_rate, settings.trunk_slowdown)
    # A language model's head is tied to its backbone. Runs begun under word rule 1 had one learning rate, and keep it.
    if model.predicts_words or model.vocabulary.word_rule == 1:
        return optimizer
    return descent.faster_on("heads", settings.head_rate / settings.trunk_rate, optimizer)


def _start(loss: Any, weights: Params, frozen: Params, optimizer: descent.Optimizer) -> tuple[Any, descent.Averaged]:
    weights, frozen = jax.tree.map(np.array, (weights, frozen))  # copies: the loop donates its buffers
    return descent.averaged(*descent.start(descent.over_groups(loss, machine.mesh()), weights, frozen, optimizer))


def _batches(
    model: KycModel, draw_group: DrawGroup, client_sizes: Sequence[int], seed: tuple[int, int]
) -> Callable[[int], Any]:
    """The function from a step to its batch. A virtual client is sampled in proportion to its size."""
    probabilities = np.array(client_sizes) / sum(client_sizes)

    def batch_at(step: int) -> Any:
        rng = np.random.default_rng((*seed, step))
        chosen = rng.choice(len(probabilities), model.settings.groups, p=probabilities)
        groups = [draw_group(index, rng) for index in chosen]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *groups)

    return batch_at


def _targets(model: KycModel, data: TrainingSet, texts: Sequence[Sequence[TokenizedText]]) -> list[list[np.ndarray]]:
    """The units' classes, indexed by pool and then by row."""
    targets_of = model.task_definition.targets
    return [
        [targets_of(model.labels, model.vocabulary, row, text) for row, text in zip(pool.scored, pool_texts)]
        for pool, pool_texts in zip(data.pools, texts)
    ]


def _client_features(model: KycModel, data: TrainingSet) -> list[np.ndarray]:
    """Each virtual client's features, dense: for the few clients in a batch, a matmul is faster than a scatter."""
    if set(model.weights) == {heads.PLAIN}:
        return [np.zeros(1)] * len(data.clients)

    def as_vector(client_features: Any) -> np.ndarray:
        is_sparse = isinstance(client_features, sparse_counts.Sketches)
        return np.asarray(sparse_counts.dense(client_features)[0] if is_sparse else client_features)

    return [as_vector(sketches.client_features(model, client.counts)) for client in data.clients]
