"""`train` and `adapt`: check the input, then take a run folder through its stages."""

import dataclasses
import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from etils import epath

from dam_jax import models
from dam_jax.data import domains, sampling, words
from dam_jax.data.corpora import Location
from dam_jax.data.domains import Row
from dam_jax.errors import InputError
from dam_jax.style import model as style_model
from dam_jax.style import stages, strategies
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings
from dam_jax.style.systems import SYSTEMS, seq2seq
from dam_jax.style.systems.interface import Example
from dam_jax.training import loop, machine, runs, samples

_log = logging.getLogger(__name__)

_ADAPT_EPOCHS, _MIN_ADAPT_STEPS, _MAX_ADAPT_STEPS = 4, 10, 200
_HINT = "; --rename-label OLD=NEW makes them agree"
_DEFAULTS = dataclasses.asdict(Settings())

Shots = int | Literal["all"]


class _Target(NamedTuple):
    name: Any
    shots: list[Row]
    record: dict[str, Any]


def train(
    sources: Sequence[Location],
    out: epath.PathLike,
    *,
    model: str = "t5-small",
    settings: Settings | None = None,
    seed: int = 0,
    target: Location | None = None,
    shots: Shots | None = None,
) -> None:
    """Stage 1 and then `settings.strategy`, into the run folder `out`. Calling it again resumes it."""
    settings, folder = settings or Settings(), epath.Path(out)
    if (target is None) != (shots is None):
        raise InputError("--target and --shots go together")
    corpora = [_read_training_rows(source) for source in sources]
    strategy = strategies.check(settings.strategy, len(corpora), bool(shots))
    fingerprints = [domains.fingerprint(rows) for rows in corpora]
    if len(set(fingerprints)) < len(corpora):
        raise InputError("two of the source domains hold the same rows; they must differ")
    labels = domains.labels_of(corpora[0] if corpora else _read_training_rows(target or ""))
    for source, rows in zip(sources, corpora):
        if (own := domains.labels_of(rows)) != labels:
            raise InputError(f"{source} has the labels {_some(own)}, but {sources[0]} has {_some(labels)}{_HINT}")
    if target is not None and strategy.target == "never":
        _log.warning("%s uses no target data, so %s is not read", settings.strategy, target)
    drawn = None if target is None or strategy.target == "never" else _draw(target, shots or 0, labels, seed)

    plan = {"pretrain": settings.pretrain_steps, strategy.second_stage: settings.meta_steps}
    if drawn and strategy.target == "last":
        plan |= _adaptation(len(drawn.shots), settings, plan)
    data = {"sources": fingerprints} | ({"target": drawn.record} if drawn else {})
    run = runs.Run(style_model.KIND, "t5", model, labels, seed, dataclasses.asdict(settings), plan, data)
    if runs.is_finished(folder, run, _DEFAULTS):
        return
    backbone = models.load(model, seed, kinds=style_model.BACKBONES)
    backbone = backbone if settings.pretrained else backbone.with_random_weights(seed)
    start = StyleModel(labels, settings, backbone, {}, source_texts=style_model.sample_sources(corpora))
    examples = [_examples(start, rows) for rows in corpora]
    start = SYSTEMS[settings.loss].init(start, examples, jax.random.key(seed))
    own_data = [_domain(start, *pair) for pair in zip(sources, examples)]
    met, shot_data = _meet(start, drawn)
    if strategy.target == "throughout":
        start, own_data = met, own_data + shot_data
    second = [stages.pooled(own_data)] if strategy.pooled else own_data
    feeds = {"pretrain": (start, own_data), strategy.second_stage: (start, second)}
    shown = drawn.shots if drawn and drawn.shots else _few_of(corpora)
    _run_stages([feeds.get(name, (met, shot_data)) for name in plan], run, folder, shown)


def adapt(
    run: epath.PathLike,
    target: Location,
    out: epath.PathLike,
    *,
    shots: Shots,
    settings: Settings | None = None,
    seed: int = 0,
) -> None:
    """Fine-tunes a run on `shots` rows of the target's train split, into `out`. Settings default to the run's."""
    parent, inherited = style_model.describe(run)
    settings, folder = settings or inherited, epath.Path(out)
    for name in ("loss", "gumbel", "reranker"):
        if (was := getattr(inherited, name)) != getattr(settings, name):
            raise InputError(f"{run} was trained with {name} = {json.dumps(was)}, which adapting cannot change")
    drawn = _draw(target, shots, parent.labels, seed)
    data = parent.data | {"parent": runs.fingerprint(parent), "target": drawn.record}
    plan = _adaptation(len(drawn.shots), settings, parent.stages)
    child = runs.Run(
        parent.kind, parent.system, parent.model, parent.labels, seed, dataclasses.asdict(settings), plan, data
    )
    if not runs.is_finished(folder, child, _DEFAULTS):
        feed = _meet(style_model.load(run)._replace(settings=settings), drawn)
        _run_stages([feed] * len(plan), child, folder, drawn.shots)


def _few_of(corpora: Sequence[Sequence[Row]]) -> list[Row]:
    return [rows[i] for rows in corpora for i in sampling.draw_shots(rows, max(2, samples.MOST // len(corpora)), 0)]


def _draw(target: Location, shots: Shots, labels: list[str], seed: int) -> _Target:
    rows = _read_training_rows(target)
    if unknown := sorted(set(domains.labels_of(rows)) - set(labels)):
        raise InputError(f"{target} has the unknown label {unknown[0]!r}; the run's are {_some(labels)}{_HINT}")
    count = len(rows) if shots == "all" else shots
    if not 0 <= count <= len(rows):
        raise InputError(f"cannot draw {count} shots: {target} has {len(rows)} training rows")
    record = {"rows": domains.fingerprint(rows), "shots": count}
    return _Target(target, [rows[i] for i in sampling.draw_shots(rows, count, seed)], record)


def _meet(model: StyleModel, target: _Target | None) -> tuple[StyleModel, list[stages.Domain]]:
    """The model once it has seen the shots but taken no step, and the shots as training data."""
    if target is None or not target.shots:
        return model, []
    examples = _examples(model, target.shots)
    model = SYSTEMS[model.settings.loss].meet(model, examples)
    return model, [_domain(model, target.name, examples)]


def _adaptation(shots: int, settings: Settings, before: Mapping[str, int]) -> dict[str, int]:
    """The steps on the shots. Weights that come straight from meta-training first get the steps that they expect."""
    if not shots:
        return {"adapt": 0}
    by_epochs = min(max(math.ceil(_ADAPT_EPOCHS * shots / settings.batch_size), _MIN_ADAPT_STEPS), _MAX_ADAPT_STEPS)
    inner = {"inner": settings.inner_steps} if before.get("meta") and not before.get("adapt") else {}
    return inner | {"adapt": by_epochs if settings.adapt_steps is None else settings.adapt_steps}


def _some(labels: Sequence[str]) -> str:
    return ", ".join(labels[:6]) + ", ..." * (len(labels) > 6)


def _read_training_rows(domain: Location) -> list[Row]:
    rows = domains.read_split(domain, "train")
    if len(domains.labels_of(rows)) < 2:
        raise InputError(f"{domain} has only the label {rows[0].label!r}; a domain needs at least two")
    return rows


def _examples(model: StyleModel, rows: Sequence[Row]) -> list[Example]:
    return [Example(words.keys(row.text), model.label_number(row.label)) for row in rows]


def _domain(model: StyleModel, name: Any, examples: Sequence[Example]) -> stages.Domain:
    longest = model.buckets[-1]
    fitting = [example for example, length in zip(examples, seq2seq.lengths(model, examples)) if length <= longest]
    usable = SYSTEMS[model.settings.loss].select(model, fitting)
    labels = [example.label for example in usable]
    if lost := {example.label for example in examples} - set(labels):
        raise InputError(
            f"{name} has no {model.labels[min(lost)]!r} sentence of words within {longest} tokens; "
            "pass --sentences if its rows are whole reviews, or set longer buckets"
        )
    too_long = len(examples) - len(fitting)
    machine.announce()
    _log.info(
        "%s: training on %d of %d rows (%d are over %d tokens)", name, len(usable), len(examples), too_long, longest
    )
    return stages.Domain(usable, sampling.Pool.of(seq2seq.lengths(model, usable), labels, model.buckets))


def _run_stages(
    feeds: Sequence[tuple[StyleModel, Sequence[stages.Domain]]], run: runs.Run, folder: epath.Path, shown: Sequence[Row]
) -> None:
    """`feeds` has each stage's data, and its model but for the weights, which come from the stage before."""
    model = feeds[0][0]
    saving = loop.Saving(folder, list(run.stages), model.settings.checkpoint_every, model.settings.checkpoint_seconds)
    with runs.writing(folder, run, _DEFAULTS):
        for (name, steps), (own, data) in zip(run.stages.items(), feeds, strict=True):
            model = own._replace(backbone=model.backbone, critic=model.critic)
            if steps:
                stage, state = stages.STAGES[name](model, data, steps, run.seed)
                key = jax.random.fold_in(jax.random.key(run.seed), list(stages.STAGES).index(name))
                model = stages.with_weights(model, loop.train(stage, state, key, saving))
        if machine.is_writer():
            style_model.save(model, folder)
            samples.write(folder, [samples.Sample(row.text, row.label) for row in shown[: samples.MOST]])
