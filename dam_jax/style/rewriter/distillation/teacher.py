"""The teacher: a chat model that is asked for rewrites, and is never trained."""

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax import meta, models
from dam_jax.errors import InputError
from dam_jax.models import language, llama, pretrained
from dam_kernels import eight_bit

# Both are under Apache 2.0. The first knows many languages and answers without thinking aloud, and its 8 GB fit most
# GPUs. The second is the smallest that turns most sentences; SmolLM2-360M mostly rewords them.
ON_AN_ACCELERATOR, ON_A_CPU = "Qwen/Qwen3-4B-Instruct-2507", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DRAFTS_ON_AN_ACCELERATOR, _DRAFTS_PER_CORE, _MAX_CORES = 30_000, 1500, 8
_LARGE_TEACHERS_BYTES = 11 * 2**30  # 7.5 GiB of weights, and a batch's keys and values
_INSTRUCTION = (
    "The user writes a sentence that is {own}, or implies so. Rewrite it so that it is clearly {wanted}, in every "
    "part. Change as few words as that takes, and keep all the others. Answer with the rewritten sentence alone, in "
    "the same language."
)
_KEEP, _AVOID = 1.0, -3.0  # on the logits. Left alone, a teacher rewords the content and often leaves the style
_TEMPERATURE = 0.8
BATCH_SIZE, _SMALL_BATCH = 64, 16
_EXTRA_LENGTH = 4  # tokens, and a quarter more


class Task(NamedTuple):
    """What all the sentences of one call have in common."""

    own: str  # the styles, as the teacher is told them
    wanted: str
    demonstrations: Sequence[tuple[str, str]]  # sentences with their rewrites


class WordBias(NamedTuple):
    """For the words of one sentence."""

    keep: Sequence[str]
    avoid: Sequence[str]


def _is_on_a_cpu() -> bool:
    return jax.default_backend() == "cpu"


def for_this_machine() -> dict[str, str | int]:
    """The defaults of the settings. They depend on no clock, so that a seed still fixes a run."""
    if _is_on_a_cpu():
        return {"teacher": ON_A_CPU, "drafts": _DRAFTS_PER_CORE * min(os.cpu_count() or 1, _MAX_CORES)}
    has_room = meta.current_target().memory >= _LARGE_TEACHERS_BYTES
    return {"teacher": ON_AN_ACCELERATOR if has_room else ON_A_CPU, "drafts": _DRAFTS_ON_AN_ACCELERATOR}


def _loaded(name: str) -> models.Pretrained:
    """The hub's weights are in bfloat16, which a CPU is slow in. They are widened one by one, to spare its memory."""
    model = models.load(name, kinds=pretrained.DECODERS, dtype=jnp.bfloat16)
    if not _is_on_a_cpu():
        if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))) > (
            room := meta.current_target().memory
        ):
            raise InputError(f"{name} has {size / 2**30:.1f} GiB of weights, and the device {room / 2**30:.1f}")
        return model.on_device()
    if isinstance(model.config, llama.LlamaConfig) and model.has_subwords and eight_bit.pays():
        return model._replace(params=llama.in_eight_bits(model.params))
    return model._replace(params=jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), model.params))


class Teacher:
    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def _model(self) -> models.Pretrained:
        """Only once it is needed, which it is not for drafts that a stopped run has kept."""
        try:
            return _loaded(self.name)
        except InputError as error:
            raise InputError(f'cannot load the teacher; set another, or loss = "infill" ({error})') from error

    def length(self, text: str) -> int:
        """In tokens. A batch takes as long as its longest text."""
        return len(self._tokens(text))

    def drafts(
        self, task: Task, texts: Sequence[str], word_bias: Sequence[WordBias], key: jax.Array | None
    ) -> list[str]:
        """Its likeliest rewrite of each text, or with a key a sampled one. It is empty if the answer did not end."""
        model = self._model
        longest = max(map(self.length, texts))
        room = longest + longest // 4 + _EXTRA_LENGTH
        # Copies fill the batch, since each size takes as long to compile as dozens of drafts do to write.
        rows = np.resize(range(len(texts)), _SMALL_BATCH if len(texts) <= _SMALL_BATCH else BATCH_SIZE)
        answers = language.generate(
            model,
            model.params,
            [self._prompt(task, texts[row]) for row in rows],
            room,
            key=key,
            temperature=1.0 if key is None else _TEMPERATURE,
            bias=[self._bias(word_bias[row]) for row in rows],
            batch_size=BATCH_SIZE,
        )[: len(texts)]
        lines = [answer.lstrip().partition("\n") for answer in answers]
        return [
            line.strip() if newline or self.length(answer) < room else ""
            for answer, (line, newline, _) in zip(answers, lines)
        ]

    def _tokens(self, text: str) -> list[int]:
        return self._model.tokenizer.encode(text, add_special_tokens=False).ids

    def _bias(self, word_bias: WordBias) -> dict[int, float]:
        """A word's tokens differ after a space. Its first token is enough to avoid it."""
        kept = [token for word in word_bias.keep for form in (word, f" {word}") for token in self._tokens(form)]
        avoided = [token for word in word_bias.avoid for form in (word, f" {word}") for token in self._tokens(form)[:1]]
        return dict.fromkeys(avoided, _AVOID) | dict.fromkeys(kept, _KEEP)

    def _prompt(self, task: Task, text: str) -> str:
        instruction = _INSTRUCTION.format(own=task.own, wanted=task.wanted)
        if self._model.config.text.chat_template is None:
            turns = [f"Sentence: {old}\nRewrite: {new}" for old, new in task.demonstrations]
            return "\n\n".join([instruction, *turns, f"Sentence: {text}\nRewrite:"])
        messages = [{"role": "system", "content": instruction}]
        for old, new in task.demonstrations:
            messages += [{"role": "user", "content": old}, {"role": "assistant", "content": new}]
        prompt = language.chat(self._model, [*messages, {"role": "user", "content": text}], enable_thinking=False)
        # Some templates open the reasoning whatever they are told, and its first line would be taken for the draft.
        return prompt + "\n</think>\n\n" * prompt.rstrip().endswith("<think>")
