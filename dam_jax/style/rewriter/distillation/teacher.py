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
# GPUs. The second is the smallest that flips most sentences; SmolLM2-360M mostly paraphrases.
ON_AN_ACCELERATOR, ON_A_CPU = "Qwen/Qwen3-4B-Instruct-2507", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DRAFTS_ON_AN_ACCELERATOR, _DRAFTS_PER_CORE, _MAX_CORES = 30_000, 1500, 8
_LARGE_TEACHERS_BYTES = 11 * 2**30  # 7.5 GiB of weights, and a batch's keys and values
_INSTRUCTION = (
    "The user writes a sentence that is {own}, or implies so. Rewrite it so that it is clearly {wanted}, in every "
    "part. Change as few words as that takes, and keep all the others. Answer with the rewritten sentence alone, in "
    "the same language."
)
_KEEP, _AVOID = 1.0, -3.0  # logit biases; without them a teacher paraphrases the content and often keeps the style
_TEMPERATURE = 0.8
BATCH_SIZE = 64
# A batch is padded to one of these sizes. A CPU pays for each row of padding, and an accelerator for each compilation.
_SIZES_ON_A_CPU, _SIZES_ON_AN_ACCELERATOR = (4, 8, 16, 24, 32, 48, BATCH_SIZE), (16, BATCH_SIZE)
_EXTRA_LENGTH = 4  # a draft may exceed its source by a quarter and this many tokens


class Task(NamedTuple):
    """What all the sentences of one call have in common."""

    own: str  # the styles, as the teacher is told them
    wanted: str
    demonstrations: Sequence[tuple[str, str]]  # sentences with their rewrites


class WordBias(NamedTuple):
    """The words of one sentence whose logits are raised, and those whose logits are lowered."""

    keep: Sequence[str]
    avoid: Sequence[str]


def _is_on_a_cpu() -> bool:
    return jax.default_backend() == "cpu"


def for_this_machine() -> dict[str, str | int]:
    """The default teacher and draft budget. They depend on no timing, so that a seed still determines a run."""
    if _is_on_a_cpu():
        return {"teacher": ON_A_CPU, "drafts": _DRAFTS_PER_CORE * min(os.cpu_count() or 1, _MAX_CORES)}
    has_room = meta.current_target().memory >= _LARGE_TEACHERS_BYTES
    return {"teacher": ON_AN_ACCELERATOR if has_room else ON_A_CPU, "drafts": _DRAFTS_ON_AN_ACCELERATOR}


def _loaded(name: str) -> models.Pretrained:
    """Loads the teacher. bfloat16 is slow on a CPU, so there it is quantised or upcast, leaf by leaf to save memory."""
    model = models.load(name, kinds=pretrained.DECODERS, dtype=jnp.bfloat16)
    if not _is_on_a_cpu():
        size, room = sum(leaf.nbytes for leaf in jax.tree.leaves(model.params)), meta.current_target().memory
        if size > room:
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
        """Loaded lazily, since a run whose drafts are all cached needs no teacher."""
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
        """A greedy rewrite of each text, or with a key a sampled one. A draft that hit the length limit is empty."""
        model = self._model
        longest = max(map(self.length, texts))
        room = longest + longest // 4 + _EXTRA_LENGTH
        sizes = _SIZES_ON_A_CPU if _is_on_a_cpu() else _SIZES_ON_AN_ACCELERATOR
        rows = np.resize(range(len(texts)), min(size for size in sizes if size >= len(texts)))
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
        """The logit bias by token. A word has other tokens after a space, and penalising its first token avoids it."""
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
        # Some chat templates always open a reasoning block, whose first line would be taken for the draft.
        return prompt + "\n</think>\n\n" * prompt.rstrip().endswith("<think>")
