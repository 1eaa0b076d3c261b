"""What it costs that a sketch leaves out words seen once, addresses and long numbers. Resumable, and prints the table.

    python -m experiments.kyc.sketch_cost DATA WORK

DATA and WORK are as for `experiments.kyc.trunks`, whose `lstm` must have been run. The classifier is that of the
preset `cpu`, with seed 0. The same model reads both sketches.
"""

import logging
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dam_jax import kyc
from dam_jax.cli.shared import start_jax
from dam_jax.data.rows.checking import Document
from dam_jax.data.text import word_rules
from dam_jax.kyc import features, inference
from experiments import common
from experiments.kyc import measure, presets

SIZES = {"500": 500, "5,000": 5000, "all": 10**9}  # words in a sketch
DRAWS = 10  # of a smaller sketch's rows
POSITIVE_SHARE = 0.9


def every_word(texts: Sequence[str]) -> kyc.Sketch:
    counts = Counter(word for text in texts for word in word_rules.words(text))
    return kyc.Sketch(version=word_rules.NEWEST, texts=len(texts), words=counts.total(), counts=counts)


def skewed(rows: Sequence[Document]) -> list[Document]:
    positive, negative = ([row for row in rows if (row.label == "positive") == side] for side in (True, False))
    return positive + negative[: round(len(positive) * (1 - POSITIVE_SHARE) / POSITIVE_SHARE)]


def scorer(model: kyc.KycModel, rows: Sequence[Document]) -> Callable[[inference.Client], float]:
    """A classifier's accuracy is reweighted to the class priors of the sketched rows."""
    (encoded,) = features.encode_cached(model, [[row.text for row in rows]])

    def score(client: inference.Client) -> float:
        predictions = inference.predict_encoded(model, encoded, client)
        if model.predicts_words:
            return model.task_definition.compute_metric(rows, predictions)
        is_right = np.array([row.label == each["label"] for row, each in zip(rows, predictions)])
        is_positive = np.array([row.label == "positive" for row in rows])
        return 100 * (
            POSITIVE_SHARE * is_right[is_positive].mean() + (1 - POSITIVE_SHARE) * is_right[~is_positive].mean()
        )

    return score


def costs(model: kyc.KycModel, case: measure.Case) -> dict[str, float]:
    score, rows = scorer(model, case.scored), case.sketched if model.predicts_words else skewed(case.sketched)
    found = {"none": score(inference.ANONYMOUS)}
    for size, words in SIZES.items():
        orders = [np.random.default_rng(seed).permutation(len(rows)) for seed in range(1 if size == "all" else DRAWS)]
        drawn = [[row.text for row in measure.first_words([rows[i] for i in order], words)] for order in orders]
        for way, make in (("default", kyc.sketch), ("every word", every_word)):
            found[f"{size}/{way}"] = statistics.mean(score(kyc.register(model, make(texts))) for texts in drawn)
    return {name: round(float(value), 3) for name, value in found.items()}


def table(result: dict[str, dict[str, dict[str, float]]]) -> str:
    titles = {"lm": "LSTM, perplexity", "classify": f"Sentiment at {POSITIVE_SHARE:.0%} positive, accuracy"}

    def mean(task: str, name: str) -> str:
        return f"{statistics.mean(client[name] for client in result[task].values()):.1f}"

    rows = [
        [title, way, mean(task, "none"), *(mean(task, f"{size}/{way}") for size in SIZES)]
        for task, title in titles.items()
        for way in ("default", "every word")
    ]
    return common.table(("Unseen clients", "Sketch", "No sketch", "500 words", "5,000 words", "All"), rows)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()
    path = options.out / "kyc_sketch_cost.json"
    for task, run, scored_rows in (("classify", options.work / "e5", 1000), ("lm", options.work / "lstm", 60)):
        if task in common.load(path):
            continue
        start_jax()
        logging.basicConfig()
        logging.getLogger("dam_jax").setLevel(logging.INFO)
        plan, folder = presets.PRESETS["cpu"].plans[task], options.data / presets.FOLDERS[task]
        if task == "classify":
            kyc.train(task, folder, run, hold_out=plan.folds[0], settings=kyc.Settings(**plan.settings))
        model = kyc.load(run)
        cases = measure.cases(model, folder, "test", None)
        found = {
            name: costs(model, cases[name]._replace(scored=cases[name].scored[:scored_rows])) for name in plan.folds[0]
        }
        common.save(path, common.load(path) | {task: found, "machine": common.machine()})
    print(table(common.load(path)))


if __name__ == "__main__":
    main()
