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


def factored_leaves(task_loss, *arguments, loop=0):
    methods = meta.explain(task_loss, *arguments, loop=loop)
    assert all(way in ("factored", "dense") and reason for way, reason in methods.values())
    return {name.replace("']['", "/").strip("[']") for name, (way, _) in methods.items() if way == "factored"}


def mlp(params, x, key):
    hidden = jax.numpy.tanh(x @ params["w"] + params["b"])
    hidden *= jax.random.bernoulli(key, 0.8, hidden.shape)
    return ((hidden @ params["v"] - 1) ** 2).mean()


def other_mlp(params, x, key):
    return mlp(params, jax.numpy.cos(x), key)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jax.numpy.clip(cotangent, -0.3, 0.3),))


def by_hand(losses, steps, rate=0.2):
    """MAML for one loss and DAML for two, with nothing of `meta` in them."""

    def task_loss(params, support, query, key):
        points = [params] * len(losses)
        for k in range(steps):
            start = moved = points[-1]
            for i, loss in enumerate(losses):
                grads = jax.grad(loss)(start, support, jax.random.fold_in(key, k))
                points[i] = moved = jax.tree.map(lambda leaf, grad: leaf - rate * grad, moved, grads)
        return sum(loss(point, query, jax.random.fold_in(key, steps)) for loss, point in zip(losses, points))

    return task_loss


def mlp_params():
    return {"w": normal(5, 6), "b": normal(6), "v": normal(6, 3)}


def finite_difference_error(value_and_grad, params, grads):
    """Along a random direction in each leaf."""
    leaves, structure = jax.tree.flatten(params)
    errors = []
    for i, (leaf, grad) in enumerate(zip(leaves, jax.tree.leaves(grads))):
        if np.asarray(leaf).dtype.kind == "f":
            direction = normal(*np.shape(leaf), seed=9)
            moved = [[*leaves[:i], type_of(leaf)(leaf + h * direction), *leaves[i + 1 :]] for h in (1e-6, -1e-6)]
            above, below = (value_and_grad(structure.unflatten(point))[0] for point in moved)
            errors.append(((above - below) / 2e-6, np.sum(grad * direction)))
    measured, claimed = np.array(errors).T
    return np.abs(measured - claimed).max() / np.abs(claimed).max()


def type_of(leaf):
    return float if isinstance(leaf, float) else np.asarray


def check(objective, case):
    arguments = case.support, case.query, KEY

    def gradient(method):
        return jax.jit(jax.value_and_grad(lambda p: objective(method)(p, *arguments), allow_int=True))

    definition = gradient("autodiff")
    expected = definition(case.params)
    assert factored_leaves(objective("factored"), case.params, *arguments) == case.factored
    assert worst_error(gradient("factored")(case.params), expected) < 1e-9
    # With the same leaves factored, auto is the very program that was just checked.
    if factored_leaves(objective("auto"), case.params, *arguments) != case.factored:
        assert worst_error(gradient("auto")(case.params), expected) < 1e-9
    value, approximate = gradient("first_order")(case.params)
    assert worst_error(value, expected[0]) < 1e-9
    assert worst_error(approximate, expected[1]) > 1e-3
    if case.smooth:
        assert finite_difference_error(definition, case.params, expected[1]) < 1e-6
