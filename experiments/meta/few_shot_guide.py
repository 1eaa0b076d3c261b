"""Runs the program of docs/guides/few-shot.md as it is written, with a folder's clients as the classes.

    python -m experiments.meta.few_shot_guide DATA WORK

DATA is the folder of 20 Newsgroups, `lm`. WORK gets the guide's texts.csv.
"""

import contextlib
import csv
import io
import re
import time
from pathlib import Path

from dam_jax.data import corpora, documents
from experiments import common

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "few-shot.md"


def program() -> str:
    return "\n".join(re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL))


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()
    clients = corpora.clients_in(options.data)
    rows = [
        (row.text, name) for name in clients for row in documents.stream(corpora.need_split(clients[name], "train"))
    ]
    options.work.mkdir(parents=True, exist_ok=True)
    with (options.work / "texts.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    started = time.process_time()
    with contextlib.chdir(options.work), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(program(), {})
    result = {"rows": len(rows), "cpu_seconds": round(time.process_time() - started), "printed": printed.getvalue()}
    common.save(options.out / "few_shot_guide.json", {"machine": common.machine()} | result)
    print(printed.getvalue())


if __name__ == "__main__":
    main()
