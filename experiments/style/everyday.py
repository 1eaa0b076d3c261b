"""Prints a sentiment run's rewrites of everyday sentences, for reading, and counts what became of them.

    python -m experiments.style.everyday RUN [--fresh | --rows FILE.jsonl]

The sentences in everyday.jsonl are model-written and model-labelled. They are a dev set, and may be tuned on. Those in
fresh.jsonl are made in the same way, and are only for reporting. Sentences with no sentiment are rewritten both ways,
and should come back unchanged. Whoever reads the output adds "usable" or "unusable" to each rewritten line, and
`table` counts those.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from dam_jax import style
from dam_jax.cli.shared import start_jax
from experiments import common

DEV, FRESH = Path(__file__).with_suffix(".jsonl"), Path(__file__).with_name("fresh.jsonl")


def table(read: Path) -> str:
    lines = [line.split("\t") for line in read.read_text("utf-8").splitlines() if "\t" in line]
    counts = Counter((cells[0], cells[-1] if cells[2] == "rewritten" else "unchanged") for cells in lines)
    kinds, verdicts = list(dict.fromkeys(kind for kind, _ in counts)), ("usable", "unusable", "unchanged")
    rows = [[kind, *(str(counts[kind, verdict]) for verdict in verdicts)] for kind in kinds]
    return common.table(("Kind of sentence", "Usable", "Rewritten, but not usable", "Came back unchanged"), rows)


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
