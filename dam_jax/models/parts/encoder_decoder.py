"""What T5 and BART have in common: the methods that training and decoding call."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dam_jax.models.parts.layers import AnyArray


class Cache(NamedTuple):
    """Keys and values for decoding one token at a time. A sentence's beams share its cross-attention `memory`."""

    self_attention: Float[Array, "layers batch*beams length 2*inner"]
    memory: Float[Array, "layers batch source 2*inner"]
    memory_mask: Bool[AnyArray, "batch source"]


class EncoderDecoder(nn.Module):
    """`dropout` above 0 needs a "dropout" key. `dtype`, such as bfloat16, is the type of the matmuls' operands.

    A subclass defines `logits`, and its `setup` creates `embedding`, the stacks `encoder` and `decoder`, and
    `cross_kv`. That last one computes the cross-attention keys and values of all decoder layers in one matmul.
    """

    config: Any
    dropout: float = 0.0
    dtype: Any = None

    def __call__(
        self,
        source: Int[AnyArray, "batch source"],
        mask: Bool[AnyArray, "batch source"],
        fed: Int[AnyArray, "batch length"],
    ) -> Float[Array, "batch length vocab"]:
        """The next-token logits at each position of the decoder's input `fed`."""
        return self.logits(self.states(source, mask, fed))

    def states(
        self,
        source: Int[AnyArray, "batch source"],
        mask: Bool[AnyArray, "batch source"],
        fed: Int[AnyArray, "batch length"],
    ) -> Float[Array, "batch length width"]:
        return self.decoder(self._embed(fed), mask, self._memory(source, mask))[0]

    def encoded(
        self, source: Int[AnyArray, "batch source"], mask: Bool[AnyArray, "batch source"]
    ) -> Float[Array, "batch source width"]:
        return self.encoder(self._embed(source), mask)[0]

    def start(self, source: Int[AnyArray, "batch source"], mask: Bool[AnyArray, "batch source"], length: int) -> Cache:
        """Encodes the source, and allocates a cache of `length` tokens for one beam."""
        memory = self._memory(source, mask)
        layers, batch, _, width = memory.shape
        return Cache(jnp.zeros((layers, batch, length, width), memory.dtype), memory, mask)

    def next_state(
        self, tokens: Int[AnyArray, "rows new"], at: Int[AnyArray, ""] | int, cache: Cache
    ) -> tuple[Float[Array, "rows width"], Cache]:
        """The state after the last of `tokens`, which start at position `at`.

        More than one token needs a single beam.
        """
        states, new = self.decoder(self._embed(tokens), cache.memory_mask, cache.memory, cache.self_attention, at)
        return states[:, -1], cache._replace(
            self_attention=jax.lax.dynamic_update_slice_in_dim(cache.self_attention, new, at, 2)
        )

    def _embed(self, tokens: AnyArray) -> Array:
        return jnp.take(self.embedding, tokens, axis=0)

    def _memory(self, source: AnyArray, mask: AnyArray) -> Array:
        projected = self.cross_kv(self.encoded(source, mask))
        return jnp.moveaxis(projected.reshape(*source.shape, self.config.decoder_layers, -1), 2, 0)


def init(network: EncoderDecoder, key: Array) -> dict[str, Any]:
    tokens = jnp.zeros((1, 1), jnp.int32)
    return jax.jit(network.init)(key, tokens, tokens == 0, tokens)["params"]
