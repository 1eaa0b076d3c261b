"""`train` and `adapt`: check the input, then take a run folder through its stages."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from dam_jax import models
from dam_jax.data import domains, sampling
from dam_jax.data.domains import Row
from dam_jax.errors import InputError
from dam_jax.style import model as style_model
from dam_jax.style import stages, words
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings
from dam_jax.style.systems import SYSTEMS, seq2seq
from dam_jax.style.systems.interface import Example
from dam_jax.training import loop, machine, runs

_log = logging.getLogger(__name__)

_STAGES: dict[str, Callable[..., tuple[loop.Stage, stages.State]]] = {
    "pretrain": stages.pretraining,
    "meta": stages.meta_training,
    "adapt": stages.fine_tuning,
}
_ADAPT_EPOCHS, _MIN_ADAPT_STEPS, _MAX_ADAPT_STEPS = 4, 10, 150


def train(
    sources: Sequence[str | Path],
    out: str | Path,
    *,
    model: str = "t5-small",
    settings: Settings | None = None,
    seed: int = 0,
) -> None:
    """Stage 1 and then DAML on the source domains, into the run folder `out`. Calling it again resumes it."""
    settings, folder = settings or Settings(), Path(out)
    corpora = [_read_training_rows(Path(source)) for source in sources]
    fingerprints = [domains.fingerprint(rows) for rows in corpora]
    if len(corpora) < 2:
        raise InputError("DAML needs at least two source domains: it adapts on one and is judged on another")
    if len(set(fingerprints)) < len(corpora):
        raise InputError("two of the source domains hold the same rows; DAML needs different ones")
    labels = domains.labels_of(corpora[0])
    for source, rows in zip(sources, corpora):
        if (own := domains.labels_of(rows)) != labels:
            raise InputError(f"{source} has the labels {_some(own)}, but {sources[0]} has {_some(labels)}")

    plan = {"pretrain": settings.pretrain_steps, "meta": settings.meta_steps}
    record = dataclasses.asdict(settings)
    run = runs.Run(style_model.KIND, "t5", model, labels, seed, record, plan, {"sources": fingerprints})
    if _is_finished(folder, run):
        return
    start = StyleModel(labels, settings, models.load(model, seed), {})
    examples = [_examples(start, rows) for rows in corpora]
    start = SYSTEMS[settings.loss].init(start, examples, jax.random.key(seed))
    _run_stages(start, [_domain(start, *pair) for pair in zip(sources, examples)], run, folder)


def adapt(
    run: str | Path,
    target: str | Path,
    out: str | Path,
    *,
    shots: int | Literal["all"],
    settings: Settings | None = None,
    seed: int = 0,
) -> None:
    """Fine-tunes a run on `shots` rows of the target's train split, into `out`. Settings default to the run's."""
    parent, inherited = style_model.describe(Path(run))
    settings, folder = settings or inherited, Path(out)
    if settings.loss != inherited.loss:
        raise InputError(f"{run} was trained with loss = {inherited.loss!r}, which adapting cannot change")
    rows = _read_training_rows(Path(target))
    if unknown := sorted(set(domains.labels_of(rows)) - set(parent.labels)):
        raise InputError(f"{target} has the unknown label {unknown[0]!r}; {run} knows {_some(parent.labels)}")
    count = len(rows) if shots == "all" else shots
    if not 0 <= count <= len(rows):
        raise InputError(f"cannot draw {count} shots: {target} has {len(rows)} training rows")

    data = parent.data | {
        "parent": runs.fingerprint(parent),
        "target": {"rows": domains.fingerprint(rows), "shots": count},
    }
    plan = {"adapt": _adapt_steps(count, settings)}
    record = dataclasses.asdict(settings)
    child = dataclasses.replace(parent, seed=seed, settings=record, stages=plan, data=data, finished=False)
    if _is_finished(folder, child):
        return
    model, chosen = style_model.load(run)._replace(settings=settings), []
    if count:
        examples = _examples(model, [rows[i] for i in sampling.draw_shots(rows, count, seed)])
        model = SYSTEMS[settings.loss].meet(model, examples)
        chosen = [_domain(model, target, examples)]
    _run_stages(model, chosen, child, folder)


def _adapt_steps(shots: int, settings: Settings) -> int:
    if not shots:
        return 0
    by_epochs = min(max(math.ceil(_ADAPT_EPOCHS * shots / settings.batch_size), _MIN_ADAPT_STEPS), _MAX_ADAPT_STEPS)
    return by_epochs if settings.adapt_steps is None else settings.adapt_steps


def _some(labels: Sequence[str]) -> str:
    return ", ".join(labels[:6]) + ", ..." * (len(labels) > 6)


def _read_training_rows(domain: Path) -> list[Row]:
    rows = domains.read_split(domain, "train")
    if len(domains.labels_of(rows)) < 2:
        raise InputError(f"{domain} has only the label {rows[0].label!r}; a domain needs at least two")
    return rows


def _is_finished(folder: Path, run: runs.Run) -> bool:
    if finished := runs.is_finished(folder, run):
        _log.info("%s is already trained", folder)
    return finished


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
            "split the text into sentences, or set longer buckets"
        )
    too_long = len(examples) - len(fitting)
    _log.info(
        "%s: training on %d of %d rows (%d are over %d tokens)", name, len(usable), len(examples), too_long, longest
    )
    return stages.Domain(usable, sampling.Pool.of(seq2seq.lengths(model, usable), labels, model.buckets))


def _run_stages(model: StyleModel, data: Sequence[stages.Domain], run: runs.Run, folder: Path) -> None:
    runs.write(folder, run)
    _log.info("training on %s", machine.describe())
    for name, steps in run.stages.items():
        if steps:
            stage, state = _STAGES[name](model, data, steps, run.seed)
            key = jax.random.fold_in(jax.random.key(run.seed), list(_STAGES).index(name))
            model = stages.with_weights(model, loop.train(stage, state, key, folder, model.settings.checkpoint_every))
    if machine.is_writer():
        style_model.save(model, folder)
    runs.write(folder, dataclasses.replace(run, finished=True))
