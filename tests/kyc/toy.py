"""Generated clients for the three tasks. The last client of each has only a test file."""

import json

import numpy as np

from dam_jax import kyc, models
from dam_jax.models import bert

TOPICS = [consonant + vowel + "x" for consonant in "bdfgkl" for vowel in "aeiou"]
MOODS = {"up": "joy", "down": "woe"}
NAMES = {"PER": ["Ann", "Bob Lee"], "LOC": ["Oslo", "Rio"]}
NEW = "new"
SMALL = {"groups": 4, "window": 32, "sketch_hidden": 16, "digest": 8, "warmup_steps": 2}
SETTINGS = {
    "classify": kyc.Settings(**SMALL, head_steps=80, head_rate=1e-2, hidden=0, folds=1, virtual_clients=12),
    "ner": kyc.Settings(**SMALL, head_steps=150, head_rate=1e-2, hidden=32, folds=1, virtual_clients=4, head_units=32),
    "lm": kyc.Settings(**SMALL, trunk_steps=40, head_steps=20, virtual_clients=4),
}


def review(rng, topics, up):
    """Half of the reviews give no sign of their label, so it pays to know the client's share."""
    label = "up" if rng.random() < up else "down"
    return {"text": f"{rng.choice(topics)} is {MOODS[label] if rng.random() < 0.5 else 'so'}", "label": label}


def tagged(rng, topics):
    kind = rng.choice(list(NAMES))
    name = [f"{word}\t{'I' if i else 'B'}-{kind}" for i, word in enumerate(rng.choice(NAMES[kind]).split())]
    return "\n".join([f"{rng.choice(topics)}\tO", *name, f"{rng.choice(topics)}\tO", "", ""])


def write(folder, task):
    """`clients`, and a BERT in `bert`."""
    rng = np.random.default_rng(0)
    for name in (*"abcdef", NEW):
        topics, client = rng.choice(TOPICS, 6, replace=False), folder / "clients" / name
        client.mkdir(parents=True)
        for split in ("test",) if name == NEW else ("train", "test"):
            size = 400 if name == NEW else 200 if split == "train" else 40
            if task == "ner":
                (client / f"{split}.conll").write_text("".join(tagged(rng, topics) for _ in range(size // 4)))
                continue
            rows = [
                {"text": " ".join(rng.choice(topics, 3))}
                if task == "lm"
                else review(rng, topics, 0.9 if name == NEW else 0.5)
                for _ in range(size)
            ]
            (client / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    small = models.load("bert-tiny")._replace(config=bert.BertConfig(384, 32, 2, 32, 1, 32))
    models.save(small.with_random_weights(0), folder / "bert")


def train(folder, task, out="run", settings=None, **options):
    options = {"model": "lstm-tiny" if task == "lm" else str(folder / "bert")} | options
    kyc.train(task, folder / "clients", folder / out, settings=settings or SETTINGS[task], **options)
    return kyc.load(folder / out)
