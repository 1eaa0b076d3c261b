"""Each system's settings where they differ from the T5 system's defaults.

"cpu" was tuned on Yelp dev. "paper" has the authors' sizes and rates, and is meant for an accelerator.
"""

from typing import Any

_WORDS: dict[str, Any] = {"strategy": "fine-tuning", "batch_size": 64, "buckets": (10, 16, 26)}
_WORDS |= {"learning_rate": 2e-3, "meta_learning_rate": 1e-3, "warmup_steps": 50, "inner_lr": 0.1}
_WORDS |= {"support_sentences": 8, "query_sentences": 8, "checkpoint_every": 1000}
_GUIDED = _WORDS | {"pretrain_steps": 2000, "meta_steps": 2000}

_CPU: dict[str, dict[str, Any]] = {
    "t5": {},
    "controlgen": _GUIDED,
    "catgen": _GUIDED,
    "dast": _GUIDED | {"strategy": "joint"},
    "crossalign": _WORDS
    | {"pretrain_steps": 2500, "meta_steps": 2500, "vocabulary": 3000}
    | {"learning_rate": 1.5e-3, "word_shuffle": 1, "style_weight": 0.3},
    "fgim": _WORDS
    | {"pretrain_steps": 5000, "meta_steps": 5000, "vocabulary": 3000, "hidden": 384, "word_dropout": 0.0},
}

# The steps are about 20 epochs of Yelp's 444,000 sentences; FGIM's, 200.
_LARGE: dict[str, Any] = {"vocabulary": 10_000, "embedding": 100, "hidden": 500, "style_width": 200, "filters": 128}
_LARGE |= {"learning_rate": 5e-4, "temperature": 0.1, "pretrain_steps": 70_000, "meta_steps": 70_000}
_PAPER: dict[str, dict[str, Any]] = {
    "t5": {"loss": "paper", "learning_rate": 1e-5, "meta_learning_rate": 1e-5, "inner_lr": 1e-4}
    | {"pretrain_steps": 100_000, "meta_steps": 100_000, "checkpoint_every": 5000},
    "controlgen": _LARGE,
    "catgen": _LARGE | {"embedding": 256, "hidden": 256, "style_width": 256},
    "dast": _LARGE | {"style_width": 150},
    "crossalign": _LARGE | {"pretrain_steps": 0, "meta_steps": 140_000, "word_shuffle": 3, "style_weight": 0.1},
    "fgim": {
        "vocabulary": 10_000,
        "embedding": 256,
        "hidden": 256,
        "layers": 2,
        "batch_size": 128,
        "latent_margin": 6.9,
    }
    | {"learning_rate": 1e-3, "warmup_steps": 2000, "pretrain_steps": 350_000, "meta_steps": 350_000},
}


def changes(system: Any, preset: Any) -> dict[str, Any]:
    """None for a name that is not known, which is for `Settings` to refuse."""
    return _CPU.get(str(system), {}) | (_PAPER.get(str(system), {}) if preset == "paper" else {})
