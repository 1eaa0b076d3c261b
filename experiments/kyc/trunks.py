"""What a sketch gives unseen clients on other backbones than the default ones. Resumable, and prints the tables.

    python -m experiments.kyc.trunks DATA WORK [--only NAME...] [--split dev]

DATA and WORK are as for `experiments.kyc`, whose unseen clients these are too.
"""

import logging
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax import kyc
from dam_jax.cli.shared import start_jax
from dam_jax.kyc import features, inference
from experiments import common
from experiments.kyc import baselines, measure, presets, sketch_cost

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_TUNED = {"fine_tune": True, "trunk_rate": 1e-4, "trunk_rows": 2, "sketch_hidden": 128}
_TUNED |= {"head_steps": 200, "head_rate": 3e-3}
_TUNED_TAGGER = _TUNED | {"window": 32, "trunk_steps": 350, "trunk_rate": 2e-4, "folds": 1}
_TUNED_CLASSIFIER = _TUNED | {"window": 96, "trunk_steps": 120, "rows_per_client": 100, "folds": 1}
# `trunk_steps` is an upper limit. Without the learning-rate drop, training diverges before step 6,000.
_LSTM = {"trunk_steps": 12_000, "trunk_slowdown": 5500}
_NO_HEAD = {"head": "none", "head_steps": 0, "folds": 0, "unigram_share": 0}
_LSTM_GROWTH, _LSTM_MIN_GAIN = 1000, 0.01  # early stopping: when that many more steps gain less than this fraction
_SEEN_ROWS = 60  # that are scored, of each of an LSTM's training clients
_LSTM_DEV_ROWS = 12  # of each training client


class Trial(NamedTuple):
    task: str
    model: str
    settings: dict[str, Any]
    rows: int | None = None  # that are scored, of each unseen client


TRIALS = {
    "lstm": Trial("lm", "lstm", _LSTM),
    "lstm-1000": Trial("lm", "lstm", _LSTM | {"trunk_steps": 1000}),
    "distilgpt2": Trial("lm", "distilgpt2", {}, rows=30),
    # The paper's head trains jointly with the encoder. Ours sends it no gradient, so our run also gives the base.
    "tagger": Trial("ner", MINILM, _TUNED_TAGGER),
    "tagger-concat": Trial("ner", MINILM, _TUNED_TAGGER | {"head": "concat"}),
    "classifier": Trial("classify", MINILM, _TUNED_CLASSIFIER, rows=500),
    "classifier-concat": Trial("classify", MINILM, _TUNED_CLASSIFIER | {"head": "concat"}, rows=500),
}


def _score(model: kyc.KycModel, given: dict[str, measure.Case]) -> dict[str, dict[str, float]]:
    """The control gives each client the sketch of the one before it."""
    encoded = features.encode_cached(model, [[row.text for row in case.scored] for case in given.values()])
    clients = [kyc.register(model, kyc.sketch(row.text for row in case.sketched)) for case in given.values()]
    found = {}
    for number, ((name, case), texts) in enumerate(zip(given.items(), encoded)):
        ways = {"none": inference.ANONYMOUS, "own": clients[number], "another's": clients[number - 1]}
        if name not in model.clients and model.predicts_words:
            ways["every word"] = kyc.register(model, sketch_cost.every_word([row.text for row in case.sketched]))
        found[name] = {
            way: round(
                model.task_definition.compute_metric(case.scored, inference.predict_encoded(model, texts, client)), 3
            )
            for way, client in ways.items()
        }
    return found


def _converged_lstm(trial: Trial, folder: Path, run: Path, unseen: list[str]) -> dict[str, float]:
    """Early stopping: adds steps until the plain head's dev perplexity on the training clients stops falling."""
    curve = common.load(path := run.with_suffix(".json"))
    for steps in range(_LSTM_GROWTH, trial.settings["trunk_steps"] + 1, _LSTM_GROWTH):
        if str(steps) not in curve:
            bare = kyc.Settings(**trial.settings | _NO_HEAD | {"trunk_steps": steps})
            kyc.train("lm", folder, run, model=trial.model, hold_out=unseen, settings=bare)
            model = kyc.load(run)
            cases = measure.cases(model, folder, "dev", _LSTM_DEV_ROWS)
            rows = [row for name in model.clients for row in cases[name].scored]
            predictions = list(kyc.predict(model, [row.text for row in rows]))
            curve[str(steps)] = round(model.task_definition.compute_metric(rows, predictions), 2)
            common.save(path, curve)
        if curve[str(steps)] > (1 - _LSTM_MIN_GAIN) * curve.get(str(steps - _LSTM_GROWTH), float("inf")):
            break
    return curve


def run_trial(name: str, trial: Trial, unseen: list[str], folder: Path, work: Path, split: str) -> dict[str, Any]:
    started, start, found = time.perf_counter(), trial.model, dict[str, Any]()
    if start.startswith("lstm"):
        start = str(work / f"{name}_trunk")
        found["dev_curve"] = _converged_lstm(trial, folder, Path(start), unseen)
    kyc.train(trial.task, folder, work / name, model=start, hold_out=unseen, settings=kyc.Settings(**trial.settings))
    model = kyc.load(work / name)
    found |= {"task": trial.task, "settings": trial.settings, "seconds": round(time.perf_counter() - started)}
    cases = measure.cases(model, folder, split, None)
    given = {client: cases[client]._replace(scored=cases[client].scored[: trial.rows]) for client in unseen}
    found["clients"] = _score(model, given)
    if model.head().corrects_plain:
        found["trust"] = float(model.weights[model.settings.head]["trust"])
        found["is_fixed"] = "unigram_share" in model.weights[model.settings.head]
    if "dev_curve" in found:
        seen = {client: cases[client]._replace(scored=cases[client].scored[:_SEEN_ROWS]) for client in model.clients}
        found["seen_clients"] = _score(model, seen)
    if model.predicts_words:
        for client, perplexity in baselines.unigrams(model, folder, given).items():
            found["clients"][client]["unigrams"] = perplexity
    return found


def tables(trials: dict[str, Any]) -> str:
    """Each figure is a mean over the unseen clients."""
    trials = {name: trials[name] for name in TRIALS if name in trials}

    def mean(trial: dict[str, Any], way: str) -> float:
        return statistics.mean(client[way] for client in trial["clients"].values())

    def lower(trial: dict[str, Any], way: str) -> str:
        return f"{mean(trial, way):.1f} ({100 * (mean(trial, way) / mean(trial, 'none') - 1):+.1f}%)"

    language = [
        [
            name,
            f"{mean(trial, 'none'):.1f}",
            *(lower(trial, way) for way in ("own", "every word", "unigrams", "another's")),
        ]
        for name, trial in trials.items()
        if trial["task"] == "lm"
    ]
    labelling = [
        [name, *(f"{mean(trial, way):.1f}" for way in ("none", "own", "another's"))]
        for name, trial in trials.items()
        if trial["task"] != "lm"
    ]
    first = common.table(
        ("Perplexity", "No sketch", "Its sketch", "With every word", "Its unigrams", "Another's sketch"), language
    )
    return first + "\n\n" + common.table(("F1 or accuracy", "No sketch", "Its sketch", "Another's sketch"), labelling)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="*", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    options = parser.parse_args()
    path = options.out / f"kyc_trunks_{options.split}.json"
    for name in options.only:
        if name not in common.load(path).get("trials", {}):
            start_jax()
            logging.basicConfig()
            logging.getLogger("dam_jax").setLevel(logging.INFO)
            trial = TRIALS[name]
            (unseen,), folder = (
                presets.PRESETS["cpu"].plans[trial.task].folds,
                options.data / presets.FOLDERS[trial.task],
            )
            found = run_trial(name, trial, unseen, folder, options.work, options.split)
            found["machine"] = common.machine()
            common.save(path, {"trials": common.load(path).get("trials", {}) | {name: found}})
    print(tables(common.load(path).get("trials", {})))


if __name__ == "__main__":
    main()
