"""Kim's (2014) convolutional classifier, over any sequence of vectors or over words."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dam_jax.models.parts.layers import AnyArray
from dam_jax.models.recurrent import PAD, Sample

_KERNEL_SIZES = (1, 2, 3)


class TextCnn(nn.Module):
    filters: int  # of each span
    outputs: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length width"], mask: Bool[AnyArray, "batch length"]
    ) -> Float[Array, "batch outputs"]:
        real, length = mask[..., None], x.shape[1]
        padded = jnp.pad(jnp.where(real, x, 0), ((0, 0), (0, max(_KERNEL_SIZES) - 1), (0, 0)))
        # im2col and a matmul, which a CPU differentiates far faster than a convolution.
        windows = [jnp.concatenate([padded[:, i : i + length] for i in range(span)], -1) for span in _KERNEL_SIZES]
        found = jnp.concatenate([nn.Dense(self.filters)(window) for window in windows], -1)
        return nn.Dense(self.outputs)(nn.leaky_relu(jnp.where(real, found, -1e4).max(1)))


class WordCnn(nn.Module):
    vocab_size: int
    filters: int  # and the width of its own embedding
    labels: int

    @nn.compact
    def __call__(self, words: Int[AnyArray, "batch length"] | Sample) -> Float[Array, "batch labels"]:
        # A small initialisation, so that rarely seen words have little effect.
        table = self.param("embedding", nn.initializers.normal(0.05), (self.vocab_size, self.filters))
        cnn = TextCnn(self.filters, self.labels)
        if isinstance(words, Sample):
            return cnn(words.embedded(table), words.mask)
        return cnn(jnp.take(table, words, axis=0), words != PAD)
