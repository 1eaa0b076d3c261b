"""The default system: blank the words that carry style, and let T5 fill the blanks under the wanted label.

`state` holds what it learns, `markers` and `reranker` are its two classifiers, and `training` makes its batches and
losses. To rewrite, `refill` chooses and fills blanks with the help of `lexicon`, and `ranking` picks the best result.
"""

from dam_jax.style import seq2seq
from dam_jax.style.baselines.infill import refill, state, training
from dam_jax.style.records import System

SYSTEM = System[state.InfillSettings, state.InfillState](
    family=seq2seq.FAMILY,
    settings_type=state.InfillSettings,
    init=training.init,
    save=state.save,
    load=state.load,
    fit_shots=training.fit_shots,
    default_buckets=seq2seq.default_buckets,
    lengths=seq2seq.lengths,
    select=training.select,
    batch=training.batch,
    losses=training.losses,
    proposer=refill.proposer,
    style_words=lambda model: model.state.markers.clear_words(),
    hub_model=lambda learned: learned.backbone,
)
