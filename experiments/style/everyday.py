"""Prints a sentiment run's rewrites of 100 everyday sentences, for reading, and counts what became of them.

    python -m experiments.style.everyday RUN [--fresh | --rows FILE.jsonl]

The sentences in everyday.jsonl are model-written and model-labelled. They are a dev set, and may be tuned on. Those in
fresh.jsonl are made in the same way, and are only for reporting. Sentences with no sentiment are rewritten both ways,
and should come back unchanged.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from dam_jax import style
from dam_jax.cli.shared import start_jax
from experiments import common

DEV, FRESH = Path(__file__).with_suffix(".jsonl"), Path(__file__).with_name("fresh.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--rows", type=Path, default=DEV, help="Other sentences, each with a text and a label.")
    parser.add_argument("--fresh", dest="rows", action="store_const", const=FRESH, default=DEV)
    options = parser.parse_args()
    start_jax()
    model, statuses = style.load(options.run), Counter[tuple[str, str]]()
    rows = [{"kind": "plain"} | json.loads(line) for line in options.rows.read_text("utf-8").splitlines()]
    print(json.dumps({"machine": common.machine()}))
    for wanted in model.labels:
        others = [row for row in rows if row["label"] != wanted]
        for row, record in zip(others, style.rewrites(model, [row["text"] for row in others], wanted)):
            statuses[row["kind"], record.status] += 1
            score = "" if record.score is None else f"{record.score:.2f}"
            print(row["kind"], wanted, record.status, score, row["text"], record.text, sep="\t")
    for (kind, status), count in sorted(statuses.items()):
        print(f"{kind}: {count} {status}")


if __name__ == "__main__":
    main()
