"""Losses that know nothing about factoring, each with the leaves that must come out factored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.meta.helpers import mlp, mlp_params, normal


class Case(NamedTuple):
    loss: Callable
    params: Any
    factored: set
    support: Any = normal(4, 5, seed=1)
    query: Any = normal(3, 5, seed=2)
    smooth: bool = True  # False where JAX's own derivative is not that of the function


def of(output, params, factored, **options):
    """A case from a function of (params, batch) with an array as its result."""
    return Case(lambda p, x, key: jnp.sin(output(p, x) + 0.3).mean(), params, set(factored.split()), **options)


W, V, STACK = normal(5, 5), normal(5, 5, seed=1), normal(3, 5, 5)
TWO = {"w": W, "v": V}
IDS = {"support": np.array([[1, 1, 4], [0, 1, 6]]), "query": np.array([[1, 6, 6, 2]])}
WILD_IDS = {"support": np.array([1, 1, 9, -2, -30, 6]), "query": np.array([6, 40, 1, -9, 0])}
TABLE = {"table": normal(7, 5), "w": W}


def tied(look_up):
    return lambda p, ids: jnp.tanh(look_up(p["table"], ids) @ p["w"]) @ p["table"].T


def over_layers(p, x, wrap=lambda f: f, **options):
    return lax.scan(wrap(lambda h, w: (jnp.tanh(h @ w) @ p["w"], None)), x, p["stack"], **options)[0]


def over_time(p, x):
    def cell(h, x_t):
        h = jnp.tanh(x_t @ p["w"] + h @ p["v"])
        return h, h

    return lax.scan(cell, jnp.zeros(5), x)[1] @ p["v"]


def layers_within_time(p, x):
    return lax.scan(lambda h, x_t: (over_layers(p, h + x_t), None), jnp.zeros(5), x)[0]


def time_within_layers(p, x):
    def layer(xs, w):
        return lax.scan(lambda h, x_t: (jnp.tanh((h + x_t) @ w),) * 2, jnp.zeros(5), xs)[1], None

    return lax.scan(layer, x, p["stack"])[0]


def attention(p, x):
    heads = jnp.tanh(jnp.einsum("td,dhk->hkt", x, p["into"]))
    return jnp.einsum("hkt,kdh->td", heads, p["out"]) + jnp.einsum("dhk,hkt->td", p["into"], heads)


@jax.custom_jvp
def halved_slope(x):
    return jnp.tanh(x)


halved_slope.defjvp(lambda xs, ts: (halved_slope(xs[0]), 0.5 * jnp.cos(xs[0]) * ts[0]))


@jax.custom_vjp
def reversed_product(x, w):
    return x @ w


reversed_product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (-g @ saved[1].T, -saved[0].T @ g))


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(2, (3,), use_bias=False, name="conv")(x[..., None]).reshape(len(x), -1)
        x = nn.BatchNorm(use_running_average=False, name="norm")(nn.Dense(4, use_bias=False, name="dense")(x))
        return nn.Dropout(0.3, deterministic=False)(jnp.tanh(x))


def normalised_loss(p, x, key):
    statistics = {"norm": {"mean": jnp.zeros(4), "var": jnp.ones(4)}}
    y, _ = Normalised().apply({"params": p, "batch_stats": statistics}, x, rngs={"dropout": key}, mutable=True)
    return jnp.sin(y + 0.3).mean()


NORMALISED = {
    "conv": {"kernel": normal(3, 1, 2)},
    "dense": {"kernel": normal(10, 4)},
    "norm": {"scale": 1 + normal(4), "bias": normal(4, seed=1)},
}
CONVOLUTIONS = ["conv/kernel"] if jax.default_backend() == "cpu" else []  # on an accelerator they stay dense
RECURRENT = {"cell": {"i": {"kernel": W, "bias": normal(5)}, "h": {"kernel": V}}}

CASES = {
    "dropout": Case(mlp, mlp_params(), {"w", "v"}),
    "batch_norm_and_convolution": Case(normalised_loss, NORMALISED, {"dense/kernel", *CONVOLUTIONS}),
    "linen_rnn": of(
        lambda p, x: nn.RNN(nn.SimpleCell(5, param_dtype=float)).apply({"params": p}, x[None]),
        RECURRENT,
        "cell/i/kernel cell/h/kernel",
    ),
    "used_twice_and_transposed": of(lambda p, x: p["w"] @ jnp.tanh(jnp.tanh(x @ p["w"]) @ p["w"].T).T, {"w": W}, "w"),
    "tied_with_repeated_ids": of(tied(lambda t, ids: t[ids]), TABLE, "table w", **IDS),
    "ids_clipped": of(tied(lambda t, ids: jnp.take(t, ids, 0, mode="clip")), TABLE, "table w", **WILD_IDS),
    "ids_filled": of(tied(lambda t, ids: jnp.take(t, ids, 0, fill_value=0.5)), TABLE, "table w", **WILD_IDS),
    "ids_unchecked": of(tied(lambda t, ids: t[ids]), TABLE, "table w", smooth=False, **WILD_IDS),
    "rows_and_columns_looked_up": of(
        lambda p, ids: jnp.tanh(p["t"][ids] @ p["t"][:, ids[0]]), {"t": normal(7, 7)}, "t", **IDS
    ),
    "einsums": of(attention, {"into": normal(5, 2, 3), "out": normal(3, 5, 2)}, "into out"),
    "reshapes": of(
        lambda p, x: jnp.tanh(x @ lax.reshape(p["a"], (5, 6), (1, 2, 0))) @ p["flat"].reshape(6, 2),
        {"a": normal(2, 5, 3), "flat": normal(12)},
        "a flat",
    ),
    "cut_two_ways": of(
        lambda p, x: jnp.tanh(x @ p["a"]) @ p["a"].reshape(4, 5) @ p["w"], {"a": normal(5, 4), "w": W}, "w"
    ),
    "scan_over_layers": of(lambda p, x: over_layers(p, x, reverse=True), {"stack": STACK, "w": W}, "stack w"),
    "remat_in_scan": of(lambda p, x: over_layers(p, x, jax.checkpoint), {"stack": STACK, "w": W}, "stack w"),
    "scan_over_time": of(over_time, TWO, "w v"),
    "layers_within_time": of(layers_within_time, {"stack": STACK[:2] / 2, "w": W / 2}, "stack w"),
    "time_within_layers": of(time_within_layers, {"stack": STACK}, "stack"),
    "empty_scan": of(lambda p, x: over_layers(p, x @ p["v"]), {"stack": STACK[:0], **TWO}, "v"),
    "jit_and_vmap": of(
        lambda p, x: jax.vmap(jax.jit(lambda row, w: jnp.tanh(w @ row)), (0, None))(x, jax.jit(jnp.transpose)(p["w"])),
        {"w": W},
        "w",
    ),
    "cond": of(lambda p, x: lax.cond(x[0, 0] > 0, lambda h: h @ p["v"], lambda h: h @ p["v"].T, x @ p["w"]), TWO, "w"),
    "custom_jvp": of(lambda p, x: halved_slope(x @ p["w"]) @ halved_slope(p["v"]), TWO, "w", smooth=False),
    "custom_vjp": of(lambda p, x: reversed_product(jnp.tanh(x @ p["w"]), p["v"]), TWO, "w", smooth=False),
    "stop_gradient": of(lambda p, x: x @ p["w"] @ p["v"] @ lax.stop_gradient(p["v"]), TWO, "w", smooth=False),
    "l2_penalty": of(lambda p, x: jnp.tanh(x @ p["w"]) @ p["v"] + 0.1 * (p["v"] ** 2).sum(), TWO, "w"),
    "weight_times_weight": of(lambda p, x: x @ (p["u"] @ p["u"]) @ (p["w"] @ p["v"]), {"u": W.T, **TWO}, "v"),
    "batched_product": of(lambda p, x: jnp.einsum("td,ldk,lke->te", x, p["s"], p["s"]), {"s": STACK}, ""),
    "gradient_penalty": of(lambda p, x: jax.grad(lambda x: jnp.tanh(x @ p["w"]).sum())(x), {"w": W}, "w"),
    "unused_integer_and_python_leaves": of(
        lambda p, x: jnp.tanh(x @ p["w"]) @ p["counts"] * p["gain"],
        {"w": W, "unused": V, "counts": np.eye(5, dtype=int) + 1, "gain": 0.7},
        "w",
    ),
    "integer_inputs": of(lambda p, x: jnp.tanh((3 * x).astype(int) @ p["w"]), {"w": W}, "w"),
}
