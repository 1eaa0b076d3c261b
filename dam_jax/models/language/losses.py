"""A decoder's loss on each token, with memory that is linear in the tokens under two derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dam_jax.errors import InputError
from dam_jax.models.language import networks
from dam_jax.models.language.texts import Batch
from dam_jax.models.parts.decoders import Pass
from dam_jax.models.pretrained import Pretrained
from dam_kernels import softmax_cross_entropy

Loss = Callable[[Any, Batch, Any], jax.Array]

_MOST_TOKENS_KEPT = 512  # in a batch; with more, each layer's activations are computed again by default


def _states(model: Pretrained, params: Any, tokens: Any, **way: Any) -> jax.Array:
    """Any leading axes are rows."""
    if tokens.shape[-1] > model.config.max_length:
        raise InputError(f"{tokens.shape[-1]} tokens are more than the model's {model.config.max_length} positions")
    rows = jnp.reshape(tokens, (-1, tokens.shape[-1]))
    found, _ = networks.of(model).states(model.config, params, rows, Pass(jnp.arange(rows.shape[1]), **way))
    return found.reshape(*tokens.shape, -1)


def logits(model: Pretrained, params: Any, tokens: Any) -> jax.Array:
    """The scores of the token after each one.

    Args:
        model: A decoder from `models.load`.
        params: Its weights, such as `model.params`.
        tokens: `[..., tokens]`. Padding at the end changes no score before it.

    Returns:
        `[..., tokens, vocabulary]`.

    >>> model = models.load("llama-tiny")
    >>> logits(model, model.params, np.ones((2, 5), int)).shape
    (2, 5, 384)
    """

    def compute(params: Any, tokens: Any) -> jax.Array:
        return _states(model, params, tokens) @ networks.of(model).head(model.config, params)

    return networks.sharded_by_the_compiler(compute)(params, tokens)


def token_losses(model: Pretrained, *, dtype: Any = None, dropout: float = 0.0, recompute: bool | None = None) -> Loss:
    """Each token's negative log-probability, given those before it.

    Args:
        model: A decoder from `models.load`.
        dtype: For example `jnp.bfloat16`, to round the operands of the large products. The weights keep their type.
        dropout: Of each layer's two branches. Only then is the key read.
        recompute: Whether each layer is checkpointed, which saves memory and costs about a third more time. By
            default it is for a batch of over 512 tokens.

    Returns:
        A function `(params, batch, key) -> [rows, tokens]`, which is zero wherever `batch.scored` is false.

    >>> model = models.load("llama-tiny")
    >>> (token_losses(model)(model.params, models.language.encode(model, ["ab"], 5), None) > 0).tolist()
    [[False, True, True, False, False]]
    """
    decoder = networks.of(model)
    model = model._replace(params={})  # the function must not keep the weights alive

    @networks.sharded_by_the_compiler
    def losses(params: Any, batch: Batch, key: Any) -> jax.Array:
        tokens, scored = batch
        recomputes = tokens.size > _MOST_TOKENS_KEPT if recompute is None else recompute
        way = {"dtype": dtype, "recomputes": recomputes, "dropout": dropout, "key": key if dropout else None}
        # The last token is read too, though nothing follows it, so that a round length stays round.
        states, head = _states(model, params, tokens, **way), decoder.head(model.config, params)
        wanted = jnp.roll(jnp.where(scored & (jnp.arange(tokens.shape[-1]) > 0), tokens, -1), -1, -1)
        states, head = (each.astype(dtype or each.dtype) for each in (states, head))
        return jnp.roll(softmax_cross_entropy(states, head, wanted), 1, -1)

    return lambda params, batch, key=None: losses(params, batch, key)  # type: ignore[misc]


def loss(model: Pretrained, *, dtype: Any = None, dropout: float = 0.0, recompute: bool | None = None) -> Loss:
    """The mean of `token_losses` over the tokens that are scored.

    Args:
        model: As for `token_losses`, as are `dtype`, `dropout` and `recompute`.

    Returns:
        A function `(params, batch, key) -> scalar`, as `meta.maml` takes. It is zero if no token is scored.

    >>> model = models.load("llama-tiny")
    >>> round(float(loss(model)(model.params, models.language.encode(model, ["soup"], 8), None)))
    6
    """
    losses = token_losses(model, dtype=dtype, dropout=dropout, recompute=recompute)

    def mean(params: Any, batch: Batch, key: Any = None) -> jax.Array:
        own = losses(params, batch, key)
        return own.sum() / jnp.maximum(jnp.sum(batch[1][..., 1:]), 1).astype(own.dtype)

    return mean
