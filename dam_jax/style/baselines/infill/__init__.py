"""The infill baseline: it blanks the words that carry style, and has T5 fill the blanks under the wanted label.

`state` holds what it learns, and `training` makes its batches and losses. To rewrite, `refill` chooses and fills blanks
with the help of `lexicon`, and `ranking` picks the best result.

A marker is a word that carries style, according to `classifiers.markers`. A sentence with no marker of another style
stays as it is. Otherwise its strongest marker is blanked and filled, and the results are ranked by style, fluency and
how little they change. If the best is not clearly in the wanted style, a second round blanks every marker, a wider
span, or a gap between two words.
"""

from dam_jax.style import seq2seq
from dam_jax.style.baselines.infill import refill, state, training
from dam_jax.style.model import Files, System

SYSTEM = System(
    settings_type=state.InfillSettings,
    init=training.init,
    fit_shots=training.fit_shots,
    text_form=lambda model: seq2seq.text_form(model)._replace(style_words=model.state.markers.clear_words),
    select=training.select,
    batch=training.batch,
    losses=training.losses,
    proposer=refill.proposer,
    files=Files(state.save, state.load, hub_model=lambda learned: learned.backbone),
)
