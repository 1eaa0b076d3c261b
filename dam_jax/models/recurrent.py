"""A GRU encoder and decoder over words, with or without attention, and free-running Gumbel decoding.

Token 0 is padding. Token 1 ends a sentence, and also starts the decoder. The embedding is also the output layer.
"""

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dam_jax.models.parts.layers import AnyArray

PAD, END = 0, 1
_MASKED = -1e9
_MAX_DISTANCE = 8  # attention has a learned bias for each relative position up to this distance


@dataclass(frozen=True)
class RecurrentConfig:
    vocab_size: int
    embedding: int
    hidden: int  # the size of the encoder's state
    code: int  # the decoder's extra units, which hold the style code
    attends: bool


class Reading(NamedTuple):
    states: Float[Array, "batch source hidden"]
    words: Float[Array, "batch source embedding"]
    mask: Bool[AnyArray, "batch source"]
    last: Float[Array, "batch hidden"]


class Sample(NamedTuple):
    """A straight-through sample: one word per position, with the gradient of a softmax over its candidates."""

    candidates: Int[AnyArray, "batch length candidate"]
    weights: Float[Array, "batch length candidate"]
    states: Float[Array, "batch length state"]
    mask: Bool[AnyArray, "batch length"]  # true up to and including the end token

    def embedded(self, table: Float[Array, "word width"]) -> Float[Array, "batch length width"]:
        return _mixed(self.weights, jnp.take(table, self.candidates, axis=0))


def _mixed(weights: Array, vectors: Array) -> Array:
    return jnp.einsum("...k,...kd->...d", weights, vectors)


class Linear(nn.Module):
    """Unlike `nn.Dense`, it knows its shape beforehand, and so can be called inside `lax.scan`."""

    inputs: int
    outputs: int

    def setup(self) -> None:
        self.kernel = self.param("kernel", nn.initializers.lecun_normal(), (self.inputs, self.outputs))
        self.bias = self.param("bias", nn.initializers.zeros, (self.outputs,))

    def __call__(self, x: Array) -> Array:
        return x @ self.kernel + self.bias


class Gru(nn.Module):
    """A GRU whose inputs are already projected to the three gates, so that a whole sentence needs one input matmul."""

    width: int

    def setup(self) -> None:
        self.kernel = self.param("kernel", nn.initializers.lecun_normal(), (self.width, 3 * self.width))

    def step(self, state: Array, gates: Array) -> Array:
        (reset, keep, new), (hidden_reset, hidden_keep, hidden_new) = (
            jnp.split(x, 3, -1) for x in (gates, state @ self.kernel)
        )
        kept = jax.nn.sigmoid(keep + hidden_keep + 1)  # the + 1 starts the update gate near keeping the state
        return kept * state + (1 - kept) * jnp.tanh(new + jax.nn.sigmoid(reset + hidden_reset) * hidden_new)

    def __call__(self, state: Array, gates: Float[Array, "batch length gates"]) -> Float[Array, "batch length width"]:
        states = lax.scan(lambda h, x: (self.step(h, x),) * 2, state + 0 * gates[:, 0, :1], gates.swapaxes(0, 1))[1]
        return states.swapaxes(0, 1)


class Attention(nn.Module):
    """The attention of Luong et al. (2015), with two additions that let it copy from the first training step.

    A relative position bias starts out favouring the same position in the source, and a gate passes the attended
    embedding directly to the output layer.
    """

    config: RecurrentConfig

    def setup(self) -> None:
        config, width = self.config, self.config.hidden + self.config.code
        self.query = Linear(width, config.hidden)
        self.mix = Linear(width + config.hidden + config.embedding, config.hidden)
        self.out = Linear(config.hidden, config.embedding + 1)
        self.nearness = self.param(
            "nearness", lambda _: -3.0 * jnp.abs(jnp.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1)).clip(max=2)
        )

    def __call__(self, states: Float[Array, "batch length state"], positions: Array, reading: Reading) -> Array:
        distances = (jnp.arange(reading.mask.shape[1]) - positions[:, None]).clip(-_MAX_DISTANCE, _MAX_DISTANCE)
        scores = jnp.einsum("btd,bsd->bts", self.query(states), reading.states) * self.config.hidden**-0.5
        weights = jax.nn.softmax(
            jnp.where(reading.mask[:, None], scores + self.nearness[distances + _MAX_DISTANCE], _MASKED)
        )
        word = weights @ reading.words
        out = self.out(jnp.tanh(self.mix(jnp.concatenate([states, weights @ reading.states, word], -1))))
        return out[..., 1:] + jax.nn.sigmoid(out[..., :1]) * word


class Recurrent(nn.Module):
    """A subclass injects the style through the decoder's first state, which is also an input to every later step."""

    config: RecurrentConfig

    def setup(self) -> None:
        config, width = self.config, self.config.hidden + self.config.code
        shape = (config.vocab_size, config.embedding)
        self.embedding = self.param("embedding", nn.initializers.normal(config.embedding**-0.5), shape)
        self.word_bias = self.param("word_bias", nn.initializers.zeros, shape[:1])
        self.encoder, self.to_encoder = Gru(config.hidden), Linear(config.embedding, 3 * config.hidden)
        self.decoder, self.to_decoder = Gru(width), Linear(config.embedding, 3 * width)
        self.from_first = Linear(width, 3 * width)
        self.output = Attention(config) if config.attends else Linear(width, config.embedding)

    def first_state(self, content: Float[Array, "batch hidden"], label: AnyArray, domain: AnyArray) -> Array:
        raise NotImplementedError

    def __call__(self, tokens: Int[AnyArray, "batch length"], label: AnyArray, domain: AnyArray) -> Array:
        """The logits of reconstructing `tokens`."""
        reading = self.read(tokens)
        return self.forced(reading, self.first_state(reading.last, label, domain), tokens)[1]

    def read(self, tokens: Int[AnyArray, "batch length"]) -> Reading:
        words, mask = self._words(tokens), tokens != PAD
        states = self.encoder(jnp.zeros((len(tokens), self.config.hidden), words.dtype), self.to_encoder(words))
        is_last = jnp.arange(mask.shape[1]) == mask.sum(1, keepdims=True) - 1
        return Reading(states, words, mask, jnp.where(is_last[..., None], states, 0).sum(1))

    def forced(self, reading: Reading, first: Array, tokens: Int[AnyArray, "batch length"]) -> tuple[Array, Array]:
        """The decoder's states and logits under teacher forcing."""
        fed = self._words(jnp.pad(tokens[:, :-1], ((0, 0), (1, 0)), constant_values=END))
        states = self.decoder(first, self.to_decoder(fed) + self.from_first(first)[:, None])
        return states, self._logits(self._outputs(states, jnp.arange(tokens.shape[1]), reading))

    def sampled(self, reading: Reading, first: Array, key: Array, temperature: float, candidates: int) -> Sample:
        """Straight-through Gumbel-softmax decoding (Jang et al. 2017), for as many steps as the source has tokens.

        Only the top `candidates` words take part, so the backward pass never touches the whole vocabulary.
        """
        length, count = reading.mask.shape[1], min(candidates, self.config.vocab_size)
        constant = self.from_first(first)

        def step(carry: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple[Array, Array], tuple]:
            state, output = self._advance(*carry, constant, inputs[0], reading)
            ids = lax.top_k(lax.stop_gradient(self._logits(output)), count)[1]
            vectors = jnp.take(self.embedding, ids, axis=0)
            noisy = jnp.einsum("bd,bkd->bk", output, vectors) + self.word_bias[ids] + inputs[1]
            soft, best = jax.nn.softmax(noisy / temperature), jnp.arange(count) == noisy.argmax(1, keepdims=True)
            weights = best + soft - lax.stop_gradient(soft)
            word = _mixed(weights, vectors) * self.config.embedding**0.5
            return (state, word), (ids, weights, state, (best & (ids == END)).any(1))

        noise = jax.random.gumbel(key, (length, len(first), count), first.dtype)
        found = lax.scan(step, (first, self._start_embedding(first)), (jnp.arange(length), noise))[1]
        ids, weights, states, ends = (each.swapaxes(0, 1) for each in found)
        return Sample(ids, weights, states, ends.cumsum(1) - ends == 0)

    def greedy(self, reading: Reading, first: Array, length: int, allowed: Bool[AnyArray, " word"]) -> Array:
        constant = self.from_first(first)

        def step(carry: tuple[Array, Array], position: Array) -> tuple[tuple[Array, Array], Array]:
            state, output = self._advance(*carry, constant, position, reading)
            token = jnp.where(allowed, self._logits(output), _MASKED).argmax(-1)
            return (state, self._words(token)), token

        return lax.scan(step, (first, self._start_embedding(first)), jnp.arange(length))[1].T

    def _words(self, tokens: AnyArray) -> Array:
        return jnp.take(self.embedding, tokens, axis=0) * self.config.embedding**0.5

    def _start_embedding(self, first: Array) -> Array:
        # Depends on `first`, since under shard_map a scan's carry must vary over the devices from the start.
        return self._words(jnp.full(len(first), END)) + 0 * first[:, :1]

    def _outputs(self, states: Array, positions: Array, reading: Reading) -> Array:
        return self.output(states, positions, reading) if isinstance(self.output, Attention) else self.output(states)

    def _advance(
        self, state: Array, word: Array, constant: Array, position: Array, reading: Reading
    ) -> tuple[Array, Array]:
        state = self.decoder.step(state, self.to_decoder(word) + constant)
        return state, self._outputs(state[:, None], position[None], reading)[:, 0]

    def _logits(self, outputs: Array) -> Array:
        return jnp.einsum("...d,vd->...v", outputs, self.embedding) + self.word_bias
