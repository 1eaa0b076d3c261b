"""From the judges' verdicts and the texts to figures, each with a bootstrap interval."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dam_jax.data.domains import Row

_RESAMPLES, _LEVEL = 1000, 95
_ORDERS = 4  # of BLEU's n-grams


def intervals(figures: Callable[[np.ndarray], Mapping[str, float]], rows: int) -> dict[str, list[float]]:
    """Percentile intervals of `figures(row numbers)`, from a fixed seed."""
    rng = np.random.default_rng(0)
    samples = [figures(rng.integers(rows, size=rows)) for _ in range(_RESAMPLES)]
    ends = (100 - _LEVEL) / 2, (100 + _LEVEL) / 2
    return {name: np.percentile([sample[name] for sample in samples], ends).tolist() for name in samples[0]}


def summarise(rows: Sequence[Row], outputs: Sequence[str], verdicts: Mapping[str, np.ndarray | None]) -> dict[str, Any]:
    """`verdicts` has s_acc, d_acc, similarity and fluency. A figure is None if one of its judges is."""
    from sacrebleu.metrics import BLEU

    bleu, references = BLEU(lowercase=True, force=True), [list(filter(str.strip, row.references)) for row in rows]
    referenced = sum(map(bool, references))
    against = "references" if referenced == len(rows) else f"references of {referenced} rows" if referenced else "input"
    references = references if referenced else [[row.text] for row in rows]
    ngrams = np.zeros((len(rows), 2 * _ORDERS + 2), int)  # a row without a reference counts for nothing
    for counts, own, output in zip(ngrams, references, outputs, strict=True):
        if own:
            score = bleu.corpus_score([output], [[text] for text in own])
            counts[:] = [*score.counts, *score.totals, score.sys_len, score.ref_len]
    if len(set(map(len, filter(None, references)))) > 1:
        bleu.num_refs = -1  # so that the signature says that it varies
    shares = {name: np.asarray(values, float) for name, values in verdicts.items() if values is not None}
    if {"s_acc", "similarity", "fluency"} <= shares.keys():
        shares["j"] = shares["s_acc"] * shares["similarity"] * shares["fluency"]
    shares["unchanged"] = np.array([row.text.split() == output.split() for row, output in zip(rows, outputs)], float)

    def figures(chosen: np.ndarray) -> dict[str, float]:
        sums = ngrams[chosen].sum(0).tolist()
        found = {"bleu": BLEU.compute_bleu(sums[:_ORDERS], sums[_ORDERS:-2], sums[-2], sums[-1], "exp").score}
        found |= {name: 100 * float(values[chosen].mean()) for name, values in shares.items()}
        return found | ({"g_score": math.sqrt(found["s_acc"] * found["bleu"])} if "s_acc" in found else {})

    return {
        **dict.fromkeys(("s_acc", "bleu", "g_score", "d_acc", "j", "similarity", "fluency", "unchanged")),
        **figures(np.arange(len(rows))),
        "intervals": intervals(figures, len(rows)),
        "bleu_against": against,
        "bleu_signature": str(bleu.get_signature()),
    }
