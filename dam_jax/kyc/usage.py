"""Whether a model uses a client's sketch, and how much of it the model knows."""

from typing import Any

from dam_jax.data.counting import Sketch
from dam_jax.kyc import inference
from dam_jax.kyc.heads.counts import min_factor
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.shrinkage import MIN_CLIENTS
from dam_jax.kyc.vocabulary import UNKNOWN


def coverage(model: KycModel, sketch: Sketch) -> dict[str, Any]:
    """Says whether a sketch changes the model's predictions, and how much of it the model knows.

    Args:
        model: What `load` returned.
        sketch: The client's word counts.

    Returns:
        `is_used`, and where it is false the `reason`. `words` is the client's total, `counted` the part that the
        sketch lists, and `known` the part of that in the model's vocabulary; `known_share` is `known` over `words`.
        `distinct` and `known_distinct` count each spelling once. There may be a `warning`.

    >>> found = coverage(kyc.load(kyc_run), kyc.sketch(["joy joy", "joy zebra"]))
    >>> found["known_share"], found["known_distinct"]
    (0.75, 1)
    """
    counts = model.vocabulary.count(sketch)
    is_known = (model.vocabulary.look_up(list(counts.cased)) != UNKNOWN) | model.reads_any_word
    known = sum(count for count, in_vocabulary in zip(counts.cased.values(), is_known) if in_vocabulary)
    reason, warning = _why_unused(model, inference.embed_client(model, counts)), inference.format_warning(model, sketch)
    return {
        "is_used": reason is None,
        **({"reason": reason} if reason else {}),
        "words": counts.sketch.words,
        "counted": counts.cased.total(),
        "known": known,
        "known_share": round(known / max(counts.sketch.words, known, 1), 4),
        "distinct": len(counts.cased),
        "known_distinct": int(is_known.sum()),
        **({"warning": warning} if warning else {}),
    }


def _why_unused(model: KycModel, client: inference.Client) -> str | None:
    head = model.head()
    if head.reads == "nothing":
        return f"the model's head, {model.settings.head}, reads no sketch"
    if client.is_anonymous:
        return inference.NO_KNOWN_WORD
    if head.corrects_plain:
        params, correction = model.weights[model.settings.head], model.task_definition.adaptation.correction
        if not (params["trust"] or min_factor(correction, params, client.digest)):
            if len(model.clients) < MIN_CLIENTS:
                return f"it takes {MIN_CLIENTS} training clients to show that sketches help, so they are ignored"
            return "sketches did not help the clients that were held out in training, so the model ignores them"
    return None
