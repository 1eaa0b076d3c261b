"""A model's parts by name: masks that pick them, and low-rank adapters on them (LoRA, Hu et al. 2021)."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.errors import InputError
from dam_jax.models.parts.decoders import DOWN, UP
from dam_jax.models.pretrained import Pretrained

Layers = slice | int | Iterable[int] | None

_IN_A_LAYER = ("attention", "mlp", "norms", "lora")
PARTS = (*_IN_A_LAYER, "embedding", "head")
_PART_OF = {
    **dict.fromkeys(("self_qkv", "self_out", "cross_q", "cross_kv", "cross_out", "position_bias"), "attention"),
    **dict.fromkeys(("up", "down"), "mlp"),
    **dict.fromkeys(("positions", "segments"), "embedding"),
    "logit_bias": "head",
}


def _part_at(path: Sequence[Any]) -> str:
    names = [name for name in path if isinstance(name, str) and name not in ("layers", "encoder", "decoder")]
    if names[-1] in (DOWN, UP):
        return "lora"
    return "norms" if names[0].endswith("norm") else _PART_OF.get(names[0], names[0])


def _checked(parts: Collection[str] | str, allowed: Sequence[str]) -> set[str]:
    chosen = {parts} if isinstance(parts, str) else set(parts)
    if unknown := chosen - set(allowed):
        raise InputError(f"there is no part {min(unknown)!r} here; choose among {', '.join(allowed)}")
    return chosen


def _flags(model: Pretrained, layers: Layers) -> np.ndarray:
    config = model.config
    flags = np.zeros(
        config.layers if hasattr(config, "layers") else config.encoder_layers + config.decoder_layers, bool
    )
    try:
        flags[slice(None) if layers is None else list(layers) if isinstance(layers, Iterable) else layers] = True
    except IndexError:
        raise InputError(f"the model has {len(flags)} layers, so layers={layers} is out of range") from None
    return flags


def select(model: Pretrained, *, layers: Layers = None, parts: Collection[str] | None = None) -> Any:
    """A mask over `model.params`, for the `mask=` of `meta` and of `training`.

    Args:
        model: From `models.load` or `with_lora`.
        layers: A slice, a number or several. By default all. T5's and BART's count the encoder's and then the
            decoder's, and their one matrix of cross-attention keys and values goes with the whole decoder.
        parts: Some of "attention", "mlp", "norms", "lora", "embedding" and "head". By default all, or with `layers`
            all that those layers have. Adapters are picked only by "lora". A tied head is the embedding.

    Returns:
        A tree of booleans. Where a model stacks its layers, as all but Llama and Qwen do, a leaf may have one for each.

    >>> mask = select(models.load("llama-tiny"), layers=slice(-1, None), parts=("mlp",))
    >>> [layer["mlp"]["up"]["kernel"] for layer in mask["layers"]], mask["embedding"]
    ([False, True], False)
    """
    chosen = _checked(parts if parts is not None else PARTS if layers is None else _IN_A_LAYER, PARTS)
    chosen |= {"embedding"} if "head" in chosen and "head" not in model.params else set()
    flags = _flags(model, layers)

    def flag(keys: Any, leaf: Any) -> Any:
        path = [getattr(key, "key", getattr(key, "idx", None)) for key in keys]
        part, first = _part_at(path), getattr(model.config, "encoder_layers", 0)
        layer_flags = flags[:first] if path[0] == "encoder" else flags[first:]
        if part not in chosen or "layers" not in path:
            is_in_its_layers = part == "norms" or path[0] == "cross_kv" or path[-1] == "position_bias"
            return part in chosen and (
                not is_in_its_layers or layers is None or (part != "norms" and bool(layer_flags.all()))
            )
        if isinstance(path[1], int):
            return bool(layer_flags[path[1]])
        # The trailing axes of size one mark this as a mask over layers, even if the last axis has the same length.
        return bool(layer_flags[0]) if len(set(layer_flags)) == 1 else layer_flags.reshape(-1, *[1] * (leaf.ndim - 1))

    mask = jax.tree.map_with_path(flag, model.params)
    if not any(map(np.any, jax.tree.leaves(mask))):
        advice = "; add adapters with with_lora" if chosen == {"lora"} else ""
        raise InputError(f"the model has no weight in the parts {', '.join(sorted(chosen))} of those layers{advice}")
    return mask


def with_lora(
    model: Pretrained, rank: int = 8, *, key: jax.Array, parts: Collection[str] = ("attention", "mlp")
) -> Pretrained:
    """The same model with an adapter on each matrix of some parts: x·W becomes x·W + (x·A)·B.

    Args:
        model: From `models.load`.
        rank: The number of A's columns.
        key: Initialises A. B starts at zero, so the model's outputs are unchanged at first.
        parts: "attention", "mlp" or both.

    Returns:
        A model like any other. `select(parts=("lora",))` picks its adapters, and `models.save` merges them.

    >>> tuned = with_lora(models.load("llama-tiny"), rank=2, key=jax.random.key(0))
    >>> tuned.params["layers"][0]["mlp"]["up"]["lora_a"].shape
    (64, 2)
    """
    chosen, numbers = _checked(parts, _IN_A_LAYER[:2]), itertools.count()
    if rank < 1:
        raise InputError(f"rank must be 1 or more; got {rank}")

    def placed_like(kernel: Any, factor: jax.Array) -> Any:
        mesh = getattr(getattr(kernel, "sharding", None), "mesh", None)
        return np.asarray(factor) if mesh is None else jax.device_put(factor, jax.NamedSharding(mesh, jax.P()))

    def adapt(node: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(node, list):
            return [adapt(child, path) for child in node]
        if not isinstance(node, Mapping):
            return node
        if "kernel" not in node or _part_at((*path, "kernel")) not in chosen:
            return {name: adapt(node[name], (*path, name)) for name in sorted(node)}
        if DOWN in node:
            raise InputError("the model has adapters there already; models.save merges them")
        *stack, inputs, outputs = node["kernel"].shape
        # Updates to adapters are small, so they stay in float32 even if the other weights have a lower precision.
        dtype = jnp.promote_types(node["kernel"].dtype, jnp.float32)
        down = jax.random.normal(jax.random.fold_in(key, next(numbers)), (*stack, inputs, rank), dtype) / inputs**0.5
        up = jnp.zeros((*stack, rank, outputs), dtype)
        return {**node, DOWN: placed_like(node["kernel"], down), UP: placed_like(node["kernel"], up)}

    return model._replace(params=adapt(model.params, ()))
