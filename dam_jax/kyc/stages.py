"""The two kinds of training stage: the trunk on windows of tokens, and the heads on cached features.

Each group of a batch is one virtual client. The plain head learns beside the chosen one, from the same batches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dam_jax.kyc import corrections, features, heads, sketches, trunks
from dam_jax.kyc.dense_layers import Params
from dam_jax.kyc.features import Encoded
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.tasks import TASKS
from dam_jax.kyc.virtual import Corpus, Virtual
from dam_jax.kyc.windows import Cut
from dam_jax.training import descent
from dam_jax.training.loop import Stage
from dam_kernels import sparse_counts


class Lessons(NamedTuple):
    corpora: Sequence[Corpus]
    clients: Sequence[Virtual]


def new_weights(model: KycModel, key: jax.Array, plain: Params | None = None) -> Params:
    settings = model.settings
    classes, sketch = len(model.labels or model.vocabulary.words), sketches.KINDS[settings.sketch].size(model)
    widths = model.trunk.width, settings.hidden or 0
    sizes = heads.Sizes(
        model.task, *widths, classes, len(model.clients), sketch, settings.sketch_hidden, settings.digest
    )
    plain = plain or heads.init(heads.PLAIN, sizes, jax.random.fold_in(key, 0))
    return {settings.head: heads.init(settings.head, sizes, jax.random.fold_in(key, 1), plain), heads.PLAIN: plain}


def tied(trunk_params: Params, plain: Params) -> Params:
    """A language model's output layer is its embedding, for as long as the trunk trains."""
    return {"out": {"kernel": trunk_params["embedding"].T, "bias": plain["out"]["bias"]}}


def trunk_stage(model: KycModel, lessons: Lessons, seed: int) -> tuple[Stage, descent.Averaged]:
    """The trunk with whichever heads `model.weights` has."""
    settings, trunk = model.settings, model.trunk
    cuts = [features.cut(model, [row.text for row in corpus.scored]) for corpus in lessons.corpora]
    targets, evidence = _targets(model, lessons, cuts), _evidence(model, lessons)
    network, places = trunk.network(settings.dropout), 1 if trunk.pooled else trunk.window
    # A row is drawn as often as it has windows.
    windows = [[(row, w) for row in v.rows for w in range(len(cuts[v.corpus][row].windows))] for v in lessons.clients]

    def group(number: int, rng: np.random.Generator) -> Any:
        corpus, chosen = lessons.clients[number].corpus, []
        wanted = np.full((settings.trunk_rows, places), -1, np.int32)
        for own, i in zip(wanted, rng.integers(len(windows[number]), size=settings.trunk_rows)):
            row, w = windows[number][i]
            *before, window = cuts[corpus][row].windows[: w + 1]
            own[window.at] = targets[corpus][row][sum(len(each.at) for each in before) :][: len(window.at)]
            chosen.append(window)
        units = heads.Units(wanted.ravel(), None, evidence[number], lessons.corpora[corpus].owner)
        return *trunks.padded(chosen, trunk.window), units

    def loss(weights: Params, batch: Any, key: jax.Array) -> jax.Array:
        tokens, mask, units = batch
        x = trunks.states(network, trunk.pooled, weights["trunk"], tokens, mask, key).reshape(-1, trunk.width)
        own = {heads.PLAIN: tied(weights["trunk"], weights["heads"][heads.PLAIN])} if model.task == "lm" else {}
        return _loss(model.task, weights["heads"] | own, x, units)

    start = {"trunk": trunk.params, "heads": model.weights}
    batch_at = _batches(model, group, [len(each) for each in windows], (seed, 0))
    return _stage("trunk", model, loss, start, batch_at, settings.trunk_steps, settings.trunk_rate)


def head_stage(
    name: str, model: KycModel, lessons: Lessons, encoded: Sequence[Sequence[Encoded]], seed: int
) -> tuple[Stage, descent.Averaged]:
    settings, cuts = model.settings, [[each.cut for each in texts] for texts in encoded]
    targets, evidence = _targets(model, lessons, cuts), _evidence(model, lessons)
    tables = [sketches.word_table(model, each.tally) for each in lessons.clients]
    ends = [np.cumsum([cuts[v.corpus][row].units for row in v.rows]) for v in lessons.clients]

    penalty = (settings.weight_penalty or 0) * model.trunk.width / sum(each.units for own in cuts for each in own)

    def group(number: int, rng: np.random.Generator) -> Any:
        corpus, _, rows, _ = lessons.clients[number]
        drawn = rng.integers(ends[number][-1], size=settings.head_units)
        inside = np.searchsorted(ends[number], drawn, side="right")
        places = list(zip(rows[inside].tolist(), (drawn - ends[number][inside]).tolist()))  # counted from a row's end
        x = np.stack([encoded[corpus][row].features[at] for row, at in places])
        words = [cuts[corpus][row].words[at] for row, at in places] if sketches.reads_each_word(model) else []
        cues = corrections.cues(tables[number], model.vocabulary, words, len(x))
        wanted = np.array([targets[corpus][row][at] for row, at in places], np.int32)
        return features.standardised(model, x), heads.Units(
            wanted, cues, evidence[number], lessons.corpora[corpus].owner
        )

    def loss(weights: Params, batch: Any, key: jax.Array) -> jax.Array:
        return _loss(model.task, weights, *batch) + (penalty and penalty * heads.squared_outputs(weights))

    batch_at = _batches(model, group, [each[-1] for each in ends], (seed, 1))
    return _stage(name, model, loss, model.weights, batch_at, settings.head_steps, settings.head_rate)


def _loss(task: str, weights: Params, x: jax.Array, units: heads.Units) -> Any:
    return sum(heads.loss(name, task, weights, x, units) for name in weights)


def _stage(
    name: str, model: KycModel, loss: Any, start: Params, batch_at: Callable[[int], Any], steps: Any, rate: Any
) -> tuple[Stage, descent.Averaged]:
    rule = descent.adam(rate, model.settings.warmup_steps, model.settings.clip_norm)
    # Copied, since the loop donates its state and heads may share arrays.
    step, state = descent.averaged(*descent.start(descent.over_groups(loss), jax.tree.map(np.array, start), {}, rule))
    return Stage(name, steps, step, batch_at), state


def _batches(
    model: KycModel, group: Callable[[int, np.random.Generator], Any], sizes: Sequence[int], seed: tuple[int, int]
) -> Callable[[int], Any]:
    chances = np.array(sizes) / sum(sizes)

    def batch_at(step: int) -> Any:
        rng = np.random.default_rng((*seed, step))
        groups = [group(number, rng) for number in rng.choice(len(sizes), model.settings.groups, p=chances)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *groups)

    return batch_at


def _targets(model: KycModel, lessons: Lessons, cuts: Sequence[Sequence[Cut]]) -> list[list[np.ndarray]]:
    targets = TASKS[model.task].targets
    return [
        [targets(model.labels, model.vocabulary, *pair) for pair in zip(corpus.scored, own)]
        for corpus, own in zip(lessons.corpora, cuts)
    ]


def _evidence(model: KycModel, lessons: Lessons) -> list[np.ndarray]:
    """As vectors: a batch has few clients, and one product of their rows beats scattering each one's gradient."""
    if set(model.weights) == {heads.PLAIN}:
        return [np.zeros(1)] * len(lessons.clients)
    found = (sketches.evidence(model, each.tally) for each in lessons.clients)
    return [np.asarray(sparse_counts.dense(e)[0] if isinstance(e, sparse_counts.Sketches) else e) for e in found]
