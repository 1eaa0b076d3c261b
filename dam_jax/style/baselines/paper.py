"""The system of Li et al. (2022) as they wrote it: copy the sentence, and make a discriminator see another style.

The discriminator reads the decoder's states, not its tokens, so the model can satisfy it while still copying its
input. That is why this is not the default. The paper leaves the pooling and the hidden width open: here they are
the mean over tokens, and the model's width. The losses themselves are `style.losses.atm_losses`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from etils import epath

from dam_jax.data.text import words
from dam_jax.models.weights import tensor_files
from dam_jax.style import losses, seq2seq
from dam_jax.style.losses import AtmBatch, TokenPairs
from dam_jax.style.model import Files, ModelSpec, StyleModel, System, Weights
from dam_jax.style.records import Example, changes, other_labels, unscored

_CRITIC_FILE = "discriminator.safetensors"
_EXTRA_LENGTH = 8  # tokens by which a rewrite may exceed the longest bucket


class PaperSettings(seq2seq.Seq2SeqSettings):
    FIXED: ClassVar[tuple[str, ...]] = ("gumbel",)

    gumbel: bool = False


@dataclasses.dataclass(frozen=True)
class PaperState(seq2seq.BackboneState):
    critic: dict[str, Any]  # the discriminator, which is frozen after stage 1

    @property
    def weights(self) -> Weights:
        return Weights(self.backbone.params, self.critic)

    def with_weights(self, weights: Weights) -> "PaperState":
        return PaperState(self.backbone._replace(params=weights.params), weights.critic)


Model = StyleModel[PaperSettings, PaperState]


def _init(spec: ModelSpec[PaperSettings], name: str, sources: Sequence[Sequence[Example]], seed: int) -> Model:
    backbone = seq2seq.new_backbone(spec.system_settings, name, seed)
    critic = losses.init_discriminator(backbone.config.width, len(spec.labels), jax.random.key(seed))
    return spec.with_state(PaperState(backbone, critic))


def _save(state: PaperState, run: epath.Path) -> None:
    seq2seq.save_backbone(state.backbone, run)
    tensor_files.write(state.critic, run / _CRITIC_FILE)


def _load(run: epath.Path) -> PaperState:
    return PaperState(seq2seq.load_backbone(run), tensor_files.read(run / _CRITIC_FILE))


def _batch(
    model: Model, examples: Sequence[Example], domain: int, length: int, rng: np.random.Generator, same_shapes: bool
) -> AtmBatch:
    bodies = [seq2seq.tokens(model, example.words) for example in examples]
    label = np.array([example.label for example in examples], np.int32)
    wanted = other_labels(label, len(model.labels), rng)
    target = seq2seq.pad(model, [[*body, model.state.backbone.config.end_id] for body in bodies], length)

    def pairs_under(labels: np.ndarray) -> TokenPairs:
        sources = [seq2seq.source(model, number, body) for number, body in zip(labels, bodies)]
        return TokenPairs(seq2seq.pad(model, sources, length), target)

    return AtmBatch(pairs_under(label), pairs_under(wanted), label, wanted)


def _losses(model: Model) -> losses.Losses:
    settings = model.system_settings
    return losses.atm_losses(
        seq2seq.network(model, training=True),
        reconstruction=settings.reconstruction,
        discriminator=settings.discriminator,
        gumbel=settings.gumbel,
    )


def _rewrite(model: Model, examples: Sequence[Example]) -> list[list[words.Edit]]:
    backbone, length = model.state.backbone, model.buckets[-1] + _EXTRA_LENGTH
    sources = [seq2seq.source(model, example.label, seq2seq.tokens(model, example.words)) for example in examples]
    requests = [seq2seq.Request(source, backbone.config.end_id, length) for source in sources]
    edits = []
    for example, hypotheses in zip(examples, seq2seq.decode(model, requests, length)):
        text = backbone.tokenizer.decode(hypotheses[0].tokens) if hypotheses else ""
        edits.append(differences(example.words, words.keys(text)) if text else [])
    return edits


def differences(before: list[str], after: list[str]) -> list[words.Edit]:
    """The edits to lexical words. The tokenizer drops or normalises other symbols, and that is no rewrite."""
    return [
        words.Edit(first, end, " ".join(after[new_first:new_end]))
        for first, end, new_first, new_end in changes(before, after)
        if all(map(words.is_lexical, before[first:end]))
    ]


SYSTEM = System(
    settings_type=PaperSettings,
    init=_init,
    text_form=seq2seq.text_form,
    batch=_batch,
    losses=_losses,
    proposer=lambda model: unscored(functools.partial(_rewrite, model)),
    files=Files(_save, _load, hub_model=lambda state: state.backbone),
)
