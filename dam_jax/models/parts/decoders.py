"""What the decoders share: the options of a forward pass, LoRA adapters, and the text format."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from dam_kernels import causal_attention

DOWN, UP = "lora_a", "lora_b"  # LoRA's two factors, stored beside the kernel that they modify
# Up to this many tokens, attention scores are smaller than the MLP's activations, so blocking saves nothing.
_MAX_UNBLOCKED = 256

# (queries, keys, values, the layer's cache) -> (output, new cache entries). Arrays are `[rows, tokens, heads, width]`.
Attend = Callable[[Array, Array, Array, Any], tuple[Array, Any]]


def attend_causally(queries: Array, keys: Array, values: Array, cache: None) -> tuple[Array, None]:
    return causal_attention(
        queries, keys, values, block=_MAX_UNBLOCKED if queries.shape[1] <= _MAX_UNBLOCKED else _MAX_UNBLOCKED // 2
    ), None


def embedded(table: Any, inputs: Any) -> Array:
    """`inputs` are tokens `[rows, tokens]`, or already their embeddings `[rows, tokens, width]`."""
    return jnp.take(table, inputs, axis=0) if inputs.ndim == 2 else inputs.astype(table.dtype)


class ForwardOptions(NamedTuple):
    positions: Any  # of the tokens: `[tokens]` or `[rows, tokens]`
    attend: Attend = attend_causally
    cache: Any = None  # the entries that `attend` returned, arranged by layer as the decoder returns them
    dtype: Any = None  # the type of the matmuls' operands, if it has a lower precision than the weights
    remat: bool = False  # whether each layer is rematerialised in the backward pass
    dropout: float = 0.0
    key: Any = None


class TextFormat(NamedTuple):
    """A decoder's special tokens and chat template."""

    start_id: int | None = None
    end_ids: tuple[int, ...] = ()  # each ends a generated text
    chat_template: str | None = None
    special_tokens: tuple[tuple[str, str], ...] = ()  # (role, token) pairs, with roles such as "eos_token"


def with_lora_and_bias(params: Mapping[str, Any], x: Array, y: Array) -> Array:
    """Adds the LoRA update and the bias, if `params` has them, to `y`, which is x times the kernel."""
    if DOWN in params:
        y += (x @ params[DOWN] @ params[UP]).astype(y.dtype)
    return y + params["bias"] if "bias" in params else y


def merged(params: Any) -> Any:
    """Adds each LoRA update into its kernel, and removes the factors."""
    if isinstance(params, list):
        return list(map(merged, params))
    if not isinstance(params, Mapping):
        return params
    if DOWN not in params:
        return {name: merged(child) for name, child in params.items()}
    rest = {name: child for name, child in params.items() if name not in (DOWN, UP)}
    return rest | {"kernel": (params["kernel"] + params[DOWN] @ params[UP]).astype(params["kernel"].dtype)}
