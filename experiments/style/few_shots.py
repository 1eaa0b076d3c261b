"""Does meta-learning pay where the model itself decides? DAML against fine-tuning, from a few pairs of Yelp.

    python -m experiments.style.few_shots DATA WORK

The arguments are those of `experiments.style.headline`, which must have run: its stage 1 and its teacher's pairs are
used here. For each seed, both strategies take the same number of steps on the same number of sentences, at one
learning rate. They then adapt on the same pairs. The rewrites are decoded greedily, with no reranking. Resumable.
"""

import argparse
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from dam_jax import style
from dam_jax.cli.shared import start_jax
from dam_jax.data import domains, sampling
from dam_jax.data.text import words
from dam_jax.runs import checkpoints, manifest
from dam_jax.style import pair_files, stages, strategies, training_data
from dam_jax.style.batches import Domain
from dam_jax.style.model import StyleModel, Weights
from dam_jax.style.records import TARGET, Example
from dam_jax.style.rewriter import decoding
from dam_jax.training import machine, placement
from experiments import common

SEEDS, TEST_ROWS = 3, 120
ADAPTING_STEPS = {2: 4, 16: 6, 128: 16}  # by the number of pairs
STRATEGIES = {"DAML": "daml", "Fine-tuning": "fine-tuning"}
# One length, so that each kind of step compiles once. A DAML step has 16 sentences too.
SETTINGS = {"buckets": (16,), "batch_size": 16, "meta_steps": 15, "warmup_steps": 2, "beams": 1}
SETTINGS |= {"learning_rate": 2e-4, "meta_learning_rate": 2e-4}


def tables(result: dict[str, Any]) -> str:
    def table(title: str, figure: str, digits: int) -> str:
        def over_seeds(name: str, pairs: int) -> list[float]:
            return [result["cells"][f"{name}.{seed}"][str(pairs)][figure] for seed in range(SEEDS)]

        def spread(values: list[float]) -> str:
            return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"

        rows = [[name, *(spread(over_seeds(name, pairs)) for pairs in ADAPTING_STEPS)] for name in STRATEGIES]
        gaps = (np.subtract(*(over_seeds(name, pairs) for name in STRATEGIES)) for pairs in ADAPTING_STEPS)
        rows.append(["DAML minus fine-tuning", *(common.mean_difference(own.tolist(), digits) for own in gaps)])
        return common.table((title, *(f"{pairs} pairs" for pairs in ADAPTING_STEPS)), rows)

    return table("g", "g", 1) + "\n\n" + table("Loss on the references", "loss", 3)


class _Comparison:
    """Trains through the product's stages, in memory. A run folder for each adaptation would double the time."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._compiled = options, dict[Any, Any]()
        sources, adapted = (epath.Path(options.work, "yelp", "made-pairs", name) for name in ("sources", "adapted"))
        # The adapted run's markers only set the shortlist of tokens that decoding may use.
        model = style.load(adapted)
        self._model = model.with_settings(model.settings.with_values(**SETTINGS))
        self._sources = self._stored_pairs(sources, range(len(manifest.read(sources).data["sources"])))
        self._target = [
            each for each in self._stored_pairs(adapted, [TARGET])[0].examples if each.label != each.own_label
        ]
        _, untrained = stages.start(stages.PRETRAIN, self._model, self._sources, 0, 0)
        steps, state = checkpoints.restore(checkpoints.folder_of(sources, stages.PRETRAIN.name), untrained)
        assert steps, f"{sources} has lost the checkpoints of stage 1"
        self._stage_one = stages.weights_in(state)

        def as_pair(row: domains.Row) -> Example:
            return Example(words.keys(row.text), 1 - model.label_number(row.label), words.keys(row.references[0]))

        every = domains.read_split(options.data / "yelp", "test")
        short = [row for row in every if training_data.fitting_domain(self._model, [as_pair(row)], 0).examples]
        rows = [short[number] for number in sampling.draw_shots(short, min(TEST_ROWS, len(short)), 0)]
        self._test = list(map(as_pair, rows))
        common.write_rows(options.work / "few_shots.jsonl", rows)

    def _stored_pairs(self, run: epath.Path, numbers: Sequence[int]) -> list[Domain]:
        return pair_files.distilled_domains(
            self._model, [Domain([], sampling.Pool([]), own) for own in numbers], run, 0, {}
        )

    def _descend(
        self, kind: stages.StageKind, weights: Weights, pairs: Sequence[Domain], steps: int, seed: int
    ) -> Weights:
        stage, state = stages.start(kind, self._model.with_weights(weights), pairs, steps, seed)
        # Plain steps are the same on the sources and on the shots.
        step = self._compiled.setdefault(stages.ADAPT if kind is stages.PLAIN else kind, machine.jit(stage.step))
        assert stage.placed
        state, key = placement.place(state, stage.placed), jax.random.key(seed)
        for number in range(steps):
            given = placement.replicate((stage.batch_at(number), jax.random.fold_in(key, number)), stage.placed)
            state, _ = jax.block_until_ready(step(state, *given))
        return stages.weights_in(state)

    def _drawn(self, count: int, seed: int) -> list[Domain]:
        rows = [domains.Row("", str(each.label)) for each in self._target]
        chosen = [self._target[number] for number in sampling.draw_shots(rows, min(count, len(rows)), seed)]
        return [training_data.fitting_domain(self._model, chosen, TARGET)]

    def cell(self, name: str, seed: int) -> dict[str, dict[str, float]]:
        """By the number of pairs."""
        kind, files, losses = strategies.STRATEGIES[STRATEGIES[name]].second_stage, [], []
        trained = self._descend(kind, self._stage_one, self._sources, self._model.settings.meta_steps, seed)
        for count, steps in ADAPTING_STEPS.items():
            weights, settings = trained, self._model.settings.with_values(adapt_steps=steps)
            for planned in strategies.plan_adaptation(settings, count, {kind.name: 1}):
                weights = self._descend(planned.kind, weights, self._drawn(count, seed), planned.steps, seed)
            model = self._model.with_weights(jax.device_put(weights))
            outputs = decoding.Decoder(model).outputs(self._test)
            lines = (" ".join(own[0].words if own else each.words) + "\n" for each, own in zip(self._test, outputs))
            files.append(self._options.work / f"{STRATEGIES[name]}.{count}.{seed}.txt")
            files[-1].write_text("".join(lines), "utf-8")
            losses.append(self._loss(model))
        scores = common.score(self._options.scorer, self._options.work / "few_shots.jsonl", files)
        return {str(count): own | {"loss": loss} for count, own, loss in zip(ADAPTING_STEPS, scores, losses)}

    def _loss(self, model: StyleModel) -> float:
        """The negative log-likelihood of the first references, in nats per token."""
        loss = self._compiled.setdefault("loss", machine.jit(model.system.losses(self._model).style))
        batch = model.system.batch(model, self._test, TARGET, model.buckets[-1], np.random.default_rng(0), False)
        return round(float(loss(model.state.weights.params, batch, jax.random.key(0), {})), 4)


def main() -> None:
    options = common.style_parser(__doc__).parse_args()
    path = options.out / "few_shots.json"
    result = {"machine": common.machine(), "settings": SETTINGS, "cells": {}} | common.load(path)
    cells = [(name, seed) for seed in range(SEEDS) for name in STRATEGIES]
    if missing := [(name, seed) for name, seed in cells if f"{name}.{seed}" not in result["cells"]]:
        start_jax()
        comparison = _Comparison(options)
        for name, seed in missing:
            result["cells"][f"{name}.{seed}"] = comparison.cell(name, seed)
            common.save(path, result)
    print(tables(result))


if __name__ == "__main__":
    main()
