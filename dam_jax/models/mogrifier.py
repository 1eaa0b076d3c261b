"""The Mogrifier LSTM (Melis et al. 2020): before each step, the input and the state gate each other in turn."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dam_jax.models.parts.layers import AnyArray


@dataclass(frozen=True)
class MogrifierConfig:
    """The input and the state gate each other `rounds` times, through matrices of this `rank`."""

    vocab_size: int
    width: int = 128  # of the embedding too, which the output layer shares
    layers: int = 2
    rounds: int = 5
    rank: int = 84


class _Layer(nn.Module):
    config: MogrifierConfig

    @nn.compact
    def __call__(self, inputs: Float[Array, "length batch width"]) -> Float[Array, "length batch width"]:
        config, width = self.config, self.config.width
        init = nn.initializers.lecun_normal(batch_axis=0)
        down = self.param("down", init, (config.rounds, width, config.rank))
        up = self.param("up", nn.initializers.normal(0.1 * config.rank**-0.5), (config.rounds, config.rank, width))
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (2 * width, 4 * width))
        # The forget gate starts open.
        bias = self.param("bias", lambda _: jnp.repeat(jnp.array([0.0, 1.0, 0.0, 0.0]), width))
        # Multiplying the factors here makes each round one matmul inside the scan instead of two.
        gates = list(down @ up)

        def step(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
            h, c = state
            for number, gate in enumerate(gates):
                if number % 2 == 0:
                    x *= 2 * jax.nn.sigmoid(h @ gate)
                else:
                    h *= 2 * jax.nn.sigmoid(x @ gate)
            i, f, j, o = jnp.split(jnp.concatenate([x, h], -1) @ kernel + bias, 4, -1)
            forget = jax.nn.sigmoid(f)
            c = forget * c + jnp.minimum(1 - forget, jax.nn.sigmoid(i)) * jnp.tanh(j)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return lax.scan(step, (jnp.zeros_like(inputs[0]),) * 2, inputs)[1]


class Mogrifier(nn.Module):
    """The Mogrifier LSTM (Melis et al. 2020). Calling it with `tokens` gives the state after each one.

    A state is the sum of the layers' outputs. Put padding at the end, where it affects no earlier state. For logits,
    multiply the states by the transposed `params["embedding"]`.

    Attributes:
        config: The sizes.
        dropout: Above 0, `apply` needs `rngs={"dropout": key}`.

    >>> network, tokens = Mogrifier(MogrifierConfig(vocab_size=50, width=8, rank=2)), jnp.array([[3, 1, 4]])
    >>> jax.jit(network.init_with_output)(jax.random.key(0), tokens)[0].shape
    (1, 3, 8)
    """

    config: MogrifierConfig
    dropout: float = 0.0

    @nn.compact
    def __call__(self, tokens: Int[AnyArray, "batch length"], mask: Any = None) -> Float[Array, "batch length width"]:
        config, drop = self.config, nn.Dropout(self.dropout, deterministic=False)
        scale = config.width**0.5
        embedding = self.param("embedding", nn.initializers.normal(1 / scale), (config.vocab_size, config.width))
        x, outputs = jnp.take(embedding, tokens.T, axis=0) * scale, []
        for number in range(config.layers):
            x = _Layer(config, name=f"layer_{number}")(drop(x))
            outputs.append(x)
        # The cell stays within ±1, so without a gain the initial logits would be too flat to learn from.
        return drop(sum(outputs) * self.param("gain", nn.initializers.constant(4.0), (config.width,))).swapaxes(0, 1)


def init(config: MogrifierConfig, key: Array) -> dict[str, Any]:
    return jax.jit(Mogrifier(config).init)(key, jnp.zeros((1, 1), jnp.int32))["params"]
