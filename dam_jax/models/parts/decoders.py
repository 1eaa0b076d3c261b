"""What the decoders share: how one pass over tokens is asked for, their adapters, and the form of their text."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from dam_kernels import causal_attention

DOWN, UP = "lora_a", "lora_b"  # an adapter's two factors, which lie beside the kernel that they add to
_WHOLE = 256  # up to so many tokens, the scores are smaller than an MLP's activations, and blocks would only recompute

# From queries, keys and values `[rows, tokens, heads, width]` and a layer's cache: the result, and what to cache.
Attend = Callable[[Array, Array, Array, Any], tuple[Array, Any]]


def attend_causally(queries: Array, keys: Array, values: Array, cache: None) -> tuple[Array, None]:
    return causal_attention(queries, keys, values, block=_WHOLE if queries.shape[1] <= _WHOLE else _WHOLE // 2), None


def embedded(table: Any, inputs: Any) -> Array:
    """`inputs` are tokens `[rows, tokens]`, or already their embeddings `[rows, tokens, width]`."""
    return jnp.take(table, inputs, axis=0) if inputs.ndim == 2 else inputs.astype(table.dtype)


class Pass(NamedTuple):
    positions: Any  # of the tokens: `[tokens]` or `[rows, tokens]`
    attend: Attend = attend_causally
    cache: Any = None  # laid out as the decoder lays out what `attend` gives for it
    dtype: Any = None  # of the products' operands, if narrower than the weights
    recomputes: bool = False  # whether a layer keeps only its input for the backward pass
    dropout: float = 0.0
    key: Any = None


class TextFormat(NamedTuple):
    """What a decoder's files say of its text, beyond the tokenizer."""

    start_id: int | None = None
    end_ids: tuple[int, ...] = ()  # each ends a generated text
    chat_template: str | None = None
    special_tokens: tuple[tuple[str, str], ...] = ()  # by their roles, such as "eos_token", as a template names them


def adapted(params: Mapping[str, Any], x: Array, product: Array) -> Array:
    """A linear layer's result, from the `product` of x and its kernel."""
    if DOWN in params:
        product += (x @ params[DOWN] @ params[UP]).astype(product.dtype)
    return product + params["bias"] if "bias" in params else product


def merged(params: Any) -> Any:
    """With each adapter added into its kernel."""
    if isinstance(params, list):
        return list(map(merged, params))
    if not isinstance(params, Mapping):
        return params
    if DOWN not in params:
        return {name: merged(own) for name, own in params.items()}
    rest = {name: own for name, own in params.items() if name not in (DOWN, UP)}
    return rest | {"kernel": (params["kernel"] + params[DOWN] @ params[UP]).astype(params["kernel"].dtype)}
