"""Simple baselines: TF-IDF with logistic regression, and the language model interpolated with the client's unigrams."""

from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from dam_jax import kyc
from dam_jax.data import corpora
from dam_jax.kyc import clients, features, inference, sketches
from experiments.kyc.measure import Case

_INTERPOLATION_WEIGHTS = np.linspace(0, 0.5, 26)


def tf_idf(model: kyc.KycModel, folder: Path, given: dict[str, Case]) -> dict[str, float]:
    """Trained on the unigrams and bigrams of all the training clients' rows."""
    rows = [
        row for name in model.clients for row in clients.read(corpora.need_split(folder / name, "train"), "classify")
    ]
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True), LogisticRegression(C=10))
    pipeline.fit([row.text for row in rows], [row.label for row in rows])
    return {
        name: round(100 * pipeline.score([row.text for row in case.scored], [row.label for row in case.scored]), 3)
        for name, case in given.items()
    }


def unigrams(model: kyc.KycModel, folder: Path, given: dict[str, Case]) -> dict[str, float]:
    """Each client gets the interpolation weight that is best on its own scored text, which favours this baseline."""
    found = {}
    for name, case in given.items():
        (texts,) = features.encode_cached(model, [[row.text for row in case.scored]])
        plain = np.exp(np.concatenate(inference.scores(model, texts, inference.ANONYMOUS)))
        sketch = kyc.sketch(row.text for row in case.sketched)
        counts = sketches.retokenize(model, model.vocabulary.count(sketch)).by_column
        unigram = counts[[each for encoded in texts for each in encoded.text.classes]] / counts.sum()
        found[name] = round(
            min(np.exp(-np.log((1 - weight) * plain + weight * unigram).mean()) for weight in _INTERPOLATION_WEIGHTS), 3
        )
    return found


BASELINES = {"classify": tf_idf, "lm": unigrams}
