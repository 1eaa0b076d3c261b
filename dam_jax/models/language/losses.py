"""A decoder's per-token losses. Their memory is linear in the number of tokens, also under second derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dam_jax.errors import InputError
from dam_jax.models.language import networks
from dam_jax.models.language.texts import Batch
from dam_jax.models.parts.decoders import ForwardOptions
from dam_jax.models.pretrained import Pretrained
from dam_kernels import softmax_cross_entropy

Loss = Callable[[Any, Any, Any], jax.Array]

_MAX_TOKENS_WITHOUT_REMAT = 512  # in a batch; above this, each layer is rematerialised by default


class Embedded(NamedTuple):
    """A `Batch` whose inputs are vectors, so that they can be learned. `embed` makes one."""

    embeddings: Any
    """`[rows, tokens, width]`. The model reads these."""
    tokens: Any
    """The targets. Each is predicted from the embeddings before it."""
    scored: Any


def embed(params: Any, batch: Batch) -> Embedded:
    """Looks up the batch's embeddings. Every loss of this module accepts the result, and gives the same value on it.

    Args:
        params: A decoder's weights.
        batch: From `encode`.

    Returns:
        An `Embedded`. Change its `embeddings` with `_replace`, for a soft prompt or for data that is learned.

    >>> model = models.load("llama-tiny")
    >>> embed(model.params, models.language.encode(model, ["ab"], 5)).embeddings.shape
    (1, 5, 64)
    """
    return Embedded(jnp.take(params["embedding"], batch[0], axis=0), *batch)


def _states(model: Pretrained, params: Any, inputs: Any, **options: Any) -> jax.Array:
    """The final hidden states, from tokens or embeddings. All leading axes are batch axes."""
    are_embedded = jnp.issubdtype(inputs.dtype, jnp.floating)
    if are_embedded and (inputs.ndim < 2 or inputs.shape[-1] != model.config.width):
        raise InputError(f"embeddings need the shape [..., tokens, {model.config.width}]; got {inputs.shape}")
    *leading, length = inputs.shape[: inputs.ndim - are_embedded]
    if length > model.config.max_length:
        raise InputError(f"{length} tokens are more than the model's {model.config.max_length} positions")
    rows = jnp.reshape(inputs, (-1, *inputs.shape[len(leading) :]))
    found, _ = networks.of(model).states(model.config, params, rows, ForwardOptions(jnp.arange(length), **options))
    return found.reshape(*leading, length, -1)


def logits(model: Pretrained, params: Any, tokens: Any) -> jax.Array:
    """The next-token logits at each position.

    Args:
        model: A decoder from `models.load`.
        params: Its weights, such as `model.params`.
        tokens: `[..., tokens]`, or embeddings `[..., tokens, width]`. Trailing padding affects no earlier position.

    Returns:
        `[..., tokens, vocabulary]`.

    >>> model = models.load("llama-tiny")
    >>> logits(model, model.params, np.ones((2, 5), int)).shape
    (2, 5, 384)
    """

    def compute(params: Any, tokens: Any) -> jax.Array:
        return _states(model, params, tokens) @ networks.of(model).head(model.config, params)

    return networks.with_auto_sharding(compute)(params, tokens)


def token_losses(model: Pretrained, *, dtype: Any = None, dropout: float = 0.0, recompute: bool | None = None) -> Loss:
    """Each token's negative log-probability, given those before it.

    Args:
        model: A decoder from `models.load`.
        dtype: The type of the large matmuls' operands, such as `jnp.bfloat16`. The weights keep their type.
        dropout: The dropout rate on each layer's attention and MLP outputs. The key is used only if it is above zero.
        recompute: Whether to rematerialise each layer (`jax.checkpoint`), which saves memory and costs about a third
            more time. By default it is on for batches of over 512 tokens.

    Returns:
        A function `(params, batch, key) -> [rows, tokens]`, which is zero wherever `batch.scored` is false.

    >>> model = models.load("llama-tiny")
    >>> (token_losses(model)(model.params, models.language.encode(model, ["ab"], 5), None) > 0).tolist()
    [[False, True, True, False, False]]
    """
    decoder = networks.of(model)
    model = model._replace(params={})  # the function must not keep the weights alive

    @networks.with_auto_sharding
    def losses(params: Any, batch: Batch | Embedded, key: Any) -> jax.Array:
        inputs, (tokens, scored) = batch[0], batch[-2:]
        remat = tokens.size > _MAX_TOKENS_WITHOUT_REMAT if recompute is None else recompute
        options = {"dtype": dtype, "remat": remat, "dropout": dropout, "key": key if dropout else None}
        # The last token predicts nothing, but is kept so that a length such as 512 stays a multiple of the block size.
        states, head = _states(model, params, inputs, **options), decoder.head(model.config, params)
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

    def mean(params: Any, batch: Batch | Embedded, key: Any = None) -> jax.Array:
        per_token = losses(params, batch, key)
        return per_token.sum() / _scored_count(batch).astype(per_token.dtype)

    return mean


def loss_terms(model: Pretrained, *, dtype: Any = None, dropout: float = 0.0, recompute: bool | None = None) -> Loss:
    """`token_losses`, scaled so that their plain mean is `loss`, whatever the padding and the prompts.

    With these, `training.record` and `training.attribute` train exactly as `training.train` does on `loss`.

    Args:
        model: As for `token_losses`, as are `dtype`, `dropout` and `recompute`.

    Returns:
        A function `(params, batch, key) -> [rows, tokens]`.

    >>> model = models.load("llama-tiny")
    >>> round(float(loss_terms(model)(model.params, models.language.encode(model, ["soup"], 64), None).mean()))
    6
    """
    losses = token_losses(model, dtype=dtype, dropout=dropout, recompute=recompute)

    def terms(params: Any, batch: Batch | Embedded, key: Any = None) -> jax.Array:
        per_token = losses(params, batch, key)
        return per_token * (per_token.size / _scored_count(batch).astype(per_token.dtype))

    return terms


def _scored_count(batch: Batch | Embedded) -> jax.Array:
    return jnp.maximum(jnp.sum(batch[-1][..., 1:]), 1)
