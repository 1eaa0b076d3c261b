"""Training and query files, drawn from the corpora of `experiments.corpora.prepare`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dam_jax.data.disk import files
from dam_jax.data.text import sentences

Record = dict[str, Any]
_MIN_WORDS, _MAX_CHARACTERS = 4, 400


def _records(folder: Path, split: str) -> list[Record]:
    paths = sorted(folder.rglob(f"{split}.jsonl*"))
    return [json.loads(line) for path in paths for line in files.lines(path) if line]


def _drawn(records: Sequence[Record], count: int, seed: int) -> list[Record]:
    if len(records) < count:
        raise SystemExit(f"{count} rows are needed, and the corpus has {len(records)}")
    return [records[number] for number in np.random.default_rng(seed).permutation(len(records))[:count]]


def newsgroups(data: Path, split: str, count: int, seed: int, max_words: int = 60) -> list[Record]:
    """Sentences of posts, one from each."""

    def is_prose(sentence: str) -> bool:
        has_words = sum(map(str.isalpha, sentence)) > 0.7 * len(sentence)
        return has_words and _MIN_WORDS <= len(sentence.split()) <= max_words and len(sentence) <= _MAX_CHARACTERS

    posts, rng = _drawn(_records(data / "lm", split), 2 * count, seed), np.random.default_rng(seed)
    usable = (list(filter(is_prose, sentences.split(" ".join(post["text"].split())))) for post in posts)
    return _drawn([{"text": own[rng.integers(len(own))].strip()} for own in usable if own], count, seed)


def reviews(data: Path, split: str, count: int, seed: int) -> list[Record]:
    """Yelp's sentences as prompts, and their sentiments as completions."""
    rows = _drawn(_records(data / "style" / "yelp", split), count, seed)
    return [{"prompt": f"{row['text']}\nSentiment:", "completion": f" {row['label']}"} for row in rows]


def write(path: Path, records: Iterable[Record]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path
