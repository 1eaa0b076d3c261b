"""The independent scorer behind the headline figure g. It shares no model and no code with the product.

    python -m experiments.style.score TEST.jsonl OUTPUTS.txt...

Each file of outputs has one rewrite for each row of TEST.jsonl. For each file it prints, from 0 to 100:

    acc     outputs to which DistilBERT, fine-tuned on SST-2, gives another label than their row's
    bleu1   BLEU against each row's first reference; bleuN is against all of them, and self against the input
    g       the geometric mean of acc and bleu1, or of acc and self where the rows have no references
    same    outputs that equal their input

Only sentiment has a judge, so other styles get no acc and no g. The judge must never train, filter or rerank a system.
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sacrebleu.metrics import BLEU

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTIMENTS = {"negative", "positive"}
_BATCH = 32

Judge = Callable[[Sequence[str]], list[str]]  # from texts to their labels

_CLITIC = "s|m|d|ll|re|ve"
# In order. Corpora and systems each spell numbers, marks and clitics their own way, and BLEU must not count that.
_NORMALISATIONS = [
    ("’", "'"),
    (r"_ ?num ?_|num_(?:num|extend)|\b\d+(?:[.,:]\d+)*\b", " _num_ "),
    (r'\.{3}|[!"$(),.:;?]', r" \g<0> "),
    (r"([a-z]) ?n ?[ '`] ?t\b", r"\1 n't"),
    (rf"(?<=[a-z])(?: ?' ?| )({_CLITIC})\b(?!-)", r" '\1"),
]


def normalised(text: str) -> str:
    text = text.lower()
    for pattern, replacement in _NORMALISATIONS:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split())


def load_judge(name: str) -> Judge:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()

    def judge(texts: Sequence[str]) -> list[str]:
        labels = []
        for first in range(0, len(texts), _BATCH):
            inputs = tokenizer(list(texts[first : first + _BATCH]), padding=True, truncation=True, return_tensors="pt")
            with torch.no_grad():
                logits = model(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask).logits
            labels += [model.config.id2label[number].lower() for number in logits.argmax(1).tolist()]
        return labels

    return judge


def _bleu(outputs: Sequence[str], references_by_row: Sequence[Sequence[str]]) -> float:
    """Rows may have different numbers of references."""
    most = max(map(len, references_by_row))
    padded = [[*map(normalised, own), *[None] * (most - len(own))] for own in references_by_row]
    return BLEU(tokenize="none", force=True).corpus_score(outputs, list(zip(*padded))).score


def figures(rows: Sequence[dict[str, Any]], lines: Sequence[str], judge: Judge | None) -> dict[str, float]:
    outputs, found = list(map(normalised, lines)), {}
    if judge:
        found["acc"] = 100 * sum(label != row["label"] for label, row in zip(judge(outputs), rows)) / len(rows)
    if all(row.get("references") for row in rows):
        found["bleu1"] = _bleu(outputs, [row["references"][:1] for row in rows])
        found["bleuN"] = _bleu(outputs, [row["references"] for row in rows])
    found["self"] = _bleu(outputs, [[row["text"]] for row in rows])
    if judge:
        found["g"] = math.sqrt(found["acc"] * found.get("bleu1", found["self"]))
    found["same"] = 100 * sum(output == normalised(row["text"]) for output, row in zip(outputs, rows)) / len(rows)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", type=Path)
    parser.add_argument("outputs", type=Path, nargs="+")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.test.read_text("utf-8").splitlines()]
    judge = load_judge(JUDGE) if {row["label"] for row in rows} <= SENTIMENTS else None
    for path in options.outputs:
        lines = path.read_text("utf-8").splitlines()
        if len(lines) != len(rows):
            sys.exit(f"{path} has {len(lines)} lines for {len(rows)} rows")
        print(path.stem, *(f"{name} {value:.1f}" for name, value in figures(rows, lines, judge).items()), flush=True)


if __name__ == "__main__":
    main()
