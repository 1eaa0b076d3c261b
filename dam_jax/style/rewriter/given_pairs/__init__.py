"""The system for data that has pairs: T5 reads a whole text, and writes its rewrite.

    style loss:  "neutral: shut up , this is a damn mess"   ->  "this is a mess"
    rec loss:    "neutral: this is a mess"                  ->  "this is a mess"     it needs nothing, so it stays

`state` holds what it learns, `training` makes its batches and losses, `writing` decodes, and `choosing` ranks.
"""

from dam_jax.style import records, seq2seq
from dam_jax.style.rewriter import student
from dam_jax.style.rewriter.given_pairs import choosing, state

SYSTEM = records.System[state.PairSettings, state.PairState](
    family=seq2seq.FAMILY,
    settings_type=state.PairSettings,
    learns_from_pairs=True,
    init=student.init,
    save=state.save,
    load=state.load,
    fit_shots=student.fit_shots,
    default_buckets=student.default_buckets,
    lengths=seq2seq.lengths,
    select=lambda model, examples: list(examples),
    batch=student.batch,
    losses=student.losses,
    schedule=student.SCHEDULE,
    proposer=choosing.proposer,
    min_score=choosing.MIN_SCORE,
    writable_labels=lambda model: model.state.seen.wanted_labels,
    sentences_at_once=lambda model: model.state.seen.sentences,
    longest_pair=lambda model: model.state.seen.longest,
    style_words=lambda model: model.state.markers.clear_words(),
    casing=lambda model: model.state.casing,
    lessons=student.with_capitals,
    hub_model=student.hub_model,
)
