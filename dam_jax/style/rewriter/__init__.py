"""The rewriter: a T5 or BART, the student, that reads a whole text and writes its rewrite.

    style loss:  "neutral: shut up , this is a damn mess"   ->  "this is a mess"
    rec loss:    "neutral: this is a mess"                  ->  "this is a mess"     it has the style, so it is copied

`student` has its batches and losses, and `decoding` its beam search. Its pairs are given by the user (`given_pairs`) or
distilled from a teacher (`distillation`). The two fit different classifiers, which select among the decoded outputs.
"""

from dam_jax.style.model import Files, Pairing, System
from dam_jax.style.rewriter import given_pairs, student
from dam_jax.style.rewriter.distillation import augmentation, drafting, selection, state, style_margins

FROM_GIVEN_PAIRS = System(
    settings_type=student.PairSettings,
    init=given_pairs.init,
    fit_shots=given_pairs.fit_shots,
    text_form=given_pairs.text_form,
    batch=student.batch,
    losses=student.losses,
    proposer=given_pairs.proposer,
    files=Files(given_pairs.save, given_pairs.load, student.hub_model),
    pairs=Pairing(student.with_capitals),
)

FROM_DISTILLED_PAIRS = FROM_GIVEN_PAIRS._replace(
    settings_type=state.DistillationSettings,
    init=style_margins.init,
    fit_shots=style_margins.fit_shots,
    text_form=student.text_form,
    proposer=selection.proposer,
    files=Files(state.save, state.load, student.hub_model),
    pairs=Pairing(augmentation.from_pairs, distil=drafting.distil_pairs),
)
