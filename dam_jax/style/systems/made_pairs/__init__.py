"""The system for labelled sentences with no pairs: it makes pairs, and trains the pair system's model on them.

`leanings` and `style_words` tell what has a style. A round of `rounds` has `drafting` and `negation` draft rewrites,
`vetting` keep the good ones, and `lessons` turn those into examples. `choosing` ranks what the model then writes.
"""

from dam_jax.style.systems import interface, seq2seq
from dam_jax.style.systems.made_pairs import choosing, leanings, rounds, state
from dam_jax.style.systems.pairs import training

_EPOCHS = 3  # over the sentences, which is about two over their pairs
_MOST_STEPS = 220  # of a stage: more sentences than `drafts` give no more pairs


def _pretrain_steps(rows: int, batch_size: int) -> int:
    return min(max(_EPOCHS * rows // batch_size, 60), _MOST_STEPS)


SYSTEM = interface.System[state.MadePairSettings, state.MadePairState](
    family=seq2seq.FAMILY,
    settings_type=state.MadePairSettings,
    learns_from_pairs=True,
    make_pairs=rounds.make_pairs,
    init=leanings.init,
    save=state.save,
    load=state.load,
    fit_shots=leanings.fit_shots,
    default_buckets=training.default_buckets,
    lengths=seq2seq.lengths,
    select=lambda model, examples: list(examples),
    batch=training.batch,
    losses=training.losses,
    schedule=training.SCHEDULE._replace(
        adapt_epochs=_EPOCHS, most_adapt_steps=_MOST_STEPS, pretrain_steps=_pretrain_steps
    ),
    proposer=choosing.proposer,
    min_score=choosing.MIN_SCORE,
    style_words=lambda model: model.state.markers.clear_words(),
    hub_model=lambda learned: seq2seq.with_lower_casing(learned.backbone),
)
