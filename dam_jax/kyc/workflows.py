"""`train`: check the input, then take a run folder through its stages."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from dam_jax.data import counting, documents
from dam_jax.data.corpora import Location
from dam_jax.errors import InputError
from dam_jax.kyc import clients, features, heads, shares, stages, trunks, trust, virtual, vocabulary
from dam_jax.kyc import model as kyc_model
from dam_jax.kyc import settings as kyc_settings
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.stages import Lessons
from dam_jax.kyc.tasks import TASKS
from dam_jax.training import descent, loop, machine, runs, samples

_log = logging.getLogger(__name__)

_DEFAULTS = dataclasses.asdict(Settings())
_PARTS = 3  # of the training clients; each fold holds one out
_TAGGER_DEPTH = 0.75  # a frozen BERT's last layers serve its pretraining task, and tag worse


def train(
    task: str,
    folder: Location | Sequence[Location],
    out: epath.PathLike,
    *,
    model: str | None = None,
    hold_out: Collection[str] = (),
    settings: Settings | None = None,
    seed: int = 0,
) -> None:
    """Trains on the clients in `folder`, into the run folder `out`. Calling it again resumes it.

    `model` may be a finished run whose trunk was trained. Then only new heads are.
    """
    if task not in TASKS:
        raise InputError(f"unknown task {task}; it is one of {', '.join(TASKS)}")
    parent = _parent(epath.Path(model), task) if model and runs.exists(epath.Path(model)) else None
    accelerator = jax.default_backend() != "cpu"
    settings = kyc_settings.resolved(settings or Settings(), task, accelerator, parent and parent.settings)
    trained = bool(settings.fine_tune or parent)
    rows = clients.for_training(folder, task, hold_out, settings.rows_per_client, frozen=not trained)
    labels = TASKS[task].labels([row for each in rows.values() for row in each.train + each.reserve])
    if task != "lm" and len(labels) < 2:
        raise InputError(f"the training clients have only the label {labels[0]!r}; {task} needs at least two")
    if parent and (parent.labels, parent.clients) != (labels, list(rows)):
        raise InputError(f"{model} was trained on other clients or labels; new heads need the same")

    folds = min(settings.folds or 0, len(rows)) if settings.head == heads.COUNTS and len(rows) > 1 else 0
    plan = {"trunk": settings.trunk_steps or 0} if settings.fine_tune else {}
    plan |= dict.fromkeys((*(f"fold_{i}" for i in range(folds)), "head"), settings.head_steps or 0)
    data: dict[str, Any] = {"clients": {name: documents.fingerprint(a + b) for name, (a, b) in rows.items()}}
    data |= {"parent": parent.fingerprint()} if parent else {}
    name, target = model or kyc_settings.default_model(task, trained), epath.Path(out)
    run = runs.Run(kyc_model.KIND, task, name, labels, seed, dataclasses.asdict(settings), plan, data)
    if runs.is_finished(target, run, _DEFAULTS):
        return
    start = parent._replace(settings=settings) if parent else _untrained(run, settings, rows)
    with runs.writing(target, run, _DEFAULTS):
        _log.info("training on %d clients", len(rows))
        if settings.fine_tune:
            whole = [virtual.Corpus(i, each.train, []) for i, each in enumerate(rows.values())]
            start = _train_trunk(start, whole, run, target)
        elif parent:
            start = start._replace(weights={heads.PLAIN: parent.weights[heads.PLAIN]})
        corpora = [virtual.Corpus(i, b, a) if b else virtual.Corpus(i, a, []) for i, (a, b) in enumerate(rows.values())]
        finished = _train_heads(start, corpora, run, target)
        if machine.is_writer():
            kyc_model.save(finished, target)
            shown = [row for turn in zip(*(each.train[: samples.MOST] for each in rows.values())) for row in turn]
            samples.write(target, [samples.Sample(row.text, row.label) for row in shown])


def _parent(folder: epath.Path, task: str) -> KycModel:
    parent = kyc_model.load(folder)
    if parent.task != task:
        raise InputError(f"{folder} was trained for {parent.task}, not for {task}")
    if parent.scale:
        raise InputError(f"{folder} has a frozen encoder; give --model that encoder, whose features are cached")
    return parent


def _untrained(run: runs.Run, settings: Settings, rows: dict[str, clients.Rows]) -> KycModel:
    known = vocabulary.build(
        [counting.sketch(row.text for row in each.train) for each in rows.values()], settings.vocabulary
    )
    assert settings.window is not None
    if run.system == "lm":
        trunk = trunks.new_lstm(run.model, len(known.words), settings.window, run.seed)
    else:
        trunk = trunks.bert(run.model, run.system == "classify", settings.window)
        share = _TAGGER_DEPTH if run.system == "ner" and not settings.fine_tune else 1
        trunk = trunks.first_layers(trunk, settings.encoder_layers or max(1, round(share * trunk.config.layers)))
    return KycModel(run.system, run.labels, list(rows), settings, known, trunk, {}, {}, {})


def _lessons(model: KycModel, corpora: Sequence[virtual.Corpus], seed: int) -> Lessons:
    if model.task == "ner" and model.settings.virtual_clients:
        corpora = virtual.with_recased(corpora, model.settings.recased)
    return Lessons(corpora, virtual.draw(model, corpora, seed))


def _descend(stage: loop.Stage, state: descent.Averaged, model: KycModel, run: runs.Run, folder: epath.Path) -> Any:
    key = jax.random.fold_in(jax.random.key(run.seed), list(run.stages).index(stage.name) + 2)
    saving = loop.Saving(folder, list(run.stages), model.settings.checkpoint_every, model.settings.checkpoint_seconds)
    return jax.device_get(loop.train(stage, state, key, saving).trained)


def _train_trunk(model: KycModel, corpora: Sequence[virtual.Corpus], run: runs.Run, folder: epath.Path) -> KycModel:
    weights = stages.new_weights(model, jax.random.key(run.seed))
    if model.task == "lm":
        weights = {heads.PLAIN: {"out": {"bias": np.log(model.vocabulary.rates).astype(np.float32)}}}
    elif model.settings.head == heads.COUNTS:  # it never moves the trunk, so it can wait
        weights = {heads.PLAIN: weights[heads.PLAIN]}
    model = model._replace(weights=weights)
    learned = _descend(*stages.trunk_stage(model, _lessons(model, corpora, run.seed), run.seed), model, run, folder)
    own = {heads.PLAIN: stages.tied(learned["trunk"], learned["heads"][heads.PLAIN])} if model.task == "lm" else {}
    return model._replace(trunk=model.trunk._replace(params=learned["trunk"]), weights=learned["heads"] | own)


def _train_heads(model: KycModel, corpora: Sequence[virtual.Corpus], run: runs.Run, folder: epath.Path) -> KycModel:
    """`model.weights` has the heads that were trained with the trunk, if any were."""
    lessons = _lessons(model, corpora, run.seed)
    _log.info("reading %d rows with the trunk, unless they are cached", sum(len(c.scored) for c in lessons.corpora))
    encoded = features.encode_once(model, [[row.text for row in corpus.scored] for corpus in lessons.corpora])
    if not model.weights:
        sample = np.concatenate([each.features for texts in encoded for each in texts[:100]])
        model = model._replace(scale={"centre": sample.mean(0), "spread": sample.std(0) + 1e-3 * sample.std()})
    fresh = stages.new_weights(model, jax.random.key(run.seed), model.weights.get(heads.PLAIN))
    start = model._replace(weights=fresh | model.weights)

    def fit(name: str, chosen: Sequence[virtual.Virtual]) -> KycModel:
        fitted = start
        if (model.task, model.settings.head) == ("classify", heads.COUNTS):
            tallies, owners = [each.tally for each in chosen], [each.corpus for each in chosen]
            fitted = start._replace(estimator=shares.fit(tallies, np.stack([each.shares for each in chosen]), owners))
        stage = stages.head_stage(name, fitted, lessons._replace(clients=chosen), encoded, run.seed)
        return fitted._replace(weights=_descend(*stage, model, run, folder))

    gains = []
    for part, name in enumerate(name for name in run.stages if name.startswith("fold")):
        held = [lessons.corpora[each.corpus].owner % _PARTS == part for each in lessons.clients]
        inside, outside = ([c for c, out in zip(lessons.clients, held) if out == side] for side in (False, True))
        gains += trust.gains(fit(name, inside), lessons._replace(clients=outside), encoded)
    if not gains:
        return fit("head", lessons.clients)
    level, means = trust.choose(gains), ", ".join(f"{gain:+.2f}" for gain in np.mean(gains, 0))
    _log.info("trusting sketches by %g: at %s, held-out clients gained %s", level, trust.LEVELS, means)
    return trust.with_level(fit("head", lessons.clients), level)
