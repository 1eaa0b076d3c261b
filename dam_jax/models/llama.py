"""The Llama family, Qwen2 and Qwen3 as one decoder with a few switches, and the mapping to the hub's weights.

Each layer has its own leaves, as on the hub. A mask can then select single layers, and no step has to slice a stack.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from dam_jax.errors import InputError
from dam_jax.models.parts.decoders import ForwardOptions, TextFormat, embedded, with_lora_and_bias
from dam_jax.models.parts.layers import ACTIVATIONS, AnyArray, project
from dam_jax.models.weights import hub_layout
from dam_jax.models.weights.hub_layout import TensorGroup, Tensors
from dam_kernels import eight_bit

Params = dict[str, Any]


@dataclass(frozen=True)
class LlamaConfig:
    """The defaults are those of transformers."""

    ARCHITECTURE: ClassVar[str] = "Llama"
    HAS_QK_NORM: ClassVar[bool] = False  # whether queries and keys are normalised before the rotary embedding

    vocab_size: int = 32000
    width: int = 4096
    heads: int = 32
    key_heads: int = 32
    head_width: int = 128
    hidden_width: int = 11008
    layers: int = 32
    max_length: int = 2048
    activation: str = "silu"
    epsilon: float = 1e-6
    tied: bool = False  # whether the embedding is also the output layer
    attention_bias: bool = False
    mlp_bias: bool = False
    rotary: tuple[tuple[str, Any], ...] = (("rope_theta", 10000.0), ("rope_type", "default"))  # by the hub's names
    text: TextFormat = field(default=TextFormat(), repr=False)

    def biases(self) -> set[str]:
        return {*(_ATTENTION if self.attention_bias else ()), *(_MLP if self.mlp_bias else ())}


@dataclass(frozen=True)
class Qwen2Config(LlamaConfig):
    ARCHITECTURE: ClassVar[str] = "Qwen2"

    def biases(self) -> set[str]:
        return {"query", "key", "value"}


@dataclass(frozen=True)
class Qwen3Config(LlamaConfig):
    ARCHITECTURE: ClassVar[str] = "Qwen3"
    HAS_QK_NORM: ClassVar[bool] = True


def states(config: LlamaConfig, params: Params, inputs: AnyArray, options: ForwardOptions) -> tuple[Array, Any]:
    """Takes tokens or embeddings. Returns the final hidden states, and each layer's new cache entries."""
    x, rope = embedded(params["embedding"], inputs), _rope_cos_sin(config, options.positions, params["norm"].dtype)
    # Calling one jitted layer many times means that it is traced and differentiated only once.
    plain = partial(_layer, config, options._replace(positions=None, cache=None, key=None))
    layer, to_cache = jax.jit(jax.checkpoint(plain) if options.remat else plain), []
    for number, layer_params in enumerate(params["layers"]):
        key = None if options.key is None else jax.random.fold_in(options.key, number)
        x, new = layer(layer_params, x, rope, None if options.cache is None else options.cache[number], key)
        to_cache.append(new)
    return _norm(config, params["norm"], x), to_cache


def head(config: LlamaConfig, params: Params) -> Float[AnyArray, "width vocab"]:
    return params["embedding" if config.tied else "head"].T


def in_eight_bits(params: Params) -> Params:
    """Quantises the layers' matrices to 8 bits, for generation on a CPU. All other weights become float32."""

    def converted(path: Any, leaf: Any) -> Any:
        return eight_bit.rounded(leaf) if path[-1].key == "kernel" else jnp.asarray(leaf, jnp.float32)

    return jax.tree.map_with_path(converted, params)


def _layer(
    config: LlamaConfig, options: ForwardOptions, params: Params, x: Array, rope: Any, cache: Any, key: Any
) -> Any:
    def linear(weights: Params, x: Array) -> Array:
        kernel = weights["kernel"]
        is_quantised = isinstance(kernel, eight_bit.Matrix)
        return with_lora_and_bias(
            weights, x, eight_bit.matmul(x, kernel) if is_quantised else project(x, kernel, 0, options.dtype)
        )

    def drop(x: Array, branch: int) -> Array:
        if not options.dropout:
            return x
        keep = jax.random.bernoulli(jax.random.fold_in(key, branch), 1 - options.dropout, x.shape)
        return x * keep / (1 - options.dropout)

    attention, normed = params["attention"], _norm(config, params["attention_norm"], x)
    queries, keys, values = (
        linear(attention[name], normed).reshape(*x.shape[:2], -1, config.head_width) for name in _ATTENTION[:3]
    )
    if config.HAS_QK_NORM:
        queries, keys = _norm(config, params["query_norm"], queries), _norm(config, params["key_norm"], keys)
    mixed, to_cache = options.attend(_apply_rope(queries, *rope), _apply_rope(keys, *rope), values, cache)
    x += drop(linear(attention["out"], mixed.reshape(*x.shape[:2], -1)), 0)

    mlp, normed = params["mlp"], _norm(config, params["mlp_norm"], x)
    hidden = ACTIVATIONS[config.activation](linear(mlp["gate"], normed)) * linear(mlp["up"], normed)
    return x + drop(linear(mlp["down"], hidden), 1), to_cache


def _norm(config: LlamaConfig, scale: AnyArray, x: Array) -> Array:
    """RMSNorm, computed in at least float32."""
    upcast = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (upcast * lax.rsqrt(jnp.mean(upcast * upcast, -1, keepdims=True) + config.epsilon)).astype(x.dtype) * scale


def _frequencies(config: LlamaConfig) -> np.ndarray:
    """The RoPE frequency of each pair of features, in radians per token. It is float32, as it was in pretraining."""
    rotary = dict(config.rotary)
    exponents = np.arange(0, config.head_width, 2, dtype=np.float32) / config.head_width
    base = 1 / (rotary["rope_theta"] ** exponents.astype(float)).astype(np.float32)
    if rotary["rope_type"] != "llama3":
        return base / (rotary["factor"] if rotary["rope_type"] == "linear" else 1)
    # Llama 3 divides the low frequencies by `factor`, keeps the high ones, and interpolates between the two.
    rotations = rotary["original_max_position_embeddings"] / (2 * math.pi / base)
    blend = ((rotations - rotary["low_freq_factor"]) / (rotary["high_freq_factor"] - rotary["low_freq_factor"])).clip(
        0, 1
    )
    return (1 - blend) * base / rotary["factor"] + blend * base


def _rope_cos_sin(config: LlamaConfig, positions: Any, dtype: Any) -> tuple[Array, Array]:
    angles = positions[..., None, None].astype(jnp.float32) * _frequencies(config)
    upcast = angles.astype(jnp.promote_types(dtype, jnp.float32))
    return jnp.cos(upcast).astype(dtype), jnp.sin(upcast).astype(dtype)


def _apply_rope(x: Array, cos: Array, sin: Array) -> Array:
    """The rotary position embedding (Su et al. 2021), with feature i paired with feature i + width / 2."""
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Llama(nn.Module):
    """For code that expects a Flax module. Its weights come from `init`."""

    config: LlamaConfig
    dtype: Any = None
    dropout: float = 0.0

    def __call__(self, tokens: Int[AnyArray, "batch length"]) -> Float[Array, "batch length vocab"]:
        """The next-token logits at each position. Trailing padding does not affect earlier positions."""
        params, key = dict(self.variables["params"]), self.make_rng("dropout") if self.dropout else None
        options = ForwardOptions(jnp.arange(tokens.shape[1]), dtype=self.dtype, dropout=self.dropout, key=key)
        return project(states(self.config, params, tokens, options)[0], head(self.config, params), 0, self.dtype)


def init(config: LlamaConfig, key: Array) -> Params:
    keys = (jax.random.fold_in(key, number) for number in range(2 + 7 * config.layers))
    width, hidden, inner, shared = (
        config.width,
        config.hidden_width,
        *(count * config.head_width for count in (config.heads, config.key_heads)),
    )

    def matrix(*shape: int) -> Array:
        return 0.02 * jax.random.normal(next(keys), shape, jnp.float32)

    def linears(**shapes: tuple[int, int]) -> Params:
        return {
            name: {"kernel": matrix(*shape)}
            | ({"bias": jnp.zeros(shape[1], jnp.float32)} if name in config.biases() else {})
            for name, shape in shapes.items()
        }

    def layer() -> Params:
        norms = dict.fromkeys(("query_norm", "key_norm") if config.HAS_QK_NORM else (), config.head_width)
        norms |= {"attention_norm": width, "mlp_norm": width}
        return {name: jnp.ones(size, jnp.float32) for name, size in norms.items()} | {
            "attention": linears(query=(width, inner), key=(width, shared), value=(width, shared), out=(inner, width)),
            "mlp": linears(gate=(width, hidden), up=(width, hidden), down=(hidden, width)),
        }

    tables = {name: matrix(config.vocab_size, width) for name in ("embedding", "head")[: 2 - config.tied]}
    return tables | {"layers": [layer() for _ in range(config.layers)], "norm": jnp.ones(width, jnp.float32)}


_ATTENTION, _MLP = ("query", "key", "value", "out"), ("gate", "up", "down")
_LINEARS = {f"attention/{name}": f"self_attn.{name[0]}_proj" for name in _ATTENTION}
_LINEARS |= {f"mlp/{name}": f"mlp.{name}_proj" for name in _MLP}
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_QK_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "key_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "hidden_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "max_length": "max_position_embeddings",
    "activation": "hidden_act",
    "epsilon": "rms_norm_eps",
    "tied": "tie_word_embeddings",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
}
_ASSUMED = {"rope_interleaved": False, "partial_rotary_factor": 1, "use_sliding_window": False, "auto_map": None}
_ROTARY_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def from_hub(kind: type[LlamaConfig], hub_config: Mapping[str, Any], tensors: Tensors) -> tuple[LlamaConfig, Tensors]:
    """Like `bert.from_hub`. Refuses any setting or weight that would otherwise be ignored."""

    def refuse(what: str) -> InputError:
        return InputError(f"{kind.ARCHITECTURE} with {what} is not supported")

    # transformers 5 keeps all RoPE settings in one entry, and earlier versions split them over two.
    rotary = {"rope_theta": hub_config.get("rope_theta") or 10000.0}
    rotary |= hub_config.get("rope_scaling") or hub_config.get("rope_parameters") or {}
    scaling = rotary.get("rope_type") or rotary.get("type") or "default"
    if scaling not in _ROTARY_NEEDS:
        raise refuse(f"rope_type = {scaling}")
    for name, usual in _ASSUMED.items():
        if (value := rotary.get(name, hub_config.get(name))) not in (usual, None):
            raise refuse(f"{name} = {value}")
    if others := set(hub_config.get("layer_types") or ()) - {"full_attention"}:
        raise refuse(f"layer_types = {min(others)}")
    if others := set(hub_config.get("architectures") or ()) - {
        kind.ARCHITECTURE + end for end in ("ForCausalLM", "Model")
    }:
        raise refuse(f"the architecture {min(others)}")

    fields = hub_layout.config_fields(_CONFIG_NAMES, hub_config)
    heads = fields.get("heads", kind.heads)
    fields = {
        "key_heads": heads,
        "head_width": 128 if kind.HAS_QK_NORM else fields.get("width", kind.width) // heads,
    } | fields
    needed = {name: rotary[name] for name in ("rope_theta", *_ROTARY_NEEDS[scaling])}
    config = kind(**fields, rotary=tuple(sorted((needed | {"rope_type": scaling}).items())))
    renamed = {
        name if name.startswith(("model.", "lm_head.")) else f"model.{name}": tensor for name, tensor in tensors.items()
    }
    if config.tied and hub_layout.differ(renamed, "lm_head.weight", "model.embed_tokens.weight"):
        config = replace(config, tied=False)  # as transformers reads it
    known = {name for group in places(config) for name in group.names} | {"lm_head.weight"}
    if unknown := [name for name in renamed if name not in known and not name.endswith("inv_freq")]:
        raise refuse(f"the weight {unknown[0]}")
    return config, renamed


def config_to_hub(config: LlamaConfig) -> dict[str, Any]:
    rotary = dict(config.rotary)
    hub_config = {theirs: getattr(config, ours) for ours, theirs in _CONFIG_NAMES.items()}
    older = {"rope_theta": rotary["rope_theta"], "rope_scaling": None if rotary["rope_type"] == "default" else rotary}
    return hub_config | older | {"architectures": [f"{config.ARCHITECTURE}ForCausalLM"]}


def places(config: LlamaConfig) -> Iterator[TensorGroup]:
    yield TensorGroup("embedding", None, ["model.embed_tokens.weight"])
    yield TensorGroup("norm", None, ["model.norm.weight"])
    if not config.tied:
        yield TensorGroup("head", None, ["lm_head.weight"])
    for number in range(config.layers):
        ours, theirs = f"layers/{number}", f"model.layers.{number}"
        for path, module in (_NORMS | (_QK_NORMS if config.HAS_QK_NORM else {})).items():
            yield TensorGroup(f"{ours}/{path}", None, [f"{theirs}.{module}.weight"])
        for path, module in _LINEARS.items():
            yield TensorGroup(f"{ours}/{path}/kernel", None, [f"{theirs}.{module}.weight"], transposed=True)
            if path.partition("/")[2] in config.biases():
                yield TensorGroup(f"{ours}/{path}/bias", None, [f"{theirs}.{module}.bias"])
