"""The system for labelled sentences with no pairs: it makes pairs, and trains the pair system's model on them.

`drafting` has the `teacher` write rewrites, and `vetting` keeps those that the classifier of `leanings` and a measure
of content accept. `lessons` turns the pairs into what the model trains on, and `choosing` ranks what it then writes.
"""

from dam_jax.style import records, seq2seq
from dam_jax.style.rewriter import student
from dam_jax.style.rewriter.made_pairs import choosing, drafting, leanings, lessons, state, teacher

_LESSONS_PER_SENTENCE = 1.5


def _most_steps(rows: int, settings: state.MadePairSettings) -> int:
    return student.most_steps(int(_LESSONS_PER_SENTENCE * min(rows, settings.drafts or rows)), settings)


SYSTEM = records.System[state.MadePairSettings, state.MadePairState](
    family=seq2seq.FAMILY,
    settings_type=state.MadePairSettings,
    learns_from_pairs=True,
    for_this_machine=teacher.for_this_machine,
    make_pairs=drafting.make_pairs,
    lessons=lessons.from_pairs,
    init=leanings.init,
    save=state.save,
    load=state.load,
    fit_shots=leanings.fit_shots,
    default_buckets=student.default_buckets,
    lengths=seq2seq.lengths,
    select=lambda model, examples: list(examples),
    batch=student.batch,
    losses=student.losses,
    schedule=student.SCHEDULE._replace(most_steps=_most_steps),
    proposer=choosing.proposer,
    min_score=choosing.MIN_SCORE,
    style_words=lambda model: model.state.markers.clear_words(),
    casing=lambda model: model.state.casing,
    hub_model=student.hub_model,
)
