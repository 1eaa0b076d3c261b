"""Early stopping: ends a stage once the validation loss, on held-out pairs, has stopped falling."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from dam_jax.data import sampling
from dam_jax.runs import checkpoints, history, hosts
from dam_jax.style import batches, stages, training_data
from dam_jax.style.batches import Domain
from dam_jax.style.model import StyleModel
from dam_jax.training import loop, machine, placement

_log = logging.getLogger(__name__)

METRIC = "held_out_loss"
_MIN_PAIRS = 600  # with fewer, all are needed for training
_SHARE, _MAX_TEXTS = 0.04, 200  # the share and the maximum number of source texts to hold out
_BATCHES = 5
_CHECKS_PER_EPOCH, _MIN_INTERVAL, _MAX_INTERVAL = 3, 25, 500  # the intervals are in steps
_PATIENCE, _MIN_GAIN = 3, 0.005  # stop once this many checks in a row improve on the best by less than this share


def split_validation(model: StyleModel, domains: Sequence[Domain], seed: int) -> tuple[list[Domain], list[Domain]]:
    """The training pairs and any validation pairs. Pairs that share a text, on either side, stay together."""
    if sum(len(domain.examples) for domain in domains) < _MIN_PAIRS:
        return list(domains), []
    kept, held, rng = [], [], np.random.default_rng(seed)
    for domain in domains:
        texts = list(dict.fromkeys(tuple(pair.words) for pair in domain.examples if pair.label != pair.own_label))
        count = min(int(_SHARE * len(texts)), _MAX_TEXTS // len(domains))
        chosen = {texts[number] for number in rng.permutation(len(texts))[:count]}
        is_held = [tuple(pair.words) in chosen or tuple(pair.target) in chosen for pair in domain.examples]
        held += [pair for pair, own in zip(domain.examples, is_held) if own]
        rest = [pair for pair, own in zip(domain.examples, is_held) if not own]
        kept.append(training_data.fitting_domain(model, rest, domain.number))
    return kept, [training_data.fitting_domain(model, held, 0)] if held else []


def has_plateaued(losses: Sequence[float]) -> bool:
    earlier, recent = losses[:-_PATIENCE], losses[-_PATIENCE:]
    return bool(earlier) and min(recent) > (1 - _MIN_GAIN) * min(earlier)


def attach(
    stage: loop.Stage, kind: stages.StageKind, model: StyleModel, pairs: int, held: Domain, run: epath.Path
) -> tuple[loop.Stage, loop.Watching]:
    """Adds validation to a stage. One more step follows the check that stops it, in a resumed run too."""
    steps_per_epoch = pairs / model.system_settings.batch_size
    every = int(np.clip(math.ceil(steps_per_epoch / _CHECKS_PER_EPOCH), _MIN_INTERVAL, _MAX_INTERVAL))
    done = checkpoints.latest_step(run, stage.name)
    checks = [own for own in history.read(run) if own["stage"] == stage.name and own["step"] <= done and METRIC in own]
    losses = [own[METRIC] for own in checks if own["step"] % every == 0]
    hosts.require_same({"metrics.jsonl": losses})
    if has_plateaued(losses):
        stage = stage._replace(steps=min(stage.steps, every * len(losses) + 1))

    assert stage.placed
    gradient, placed = kind.objective(model, stage.placed.mesh).gradient, stage.placed
    loss_of = machine.jit(jax.default_matmul_precision(model.system_settings.precision)(lambda *own: gradient(*own)[0]))
    one_length = _at_one_length(model, held)

    def evaluate(step: int, state: Any) -> dict[str, float]:
        given = [placement.replicate((batch, jax.random.key(0)), placed) for batch in one_length]
        loss = float(np.mean([float(loss_of(state.trained, state.frozen, *own)) for own in given]))
        if step % every == 0:
            losses.append(loss)
            if has_plateaued(losses):
                _log.info(
                    "%s ends after step %d, since the loss on held-out pairs has stopped falling", stage.name, step + 1
                )
        return {METRIC: loss}

    return stage, loop.Watching(evaluate=evaluate, evaluate_every=every, stop_early=lambda: has_plateaued(losses))


def _at_one_length(model: StyleModel, held: Domain) -> list[Any]:
    """The validation batches, all padded to one length so that their loss compiles once."""
    longest = max(bucket for bucket, sizes in zip(model.buckets, held.pool.sizes) if sizes.any())
    labels = [example.label for example in held.examples]
    pool = sampling.Pool.of([longest] * len(labels), labels, model.buckets)
    batch_at = batches.plain_batches(model, [held._replace(pool=pool)], (0, 0))
    return [batch_at(number) for number in range(_BATCHES)]
