import jax
import numpy as np

from dam_jax import meta

KEY = jax.random.key(7)


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).normal(size=shape) * 0.6


def worst_error(actual, expected):
    """The largest error of any floating leaf, relative to that leaf's own size. NaN counts as infinite."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    errors = [
        np.abs(np.asarray(a) - e).max() / max(np.abs(e).max(), 1e-4)
        for a, e in zip(jax.tree.leaves(actual), map(np.asarray, jax.tree.leaves(expected)))
        if np.issubdtype(e.dtype, np.inexact) and e.size
    ]
    return np.inf if np.isnan(errors).any() else max(errors)


def factored_leaves(task_loss, *arguments):
    ways = meta.explain(task_loss, *arguments)
    assert all(way in ("factored", "dense") and reason for way, reason in ways.values())
    return {name.replace("']['", "/").strip("[']") for name, (way, _) in ways.items() if way == "factored"}


def mlp(params, x, key):
    hidden = jax.numpy.tanh(x @ params["w"] + params["b"])
    hidden *= jax.random.bernoulli(key, 0.8, hidden.shape)
    return ((hidden @ params["v"] - 1) ** 2).mean()


def other_mlp(params, x, key):
    return mlp(params, jax.numpy.cos(x), key)


def mlp_params():
    return {"w": normal(5, 6), "b": normal(6), "v": normal(6, 3)}
