"""Trains a tagger on English clients, and scores it on the Chinese and Hindi sentences of other_scripts.txt.

    python -m experiments.kyc.other_scripts CLIENTS WORK [--model xlm-roberta-base] [--rows 400]

It prints each sentence that it gets wrong. An entity is right only with its exact offsets and its kind.
"""

import re
from pathlib import Path

from dam_jax import kyc
from dam_jax.cli.shared import start_jax
from dam_jax.data.rows.checking import Document
from dam_jax.data.rows.tags import Entity
from experiments import common

_MARKED = re.compile(r"\[([^|]+)\|(\w+)\]")


def unmarked(line: str) -> Document:
    entities = []
    for match in _MARKED.finditer(line):
        start = len(_MARKED.sub(r"\1", line[: match.start()]))
        entities.append(Entity(start, start + len(match[1]), match[2]))
    return Document(_MARKED.sub(r"\1", line), entities=tuple(entities))


def sentences() -> dict[str, list[Document]]:
    _, *parts = Path(__file__).with_suffix(".txt").read_text("utf-8").split("\n= ")
    return {language: list(map(unmarked, lines)) for language, *lines in map(str.splitlines, parts)}


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("clients", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="xlm-roberta-base")
    parser.add_argument("--rows", type=int, default=400, help="Of each client.")
    options = parser.parse_args()
    start_jax()
    run, path = options.work / Path(options.model).name, options.out / "other_scripts.json"
    settings = kyc.Settings(fine_tune=False, rows_per_client=options.rows, folds=1)
    kyc.train("ner", options.clients, run, model=options.model, settings=settings)
    model, scores = kyc.load(run), {}
    for language, rows in sentences().items():
        predictions = list(kyc.predict(model, [row.text for row in rows]))
        scores[language] = round(model.task_definition.compute_metric(rows, predictions), 1)
        for row, predicted in zip(rows, predictions):
            if model.task_definition.compute_metric([row], [predicted]) < 100:
                print(row.text, model.task_definition.describe(row.text, predicted))
    print(scores)
    own = {Path(options.model).name: {"rows_per_client": options.rows, "f1": scores}}
    common.save(path, common.load(path) | {"machine": common.machine()} | own)


if __name__ == "__main__":
    main()
