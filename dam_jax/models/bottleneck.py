"""A Transformer autoencoder whose decoder sees the sentence only through one vector."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dam_jax.models.parts.layers import AnyArray
from dam_jax.models.recurrent import END, PAD

HEADS = 4
_TYPICAL_LENGTH = 10


@dataclass(frozen=True)
class BottleneckConfig:
    vocab_size: int
    width: int
    latent: int
    layers: int


class _Layer(nn.Module):
    @nn.compact
    def __call__(self, x: Array, mask: Array, latent: Array | None = None) -> Array:
        width = x.shape[-1]
        if latent is not None:  # attention to a single vector reduces to a linear map of it
            x += nn.Dense(width)(latent)[:, None]
        x += nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(width)(nn.relu(nn.Dense(4 * width)(nn.LayerNorm()(x))))


class Bottleneck(nn.Module):
    config: BottleneckConfig

    def setup(self) -> None:
        config = self.config
        shape = (config.vocab_size, config.width)
        self.embedding = self.param("embedding", nn.initializers.normal(config.width**-0.5), shape)
        self.word_bias = self.param("word_bias", nn.initializers.zeros, shape[:1])
        self.encoder, self.decoder = ([_Layer() for _ in range(config.layers)] for _ in range(2))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(), nn.LayerNorm()
        self.to_latent = nn.Dense(config.latent)

    def __call__(self, tokens: Int[AnyArray, "batch length"]) -> Array:
        return self.forced(self.encode(tokens), tokens)

    def encode(self, tokens: Int[AnyArray, "batch length"]) -> Float[Array, "batch latent"]:
        """The sum of the words' sigmoid states, centred and scaled to a standard deviation of about 1."""
        x, real = self._embed_with_positions(tokens), tokens != PAD
        for layer in self.encoder:
            x = layer(x, real[:, None, None])
        states = jax.nn.sigmoid(self.to_latent(self.encoder_norm(x))) - 0.5
        return states.sum(1, where=real[..., None]) * 4 * _TYPICAL_LENGTH**-0.5

    def forced(self, latent: Array, tokens: Int[AnyArray, "batch length"]) -> Float[Array, "batch length word"]:
        """The logits under teacher forcing."""
        return self._logits(self._decoded(latent, tokens))

    def greedy(self, latent: Array, length: int, allowed: Bool[AnyArray, " word"]) -> Int[AnyArray, "batch length"]:
        """Greedy decoding. Sentences are short, so each step runs the whole decoder, with no key-value cache."""

        def step(position: Array, tokens: AnyArray) -> Array:
            logits = self.apply(self.variables, latent, tokens, position, method=_logits_at)
            return tokens.at[:, position].set(jnp.where(allowed, logits, -jnp.inf).argmax(-1))  # type: ignore[arg-type]

        return lax.fori_loop(0, length, step, jnp.zeros((len(latent), length), int))

    def _embed_with_positions(self, tokens: AnyArray) -> Array:
        width = self.config.width
        angles = np.arange(tokens.shape[1])[:, None] * np.geomspace(2, 0.02, width // 2)
        sinusoids = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        return jnp.take(self.embedding, tokens, axis=0) * width**0.5 + sinusoids

    def _decoded(self, latent: Array, tokens: AnyArray) -> Array:
        x = self._embed_with_positions(jnp.pad(tokens[:, :-1], ((0, 0), (1, 0)), constant_values=END))
        for layer in self.decoder:
            x = layer(x, jnp.tri(tokens.shape[1], dtype=bool)[None, None], latent)
        return self.decoder_norm(x)

    def _logits(self, states: Array) -> Array:
        return jnp.einsum("...d,vd->...v", states, self.embedding) + self.word_bias


def _logits_at(network: Bottleneck, latent: Array, tokens: AnyArray, position: Array) -> Array:
    return network._logits(network._decoded(latent, tokens)[:, position])
