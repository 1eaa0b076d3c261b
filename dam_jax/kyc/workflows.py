"""`train`: checks the input, and then runs the backbone's stage, the cross-validation folds and the heads' stage."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from dam_jax.data import documents, held_out
from dam_jax.data.corpora import Clients
from dam_jax.data.text import privacy, word_rules
from dam_jax.errors import InputError
from dam_jax.kyc import clients, features, heads, shrinkage, sketches, stages, tasks, virtual, vocabulary
from dam_jax.kyc import labels as client_labels
from dam_jax.kyc import model as kyc_model
from dam_jax.kyc.clients import DividedRows
from dam_jax.kyc.features import Encoded
from dam_jax.kyc.heads.counts import MIXES_WITH_PLAIN
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.tasks.interface import Task
from dam_jax.kyc.virtual import RowPool, TrainingSet
from dam_jax.runs import hosts, manifest, training_text
from dam_jax.runs.upgrade import Upgraded
from dam_jax.training import descent, loop

_log = logging.getLogger(__name__)

_PARTS = 3  # the training clients are split into this many parts, and each fold holds one out
_VIRTUAL_CLIENTS = 16  # per real client, for a head that needs them
# The settings that a run inherits when it trains new heads on another run's backbone.
_INHERITED = ("hidden", "window", "vocabulary", "encoder_layers", "text_prefix", "least_word_rows")
_SCALE_ROWS = 100  # per pool, for estimating the features' mean and standard deviation


def train(
    task: str,
    folder: Clients,
    out: epath.PathLike,
    *,
    model: str | None = None,
    hold_out: Collection[str] = (),
    settings: Settings | None = None,
    seed: int = 0,
) -> None:
    """Trains one model on many clients, and writes it to a run folder. Calling it again resumes the run.

    Args:
        task: "classify", "ner" or "lm".
        folder: A folder of clients, a list of clients' paths, or a dictionary from each client's name to its path or
            its rows in memory. A row is `(text, label)` for "classify", `(words, tags)` for "ner" and a text for
            "lm"; or a dictionary with a table's columns.
        out: The run folder.
        model: The backbone: an encoder's name or folder, or for "lm" a GPT-2's or an LSTM's name. Each task has a
            default. Given a finished run whose backbone was trained, only new heads are trained.
        hold_out: The names of clients not to train on.
        settings: The head and the rest. The default is `Settings()`.
        seed: Fixes every random choice.

    Returns:
        Nothing; `load(out)` opens the model.

    Raises:
        InputError: If the data or the settings are wrong, or `out` holds another run.
        Diverged: If a loss or a gradient is not finite.

    >>> texts = {"cooks": ["stir the soup"] * 9, "sailors": ["raise the sail"] * 9}
    >>> no_steps = Settings(trunk_steps=0, head_steps=0, folds=0, window=16)  # the defaults train for real
    >>> train("lm", texts, "run", model="lstm-tiny", settings=no_steps)
    >>> kyc.load("run").clients
    ['cooks', 'sailors']
    """
    sizes, run_folder = tasks.find(task).encoder.sizes, epath.Path(out)
    parent = _load_parent(epath.Path(model), task) if model and manifest.exists(epath.Path(model)) else None
    definition = parent.task_definition if parent else tasks.find(task, is_pretrained=model not in (None, *sizes))
    begun = manifest.begun(run_folder)
    settings = _with_defaults(settings or Settings(), definition, parent, begun.former_defaults if begun else {})
    is_frozen = not (settings.fine_tune or parent)
    training, untrained = clients.for_training(folder, hold_out)
    row_limit = clients.max_rows(settings.rows_per_client, is_frozen, definition.frozen_rows, len(training))
    rows = {
        name: clients.divided(name, client, task, row_limit, is_frozen, settings.held_out_share or 0)
        for name, client in training.items()
    }
    every_row = {name: part.every for name, part in rows.items()}
    labels = client_labels.of_clients(definition, every_row)
    if not begun:
        client_labels.require_some(definition, every_row)
    if parent and (parent.labels, parent.clients) != (labels, list(rows)):
        raise InputError(f"{model} was trained on other clients or labels; as --model, a run needs the same ones")

    record = manifest.Run(
        kind=kyc_model.KIND,
        system=task,
        model=model or definition.encoder.default_model(not is_frozen),
        labels=labels,
        seed=seed,
        settings=dataclasses.asdict(settings),
        stages=_steps_by_stage(settings, len(rows)),
        data={"clients": {name: documents.fingerprint(client_rows) for name, client_rows in every_row.items()}},
    )
    if parent:
        record.data["parent"] = parent.fingerprint()
    else:
        manifest.note_model_files(run_folder, record, [record.model])
        manifest.note_privacy_rule(run_folder, record)
    word_rule = record.data["word_rule"] = _word_rule(begun, parent)
    if manifest.is_finished(run_folder, record, kyc_model.load):
        return
    if parent:
        learned = parent._replace(settings=settings, weights={heads.PLAIN: parent.weights[heads.PLAIN]})
    else:
        learned = _new_model(definition, record, settings, rows, word_rule)
    # A TPU's default matmul precision is a single bfloat16 pass.
    precision = jax.config.values["jax_default_matmul_precision"] or (
        "high" if jax.default_backend() == "tpu" else None
    )
    with manifest.writing(run_folder, record), jax.default_matmul_precision(precision):
        _log.info("training on %d clients:\n%s", len(rows), "\n".join(part.description for part in rows.values()))
        if untrained:
            _log.info("held out, since they have no train file: %s", ", ".join(untrained))
        client_labels.warn_if_they_differ(every_row)
        if settings.fine_tune:
            learned = _train_backbone(learned, list(rows.values()), record, run_folder)
        learned = _train_heads(learned, list(rows.values()), record, run_folder)
        if hosts.is_writer():
            kyc_model.save(learned, run_folder)
            _keep_training_text(run_folder, list(rows.values()), parent)


def _keep_training_text(folder: epath.Path, rows: Sequence[DividedRows], parent: KycModel | None) -> None:
    interleaved = zip(*(part.main[: training_text.MAX_SAMPLES] for part in rows))
    samples = [training_text.Sample(row.text, row.label) for one_of_each in interleaved for row in one_of_each]
    training_text.write_samples(folder, samples)
    inherited = training_text.row_keys(parent.origin.folder) if parent and parent.origin else None
    keys = held_out.keys(row.text for part in rows for row in part.every)
    training_text.write_row_keys(folder, keys | (inherited or set()))


def _load_parent(folder: epath.Path, task: str) -> KycModel:
    parent = kyc_model.load(folder)
    if parent.task != task:
        raise InputError(f"{folder} was trained for {parent.task}, not for {task}")
    if parent.scale:
        raise InputError(f"{folder} has a frozen encoder; give that encoder as --model, and not the run")
    return parent


def _word_rule(begun: Upgraded | None, parent: KycModel | None) -> word_rules.Rule:
    """A resumed run keeps the word rule that it began with, and new heads keep their parent's."""
    if parent:
        return parent.vocabulary.word_rule
    return begun.data.get("word_rule", word_rules.NEWEST) if begun else word_rules.NEWEST


def _with_defaults(settings: Settings, task: Task, parent: KycModel | None, begun: Mapping[str, Any]) -> Settings:
    """Fills in the settings that are None. `begun` has the former defaults that a resumed run keeps."""
    task.check_settings(settings, parent is not None)
    if settings.unigram_share and not (task.adaptation.mixes_unigrams and heads.get(settings.head).corrects_plain):
        raise InputError("unigram_share is only for an LSTM with the counts head")
    if parent is not None:
        inherited = {name: getattr(parent.settings, name) for name in _INHERITED}
        settings = dataclasses.replace(settings, fine_tune=False, **inherited)
    defaults: dict[str, Any] = {
        "fine_tune": jax.default_backend() != "cpu",
        "virtual_clients": _VIRTUAL_CLIENTS if heads.get(settings.head).corrects_plain else 0,
        "hidden": 0,
        "weight_penalty": 0.0,
        "text_prefix": True,
        "least_word_rows": privacy.MIN_ROWS,
        # Rows that the parent's backbone was trained on cannot be held out afterwards.
        "held_out_share": (parent.settings.held_out_share or 0.0) if parent else held_out.SHARE,
        **task.defaults,
    }
    fine_tune = defaults["fine_tune"] if settings.fine_tune is None else settings.fine_tune
    if not (fine_tune or parent):
        defaults |= task.frozen_defaults
    unset = {name: value for name, value in (defaults | dict(begun)).items() if getattr(settings, name) is None}
    return dataclasses.replace(settings, **unset)


def _fold_names(settings: Settings, client_count: int) -> list[str]:
    """The cross-validation stages that choose the shrinkage factor: enough of them to hold out `MIN_CLIENTS`."""
    if not (settings.folds and heads.get(settings.head).corrects_plain) or client_count < shrinkage.MIN_CLIENTS:
        return []
    held_so_far = np.cumsum([len(range(fold, client_count, _PARTS)) for fold in range(_PARTS)])
    needed = int(np.searchsorted(held_so_far, shrinkage.MIN_CLIENTS)) + 1
    return [f"fold_{index}" for index in range(max(settings.folds, needed))]


def _steps_by_stage(settings: Settings, client_count: int) -> dict[str, int]:
    backbone = {"trunk": settings.trunk_steps or 0} if settings.fine_tune else {}
    return backbone | dict.fromkeys([*_fold_names(settings, client_count), "head"], settings.head_steps or 0)


def _new_model(
    task: Task, record: manifest.Run, settings: Settings, rows: Mapping[str, DividedRows], word_rule: word_rules.Rule
) -> KycModel:
    """The untrained model. It already has a plain head if that is tied to the backbone, or was fine-tuned with it."""
    texts, encoder = [[row.text for row in part.main] for part in rows.values()], task.encoder
    known = vocabulary.build(
        texts, settings.vocabulary, word_rule, settings.least_word_rows or 1, manifest.privacy_rule(record)
    )
    # Runs begun under word rule 1 never loaded a fine-tuned head, and must resume as they began.
    fine_tuned = encoder.load_fine_tuned(record.model, settings, record.labels) if word_rule > 1 else None
    backbone, out = fine_tuned or (encoder.create(record.model, settings, known, record.seed), None)
    model = KycModel(
        record.system, record.labels, list(rows), settings, known, backbone, weights={}, scale={}, estimator={}
    )
    if encoder.tied_output:
        return model._replace(weights={heads.PLAIN: encoder.tied_output.init(backbone, known)})
    if out is None:
        return model
    plain = stages.new_weights(model, jax.random.key(record.seed))[heads.PLAIN]
    kernel = np.pad(out["kernel"], ((0, settings.hidden or 0), (0, 0)))  # zero weights for the hidden layer's features
    return model._replace(weights={heads.PLAIN: plain | {"out": out | {"kernel": kernel}}})


def _run_stage(
    stage: loop.Stage, state: descent.Averaged, model: KycModel, record: manifest.Run, folder: epath.Path
) -> Any:
    """Returns the trained weights."""
    names, settings = list(record.stages), model.settings
    key = jax.random.fold_in(jax.random.key(record.seed), names.index(stage.name) + 2)  # 0 and 1 initialise the heads
    saving = loop.Saving(folder, names, settings.checkpoint_every, settings.checkpoint_seconds)
    return jax.device_get(loop.train(stage, state, key, saving).trained)


def _train_backbone(model: KycModel, rows: Sequence[DividedRows], record: manifest.Run, folder: epath.Path) -> KycModel:
    weights = stages.new_weights(model, jax.random.key(record.seed), model.weights.get(heads.PLAIN))
    tied = model.task_definition.encoder.tied_output
    if tied or model.head().corrects_plain:  # such a head sends the backbone no gradient, so it is trained later
        weights = {heads.PLAIN: weights[heads.PLAIN]}
    model = model._replace(weights=weights)

    pools = [RowPool(owner, scored=part.main, sketched=[]) for owner, part in enumerate(rows)]
    stage, state = stages.backbone_stage(model, virtual.training_set(model, pools, record.seed), record.seed)
    trained = _run_stage(stage, state, model, record, folder)
    backbone = model.backbone._replace(params=trained["trunk"])
    trained_heads = trained["heads"] if tied and tied.stays_tied else stages.heads_with_ties(model, trained)
    return model._replace(backbone=backbone, weights=trained_heads)


def _pool_for_heads(owner: int, rows: DividedRows) -> RowPool:
    if rows.for_heads:
        return RowPool(owner, scored=rows.for_heads, sketched=rows.main)
    return RowPool(owner, scored=rows.main, sketched=[])


def _scale_of(encoded: Sequence[Sequence[Encoded]]) -> dict[str, np.ndarray]:
    sample = np.concatenate([row.features for rows in encoded for row in rows[:_SCALE_ROWS]])
    return {"centre": sample.mean(0), "spread": sample.std(0) + 1e-3 * sample.std()}


def _divide_for_fold(data: TrainingSet, fold: int) -> tuple[TrainingSet, TrainingSet]:
    """The virtual clients to learn from, and those whose real clients the fold holds out."""
    is_held = [pool.owner % _PARTS == fold for pool in data.pools]
    learning = [client for client in data.clients if not is_held[client.pool]]
    held = [client for client in data.clients if is_held[client.pool]]
    return data._replace(clients=learning), data._replace(clients=held)


def _with_estimator(model: KycModel, data: TrainingSet) -> KycModel:
    fit_estimator = model.task_definition.adaptation.fit_estimator
    if fit_estimator is None or model.head().reads != "counts":
        return model
    counts = [sketches.retokenize(model, each.counts) for each in data.clients]
    class_priors = [each.class_priors for each in data.clients]
    return model._replace(estimator=fit_estimator(counts, np.stack(class_priors), [each.pool for each in data.clients]))


def _train_heads(model: KycModel, rows: Sequence[DividedRows], record: manifest.Run, folder: epath.Path) -> KycModel:
    """Trains the heads on frozen features, starting from any that `model.weights` already has."""
    data = virtual.training_set(model, [_pool_for_heads(owner, part) for owner, part in enumerate(rows)], record.seed)
    _log.info("running the backbone on %d rows, unless they are cached", sum(len(pool.scored) for pool in data.pools))
    encoded = features.encode_cached(model, [[row.text for row in pool.scored] for pool in data.pools])
    if not model.weights:
        model = model._replace(scale=_scale_of(encoded))
    fresh = stages.new_weights(model, jax.random.key(record.seed), model.weights.get(heads.PLAIN))
    start = model._replace(weights=fresh | model.weights)

    def fit(stage_name: str, learning: TrainingSet) -> KycModel:
        fitted = _with_estimator(start, learning)
        stage, state = stages.head_stage(stage_name, fitted, learning, encoded, record.seed)
        return fitted._replace(weights=_run_stage(stage, state, model, record, folder))

    if not (model.head().corrects_plain and model.settings.folds):
        return fit("head", data)

    def candidates(fitted: KycModel) -> dict[str, KycModel]:
        by_name = model.task_definition.adaptation.candidates(fitted.weights[model.settings.head])
        # The correction is chosen for new clients, and overshoots for those in the backbone's training data.
        mixture = {MIXES_WITH_PLAIN: np.ones((), np.float32)} if model.predicts_words else {}
        return {kind: shrinkage.with_correction(fitted, params | mixture) for kind, params in by_name.items()}

    gains = {kind: shrinkage.Gains([], []) for kind in candidates(start)}
    for fold, stage_name in enumerate(_fold_names(model.settings, len(rows))):
        learning, held = _divide_for_fold(data, fold)
        for kind, candidate in candidates(fit(stage_name, learning)).items():
            for so_far, new in zip(gains[kind], shrinkage.gains(candidate, held, encoded)):
                so_far += new
    chosen, factor, recased_factor = shrinkage.choose(gains, model.task_definition.adaptation.slope_ratio)
    _log_choice(gains, chosen, factor)
    return shrinkage.with_factor(candidates(fit("head", data))[chosen], factor, recased_factor)


def _log_choice(gains: Mapping[str, shrinkage.Gains], chosen: str, factor: float) -> None:
    if not gains[chosen].as_written:
        needs = f"it takes {shrinkage.MIN_CLIENTS} training clients to show that they help"
        _log.info("sketches will be ignored, since %s; folds = 0 applies them without validation", needs)
        return
    for kind, kind_gains in gains.items():
        means = ", ".join(f"{gain:+.2f}" for gain in np.mean(kind_gains.as_written, 0))
        _log.info("with the %s correction scaled by %s, held-out clients gained %s", kind, shrinkage.FACTORS, means)
    _log.info("cross-validation chose the %s correction, scaled by %g", chosen, factor)
