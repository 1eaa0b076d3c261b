"""`train` and `adapt`: check the input, then take a run folder through its stages."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from etils import epath

from dam_jax.data import domains, sampling, words
from dam_jax.data.corpora import Location
from dam_jax.data.domains import Row
from dam_jax.errors import InputError
from dam_jax.style import model as style_model
from dam_jax.style import stages, strategies, systems
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings
from dam_jax.style.systems.interface import TARGET, Example
from dam_jax.training import loop, machine, runs, samples

_log = logging.getLogger(__name__)

# What the weights' shapes and meaning depend on.
_FIXED = (
    "system",
    "loss",
    "gumbel",
    "reranker",
    "vocabulary",
    "embedding",
    "hidden",
    "style_width",
    "filters",
    "layers",
)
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
    model: str | None = None,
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
    if strategy.second_stage == "meta" and not systems.of(settings).meta_learns:
        raise InputError(
            f"{settings.system} has no {settings.strategy}, which needs one frozen classifier; controlgen has"
        )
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
    model = _model_name(model, settings)
    run = runs.Run(style_model.KIND, settings.system, model, labels, seed, dataclasses.asdict(settings), plan, data)
    if runs.is_finished(folder, run, _DEFAULTS):
        return
    start = StyleModel(labels, settings, None, {}, source_texts=style_model.sample_sources(corpora))
    examples = [_examples(start, rows) for rows in corpora]
    start = systems.of(settings).init(start, model, examples, seed)
    own_data = [_domain(start, source, own, number) for number, (source, own) in enumerate(zip(sources, examples))]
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
    for name in _FIXED:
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


def _model_name(given: str | None, settings: Settings) -> str:
    if settings.system == "t5":
        return given or ("t5-base" if settings.preset == "paper" else "t5-small")
    if given:
        _log.warning("%s starts from random weights, so the model %s is not read", settings.system, given)
    return ""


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
    model = systems.of(model.settings).meet(model, examples)
    return model, [_domain(model, target.name, examples, TARGET)]


def _adaptation(shots: int, settings: Settings, before: Mapping[str, int]) -> dict[str, int]:
    """The steps on the shots. Weights that come straight from meta-training first get the steps that they expect."""
    if not shots:
        return {"adapt": 0}
    by_epochs = systems.of(settings).schedule.adapt_steps(shots, settings.batch_size)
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


def _domain(model: StyleModel, name: Any, examples: Sequence[Example], number: int) -> stages.Domain:
    system, longest = systems.of(model.settings), model.buckets[-1]

    def lengths(chosen: Sequence[Example]) -> list[int]:
        return system.lengths(model, [example.words for example in chosen])

    fitting = [example for example, length in zip(examples, lengths(examples)) if length <= longest]
    usable = system.select(model, fitting)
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
    return stages.Domain(usable, sampling.Pool.of(lengths(usable), labels, model.buckets), number)


def _run_stages(
    feeds: Sequence[tuple[StyleModel, Sequence[stages.Domain]]], run: runs.Run, folder: epath.Path, shown: Sequence[Row]
) -> None:
    """`feeds` has each stage's data, and its model but for the weights, which come from the stage before."""
    model = feeds[0][0]
    saving = loop.Saving(folder, list(run.stages), model.settings.checkpoint_every, model.settings.checkpoint_seconds)
    with runs.writing(folder, run, _DEFAULTS):
        for (name, steps), (own, data) in zip(run.stages.items(), feeds, strict=True):
            model = own._replace(backbone=own.backbone._replace(params=model.backbone.params), critic=model.critic)
            if steps:
                stage, state = stages.start(name, model, data, steps, run.seed)
                key = jax.random.fold_in(jax.random.key(run.seed), list(stages.STAGES).index(name))
                model = stages.with_weights(model, loop.train(stage, state, key, saving))
        if machine.is_writer():
            style_model.save(model, folder)
            samples.write(folder, [samples.Sample(row.text, row.label) for row in shown[: samples.MOST]])
