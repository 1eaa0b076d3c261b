"""Small generated inputs in the formats that the examples read."""

import gzip
import json

import numpy as np


def _write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress("".join(json.dumps(record) + "\n" for record in records).encode()))


def posts(folder):
    """Each uses only five of 50 words, so there is something to learn from reading it."""
    rng = np.random.default_rng(0)
    for topic in "abcde":
        texts = [" ".join(f"w{n}" for n in rng.choice(rng.choice(50, 5), 255)) for _ in range(10)]
        _write(folder / topic / "train.jsonl.gz", [{"text": text} for text in texts[:8]])
        _write(folder / topic / "test.jsonl.gz", [{"text": text} for text in texts[8:]])
    return folder


def characters(folder):
    """Each character is a blocky pattern, and each drawing of it adds noise."""
    rng = np.random.default_rng(0)

    def drawn(count, drawers):
        patterns = rng.integers(0, 2, (count, 1, 4, 4)).repeat(7, 2).repeat(7, 3)
        return (200 * patterns + rng.integers(0, 50, (count, drawers, 28, 28))).astype(np.uint8)

    runs = drawn(40, 2).reshape(2, 20, 2, 28, 28)
    np.savez(
        folder / "characters.npz",
        small1=drawn(25, 3),
        small1_alphabet=["a"] * 20 + ["b"] * 5,
        small2=drawn(10, 3),
        small2_alphabet=["b"] * 5 + ["c"] * 5,
        runs_support=runs[:, :, 0],
        runs_query=runs[:, :, 1],
    )
    return folder / "characters.npz"
