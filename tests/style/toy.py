"""A style task that a model of a few thousand weights learns in seconds. The text is generated."""

import json

import jax
import tokenizers

from dam_jax import models
from dam_jax.models import llama, t5
from dam_jax.models.parts.decoders import TextFormat

NOUNS = {"pets": "cat dog hen fox", "cars": "van bus cab jet", "food": "pie egg jam tea"}
STYLES = {"up": "good", "down": "bad"}
CONFIG = """
pretrain_steps = 150
meta_steps = 3
adapt_steps = 10
batch_size = 12
learning_rate = 1e-2
warmup_steps = 2
tasks = 3
buckets = [24]
beams = 2
"""
_SOURCES = {"pets", "cars"}
DOMAINS_BY_STAGE = {
    "in-domain": {"pretrain": {"food"}, "plain": {"food"}},
    "joint": {"pretrain": set(NOUNS), "plain": set(NOUNS)},
    "fine-tuning": {"pretrain": _SOURCES, "plain": _SOURCES, "adapt": {"food"}},
    "domain-shift": {"pretrain": _SOURCES, "plain": _SOURCES},
    "maml": {"pretrain": _SOURCES, "meta": _SOURCES, "inner": {"food"}, "adapt": {"food"}},
    "daml": {"pretrain": _SOURCES, "meta": _SOURCES, "inner": {"food"}, "adapt": {"food"}},
}


def write(folder, styles=STYLES):
    """Three domains, `model` and `config.toml`."""
    for domain, nouns in NOUNS.items():
        (folder / domain).mkdir()
        for split, frames in {"train": ["{0} is {1}", "a {1} {0}", "{1} {0} !"], "test": ["{0} is {1} !"]}.items():
            rows = [
                {"text": frame.format(noun, word), "label": label}
                for frame in frames
                for noun in nouns.split()
                for label, word in styles.items()
            ]
            (folder / domain / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = t5.T5Config(384, 24, 2, 8, 32, 1, 1)
    tokenizer = models.pretrained._byte_tokenizer()
    models.save(models.Pretrained(config, t5.init(config, jax.random.key(0)), tokenizer), folder / "model")
    (folder / "config.toml").write_text(CONFIG)


def write_teacher(folder):
    """A random model that knows only the toy's words, so that some of the drafts that it samples pass."""
    vocabulary = ["<unk>", "</s>", "<end>", "is", *STYLES.values(), *NOUNS["food"].split()]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        tokenizers.normalizers.Lowercase(),
        tokenizers.pre_tokenizers.Whitespace(),
    )
    tokenizer.add_special_tokens(vocabulary[:3])
    config = llama.LlamaConfig(len(vocabulary), 16, 2, 2, 8, 16, 1, 512, text=TextFormat(1, (1, 2)))
    models.save(models.Pretrained(config, llama.init(config, jax.random.key(0)), tokenizer), folder)
