"""MAML on a Llama-style decoder, with a new sequence at each step: as our user writes it, and as a careful hand does.

Ours gets the loss as it is, with a mask or with adapters merged as W + A·B. The peers run the frozen layers once before
the loop, and keep adapters apart.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from dam_jax import meta
from experiments.speed import jax_peer
from experiments.speed.decoder import Decoder, Sizes, shapes
from experiments.speed.points import Point

SIZES = {
    "llama-32": Sizes(4, 32, 2, 64, 50),
    "llama-256": Sizes(4, 256, 4, 704, 2048),
    "llama-384": Sizes(4, 384, 6, 1024, 2048),
    "llama-1024": Sizes(16, 1024, 16, 2816, 32000),
}
MLP, RANK, EPS_ROOT = ("gate", "up", "down"), 8, 1e-8
_LONG = 1024  # from so many tokens on, each layer is under `jax.checkpoint`

Params = dict[str, Any]
TaskLoss = Callable[..., jax.Array]


def frozen_layers(sizes: Sizes) -> int:
    return sizes.layers - sizes.layers // 4


def arguments(point: Point, seed: int = 0) -> tuple[Any, ...]:
    """(params, support, query, key, frozen). Under LoRA the params are adapters, and the model is frozen."""
    rng, sizes = np.random.default_rng(seed), SIZES[point.model]

    def random(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / np.float32(shape[-2] ** 0.5)

    def weight(path: Any, leaf: Any) -> np.ndarray:
        return np.ones(leaf.shape, np.float32) if "norm" in path[-1].key else random(*leaf.shape)

    model = jax.tree.map_with_path(weight, shapes(sizes))
    tokens = rng.integers(0, sizes.words, (point.inner_steps + 1, point.tokens + 1), np.int32)
    task = tokens[1:], tokens[0], jax.random.key(seed)
    if point.stepping[0] != "lora":
        return model, *task, None
    matrices = {name: leaf.shape for name, leaf in model["layers"].items() if leaf.ndim == 3}
    return {name: (random(n, a, RANK), random(n, RANK, b) / 10) for name, (n, a, b) in matrices.items()}, *task, model


def task_loss(name: str, point: Point, rate: float, kernels: bool = False) -> TaskLoss:
    sizes, (part, rule) = SIZES[point.model], point.stepping
    decoder = Decoder(sizes.heads, point.tokens >= _LONG, kernels)
    adam = optax.adam(rate, eps_root=EPS_ROOT) if rule == "adam" else None
    if name.startswith("jax_"):
        return _by_hand(partial(jax_peer.scan, name, adam or optax.sgd(rate)), decoder, part, frozen_layers(sizes))
    options: Params = {"inner_optimizer": adam} if adam else {"inner_lr": rate}
    if part == "mlps":
        last = np.arange(sizes.layers) >= frozen_layers(sizes)
        layers = {name: last if name in MLP else False for name in shapes(sizes)["layers"]}
        options["mask"] = dict.fromkeys(shapes(sizes), False) | {"layers": layers}

    def loss(params: Params, tokens: jax.Array, key: jax.Array, frozen: Params | None) -> jax.Array:
        if frozen is not None:
            merged = {name: frozen["layers"][name] + down @ up for name, (down, up) in params.items()}
            params = frozen | {"layers": frozen["layers"] | merged}
        return decoder.loss(params, tokens)

    return meta.maml(loss, steps=point.inner_steps, per_step=True, method=name, **options)


def _by_hand(steps: Callable[..., Any], decoder: Decoder, part: str, first: int) -> TaskLoss:
    def of_all(params: Params, _: None, __: None, tokens: jax.Array, frozen: Params | None) -> jax.Array:
        if frozen is not None:
            apart = {name: (frozen["layers"][name], *pair) for name, pair in params.items()}
            params = frozen | {"layers": frozen["layers"] | apart}
        return decoder.loss(params, tokens)

    def whole(params: Params, support: jax.Array, query: jax.Array, key: jax.Array, frozen: Params | None) -> jax.Array:
        return of_all(steps(of_all, params, None, None, support, frozen)[0], None, None, query, frozen)

    def of_last(mlps: Params, rest: Params, states: jax.Array, tokens: jax.Array, _: None) -> jax.Array:
        return decoder.score(rest, decoder.through(rest["layers"] | mlps, states), tokens)

    def last_quarter(params: Params, support: jax.Array, query: jax.Array, key: jax.Array, _: None) -> jax.Array:
        early, late = (
            jax.tree.map(lambda leaf, own=own: leaf[own], params["layers"]) for own in (np.s_[:first], np.s_[first:])
        )
        tokens = jnp.concatenate([support, query[None]])

        def before(tokens: jax.Array) -> jax.Array:
            return decoder.through(early, params["embedding"][tokens[:-1]])

        states = lax.map(before, tokens) if decoder.checkpoints else jax.vmap(before)(tokens)
        mlps = {name: late.pop(name) for name in MLP}
        rest = {"layers": late, "norm": params["norm"], "head": params["head"]}
        return of_last(steps(of_last, mlps, rest, states[:-1], support, None)[0], rest, states[-1], query, None)

    return last_quarter if part == "mlps" else whole
