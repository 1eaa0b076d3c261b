"""`train` and `adapt`: check the input, plan the stages, and take a run folder through them."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from dam_jax.data import corpora, domains, sampling
from dam_jax.data.corpora import Data
from dam_jax.data.domains import Row
from dam_jax.errors import InputError
from dam_jax.runs import hosts, manifest, training_text
from dam_jax.style import batches, early_stopping, pair_files, resolution, run_folder, stages, strategies, training_data
from dam_jax.style.batches import Domain
from dam_jax.style.model import ModelSpec, StyleModel
from dam_jax.style.records import TARGET
from dam_jax.style.settings import Settings, to_record
from dam_jax.style.stages import PlannedStage
from dam_jax.style.training_data import ShotCount, Shots, Source
from dam_jax.training import loop

_log = logging.getLogger(__name__)


def train(
    sources: Sequence[Data] | Mapping[str, Data],
    out: epath.PathLike,
    *,
    model: str | None = None,
    settings: Settings | None = None,
    seed: int = 0,
    target: Data | None = None,
    shots: ShotCount | None = None,
    reuse_drafts: Sequence[epath.PathLike] = (),
) -> None:
    """Trains a model on source domains, and writes it to a run folder. Calling it again resumes the run.

    Args:
        sources: The source domains, in a list or by name. Each is a path, `"tfds:NAME"`, a `Corpus`, or rows in
            memory: `(text, label)` pairs, or dictionaries such as `{"text": ..., "label": ...}`. If some
            rows come with their rewrites, as in `{"source": ..., "target": ...}`, the model learns to write those.
        out: The run folder.
        model: A T5 or BART, as a hub name or a folder. The default is flan-t5-base for distilled pairs
            if the machine has the memory for it, and otherwise t5-small.
        settings: The system, the strategy and the rest. The default is `Settings()`.
        seed: Fixes every random choice.
        target: The new domain, given as a source is. Most strategies can leave it to `adapt`.
        shots: How many of the target's training rows to learn from, or `"all"`.
        reuse_drafts: Earlier runs on some of the same sentences. The teacher is asked only for drafts that they lack.

    Returns:
        Nothing; `load(out)` opens the model.

    Raises:
        InputError: If the data or the settings are wrong, or `out` holds another run.
        Diverged: If a loss or a gradient is not finite.

    >>> films = [("a dull plot", "negative"), ("a fine plot", "positive")]
    >>> cafes = [("cold soup", "negative"), ("fine soup", "positive")]
    >>> no_steps = Settings(pretrain_steps=0, meta_steps=0)  # the defaults train for real
    >>> train({"films": films, "cafes": cafes}, "sources", model="t5-tiny", settings=no_steps)
    >>> style.load("sources").labels
    ['negative', 'positive']
    """
    folder, chosen = epath.Path(out), settings or Settings()
    begun = manifest.begun(folder)
    if (target is None) != (shots is None):
        raise InputError("--target and --shots go together")
    held_out_share = resolution.held_out_share(chosen, begun)
    source_data = [training_data.read_source(corpus, held_out_share) for corpus in corpora.each_of(sources)]
    if target is not None and strategies.STRATEGIES[chosen.strategy].target == "never":
        _log.warning("%s uses no target data, so %s is not read", chosen.strategy, corpora.at(target))
        target = None
    target_data = [] if target is None else [training_data.read_target(target, held_out_share, shots)]
    if not source_data + target_data:
        raise InputError(f"{chosen.strategy} needs a source domain to learn from, or --target with --shots")
    labels = training_data.common_labels(source_data or target_data)
    drawn = training_data.draw_shots(target_data[0], shots or 0, labels, seed) if target_data else None
    rows = [row for source in source_data for row in source.rows] + (drawn.rows if drawn else [])

    model = model or (begun and begun.model) or None  # a resumed run keeps its model
    settings = resolution.for_training(chosen, begun, model, rows, len(source_data), has_shots=bool(shots))
    strategy = strategies.checked(settings, len(source_data), has_shots=bool(shots))
    source_rows = sum(len(source.rows) for source in source_data)
    plan = strategies.plan_training(strategy, settings, source_rows, drawn and len(drawn.rows), begun)
    record = manifest.Run(
        kind=run_folder.KIND,
        system=settings.system,
        model=_model_name(model, settings),
        labels=labels,
        seed=seed,
        settings=to_record(settings),
        stages=stages.steps_by_name(plan),
        data={"sources": [source.fingerprint for source in source_data]},
    )
    if drawn:
        record.data["target"] = drawn.as_record()
    manifest.note_model_files(folder, record, [record.model, record.settings.get("teacher")])
    manifest.note_privacy_rule(folder, record)
    if manifest.is_finished(folder, record, run_folder.load):
        return
    reused = pair_files.drafts_of(reuse_drafts)
    untrained, source_domains = _new_model(ModelSpec(labels, settings), record, source_data)
    shown = drawn.rows if drawn and drawn.rows else _rows_to_show(source_data)
    text = _TrainingText(shown, run_folder.sample_sources([each.rows for each in source_data]), domains.keys(rows))
    _run_stages(plan, _prepare(untrained, source_domains, drawn, record), record, folder, text, reused)


def adapt(
    run: epath.PathLike,
    target: Data,
    out: epath.PathLike,
    *,
    shots: ShotCount,
    settings: Settings | None = None,
    seed: int = 0,
    reuse_drafts: Sequence[epath.PathLike] = (),
) -> None:
    """Fine-tunes a finished run on a few rows of a new domain. Calling it again resumes the new run.

    Args:
        run: The run folder to start from, which is not changed.
        target: The new domain, given as for `train`.
        out: The new run folder.
        shots: How many of the target's training rows to learn from, or `"all"`. They are balanced over the labels.
        settings: What they leave open is the run's own. Those that shape the weights cannot change.
        seed: Fixes which rows are drawn, and every other random choice.
        reuse_drafts: As for `train`.

    Returns:
        Nothing; `load(out)` opens the model.

    >>> adapt(style_run, [("tea is good", "up"), ("tea is bad", "down")], "adapted", shots=0)
    >>> style.load("adapted").labels
    ['down', 'up']
    """
    (parent, parents_settings), folder = run_folder.describe(run), epath.Path(out)
    begun = manifest.begun(folder)
    settings = resolution.for_adapting(settings or parents_settings, begun, parents_settings, run)
    rows = training_data.read_target(target, settings.held_out_share, shots)
    drawn = training_data.draw_shots(rows, shots, parent.labels, seed)

    plan = strategies.plan_adaptation(settings, len(drawn.rows), parent.stages, begun)
    record = manifest.Run(
        kind=parent.kind,
        system=parent.system,
        model=parent.model,
        labels=parent.labels,
        seed=seed,
        settings=to_record(settings),
        stages=stages.steps_by_name(plan),
        data=parent.data | {"parent": manifest.fingerprint(parent), "target": drawn.as_record()},
    )
    manifest.note_privacy_rule(folder, record)
    if not manifest.is_finished(folder, record, run_folder.load):
        reused, trained = pair_files.drafts_of(reuse_drafts), run_folder.load(run).with_settings(settings)
        earlier = training_text.row_keys(epath.Path(run))
        keys = None if earlier is None else earlier | domains.keys(drawn.rows)  # partial keys would look complete
        text = _TrainingText(drawn.rows, training_text.sources(epath.Path(run)), keys)
        _run_stages(plan, _prepare(trained, [], drawn, record), record, folder, text, reused)


def _model_name(given: str | None, settings: Settings) -> str:
    """Empty for a system that starts from random weights."""
    if default := settings.system_settings.default_model(settings.preset):
        return given or default
    if given:
        _log.warning("%s starts from random weights, so the model %s is not read", settings.system, given)
    return ""


def _rows_to_show(sources: Sequence[Source]) -> list[Row]:
    count = max(2, training_text.MAX_SAMPLES // len(sources))
    return [source.rows[number] for source in sources for number in sampling.draw_shots(source.rows, count, seed=0)]


def _new_model(spec: ModelSpec, record: manifest.Run, sources: Sequence[Source]) -> tuple[StyleModel, list[Domain]]:
    kept = training_data.keepable(
        spec, [row for source in sources for row in source.rows], manifest.privacy_rule(record)
    )
    examples = [training_data.as_examples(spec, source.rows, kept) for source in sources]
    model = spec.system.init(spec, record.model, examples, record.seed)
    return model, [
        training_data.usable_domain(model, source, examples[number], number) for number, source in enumerate(sources)
    ]


class _Prepared(NamedTuple):
    """All that the stages need. It is made before the first step, so that a fault in the shots shows at once."""

    before_shots: StyleModel
    after_shots: StyleModel  # with what it learns from the shots without a gradient step
    sources: list[Domain]
    shots: list[Domain]  # one, or none

    def model_for(self, stage: PlannedStage) -> StyleModel:
        return self.after_shots if stage.uses_shots else self.before_shots

    def domains_for(self, stage: PlannedStage) -> list[Domain]:
        return ([] if stage.sources == "none" else self.sources) + (self.shots if stage.uses_shots else [])


def _prepare(model: StyleModel, sources: list[Domain], shots: Shots | None, record: manifest.Run) -> _Prepared:
    if shots is None or not shots.rows:
        return _Prepared(model, model, sources, [])
    examples = training_data.as_examples(
        model, shots.rows, training_data.keepable(model, shots.rows, manifest.privacy_rule(record))
    )
    fitted = model.system.fit_shots(model, examples)
    return _Prepared(model, fitted, sources, [training_data.usable_domain(fitted, shots, examples, TARGET)])


class _TrainingText(NamedTuple):
    shown: Sequence[Row]
    sources: dict[str, list[str]]
    row_keys: set[int] | None

    def write(self, folder: epath.Path) -> None:
        shown = self.shown[: training_text.MAX_SAMPLES]
        training_text.write_samples(folder, [training_text.Sample(row.text, row.label) for row in shown])
        training_text.write_sources(folder, self.sources)
        if self.row_keys is not None:
            training_text.write_row_keys(folder, self.row_keys)


def _run_stages(
    plan: Sequence[PlannedStage],
    prepared: _Prepared,
    record: manifest.Run,
    folder: epath.Path,
    text: _TrainingText,
    reused: pair_files.Drafts,
) -> None:
    model = prepared.before_shots
    settings = model.system_settings
    saving = loop.Saving(folder, list(record.stages), settings.checkpoint_every, settings.checkpoint_seconds)
    with manifest.writing(folder, record):
        for planned in plan:
            model = prepared.model_for(planned).with_weights(model.state.weights)
            if planned.steps and (own_domains := prepared.domains_for(planned)):
                model = _train_stage(planned, model, own_domains, record.seed, saving, reused)
        if hosts.is_writer():
            model.system.files.save(model.state, folder)
            text.write(folder)


def _train_stage(
    planned: PlannedStage,
    model: StyleModel,
    own_domains: Sequence[Domain],
    seed: int,
    saving: loop.Saving,
    reused: pair_files.Drafts,
) -> StyleModel:
    pairing = model.system.pairs
    if pairing and pairing.distil:
        own_domains = pair_files.distilled_domains(model, own_domains, saving.folder, seed, reused)
    held: Sequence[Domain] = []
    if planned.stops_early:
        own_domains, held = early_stopping.split_validation(model, own_domains, seed)
    if pairing:
        rng = np.random.default_rng((seed, planned.kind.random_stream))
        own_domains = [
            training_data.fitting_domain(model, pairing.augment(model, each.examples, rng), each.number)
            for each in own_domains
        ]
    drawn_from = [batches.pooled(own_domains)] if planned.sources == "pooled" else own_domains
    (stage, state), watching = stages.start(planned.kind, model, drawn_from, planned.steps, seed), None
    if held:
        pairs = sum(len(each.examples) for each in own_domains)
        stage, watching = early_stopping.attach(stage, planned.kind, model, pairs, held[0], saving.folder)
    key = jax.random.fold_in(jax.random.key(seed), planned.kind.random_stream)
    return model.with_weights(stages.weights_in(loop.train(stage, state, key, saving, watching)))
