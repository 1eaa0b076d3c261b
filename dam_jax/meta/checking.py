"""Checks the gradient of a user's task loss against the reference implementation and finite differences."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dam_jax.meta import tasks
from dam_jax.meta.engine import leaves, probes
from dam_jax.meta.engine.leaves import Leaves, PyTree
from dam_kernels.jaxprs import equations, primitives, tracing
from dam_kernels.jaxprs.rewriting import Rewrite

# A leaf whose true gradient is zero holds only rounding noise, so errors are relative to at least this fraction of the
# largest leaf's gradient.
_MIN_SCALE = 1e-3
_PERTURBATION = 1e-3  # the size of a perturbation, relative to each element
# Finite-difference step sizes, as multiples of eps^(1/3) times the leaf's scale. That is optimal for a smooth function.
_STEPS = (1, 0.1, 0.01, 0.001)
_RESOLUTION = 1e-6  # relative errors below this are treated as zero

_Value = Callable[[Leaves], jax.Array]
_Gradient = Callable[[Leaves], Leaves]


def check(
    task_loss: Callable[..., Any],
    params: PyTree,
    support: PyTree,
    query: PyTree,
    key: jax.Array,
    *extra: Any,
    finite_differences: bool = True,
) -> dict[str, float]:
    """Compares the gradient that `value_and_grad` takes of one task with two references, and reports the worse.

    One is `jax.grad` of the reference implementation, which is unrolled, so check only a few steps. The other is
    central finite differences in float64, which also expose a wrong custom rule or an unconverged implicit gradient.
    Expect about 1e-12 in float64, and 1e-4 or less in float32.

    >>> from dam_jax.meta import maml
    >>> loss = lambda p, x, key: jnp.tanh(x @ p["w"]).sum()
    >>> x = jnp.ones((4, 64)) / 64
    >>> check(maml(loss, inner_lr=0.1), {"w": jnp.eye(64)}, x, x, jax.random.key(0))["['w']"] < 1e-4
    True

    Args:
        task_loss: any function of the arguments below that uses `meta` inside. It may return `(value, aux)`.
        params: the parameters to differentiate with respect to.
        support: one task's support batch, with no task axis.
        query: one task's query batch.
        key: passed to `task_loss` unchanged.
        *extra: passed to `task_loss` unchanged.
        finite_differences: turn them off if a custom rule deliberately differs from the true derivative. That is not
            needed for `stop_gradient`, whose result the finite differences hold constant.

    Returns:
        For each floating leaf of `params`, by its `keystr`: the largest error, relative to that leaf's gradient or
        to a thousandth of the largest of all, whichever is more. It is infinite if a gradient is not finite.
    """
    active = leaves.differentiable(params)
    start = [jnp.asarray(leaf) for leaf in active.of(params)]

    def value_of(arguments: tuple[Any, ...]) -> _Value:
        def value(point: Leaves) -> jax.Array:
            result = task_loss(active.merge(point), *arguments)
            return result[0] if isinstance(result, tuple) else result

        return value

    given = leaves.arrays((support, query, key, *extra))
    arguments = given.merge(jax.device_put(given.of(given.tree)))
    with jax.default_matmul_precision("highest"):
        value = value_of(arguments)
        ours = _our_gradient(value)
        errors = _against_reference(value, ours, start, is_optional=finite_differences)
        if finite_differences and np.isfinite(errors).all():
            errors = np.maximum(errors, _against_differences(value_of, arguments, ours, start))
    names = leaves.names(jax.tree.structure(params))
    return {names[i]: float(error) for i, error in zip(active.positions, errors)}


def _our_gradient(value: _Value) -> _Gradient:
    step = tasks.value_and_grad(lambda point, *_: value(point))
    return jax.jit(lambda point: step(point, jnp.zeros(1), jnp.zeros(1), jax.random.key(0))[1])


def _nearby(point: Leaves, distance: float = _PERTURBATION) -> Leaves:
    """A random point close by, which almost surely avoids ties and kinks. No element changes its sign."""
    rng = np.random.default_rng(0)

    def perturbed(leaf: jax.Array) -> jax.Array:
        change = distance * rng.uniform(0.1, 1, leaf.shape) * np.where(np.asarray(leaf) == 0, _size(leaf), leaf)
        return tracing.typed_like(leaf + jnp.asarray(change, leaf.dtype), leaf)

    return list(map(perturbed, point))


def _size(leaf: Any) -> float:
    return _largest(leaf) or 1.0


def _largest(array: Any) -> float:
    return float(jnp.abs(array).max(initial=0))


def _errors(actual: Leaves, expected: Leaves) -> np.ndarray:
    sizes = [_largest(leaf) for leaf in expected]
    floor = _MIN_SCALE * max(filter(np.isfinite, sizes), default=0) or 1.0
    errors = [_largest(found - wanted) / max(size, floor) for found, wanted, size in zip(actual, expected, sizes)]
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


def _against_reference(value: _Value, ours: _Gradient, start: Leaves, is_optional: bool) -> np.ndarray:
    actual = ours(start)
    try:
        with probes.overrides(probes.Overrides(method="autodiff")):
            reference = jax.jit(jax.grad(value)).lower(start).compile()
    except Exception:  # plain JAX cannot differentiate every loss twice
        if not is_optional:
            raise
        _trace_reference(value, start)  # raises if the loop cannot even be evaluated, as with too many steps
        return _errors(actual, actual)
    expected = reference(start)
    errors = _errors(actual, expected)
    if errors.max(initial=0) < _RESOLUTION or not np.isfinite(errors).all():
        return errors
    # At a tie or a kink several subgradients are valid, and the reference's own gradient jumps under a tiny
    # perturbation. In that case, compare at the perturbed point too.
    nearby = _nearby(start, 100 * max(float(jnp.finfo(leaf.dtype).eps) for leaf in start))
    there = reference(nearby)
    jumps = _errors(there, expected).max() > errors.max() / 10
    return np.minimum(errors, _errors(ours(nearby), there)) if jumps else errors


def _trace_reference(value: _Value, point: Leaves) -> equations.Body:
    with probes.overrides(probes.Overrides(method="autodiff")):
        return tracing.trace(value, point).body


def _in_float64(tree: PyTree) -> PyTree:
    def upcast(leaf: Any) -> Any:
        is_inexact = leaves.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        return jnp.asarray(leaf, jnp.promote_types(leaf.dtype, jnp.float64)) if is_inexact else leaf

    return jax.tree.map(upcast, tree)


def _against_differences(value_of: Any, arguments: tuple[Any, ...], ours: _Gradient, start: Leaves) -> np.ndarray:
    if any(jnp.finfo(leaf.dtype).bits < 64 for leaf in start):
        with jax.enable_x64():
            value, point = value_of(_in_float64(arguments)), _nearby(_in_float64(start))
            if _accepts(value, point):
                return _derivative_errors(value, _our_gradient(value), point)
    return _derivative_errors(value_of(arguments), ours, _nearby(start))


def _accepts(value: _Value, point: Leaves) -> bool:
    """Whether the loss can be traced at this point's dtype. It may fix a dtype, such as that of a scan's carry."""
    try:
        _trace_reference(value, point)
    except TypeError:
        return False
    return True


def _rounding(body: equations.Body) -> float:
    """The machine epsilon of the least precise dtype among the values that depend on the inputs."""
    reached = tracing.dependents(body.jaxpr, body.jaxpr.invars)
    eqns = (
        each
        for eqn in body.jaxpr.eqns
        if reached.intersection(eqn.outvars)
        for each in (eqn, *tracing.walk_within(eqn))
    )
    atoms = [*body.jaxpr.invars, *(var for eqn in eqns for var in eqn.outvars)]
    return max(float(jnp.finfo(equations.dtype_of(atom)).eps) for atom in atoms if tracing.is_inexact(atom.aval))


def _derivative_errors(value: _Value, gradient: _Gradient, point: Leaves) -> np.ndarray:
    """Each leaf's relative error in two directional derivatives.

    The direction of the leaf's own gradient exposes a wrong magnitude, and a random direction exposes other errors.
    """
    body, rng = _trace_reference(value, point), np.random.default_rng(1)
    grads, values, rounding = _in_float64_on_host(gradient(point)), _values(body, point), _rounding(body)
    norms = [float(np.linalg.norm(grad.ravel())) for grad in grads]
    floor = _MIN_SCALE * max(norms, default=0)

    def error(i: int, direction: np.ndarray) -> float:
        claimed, scale = float(np.sum(grads[i] * direction).real), max(norms[i], floor)
        differences = []
        for step in np.multiply(_STEPS, rounding ** (1 / 3) * _size(point[i]) / _size(direction)):
            change = [step * direction if j == i else np.zeros_like(grad) for j, grad in enumerate(grads)]
            _, above, below = map(float, values(change))
            if abs((above - below) / (2 * step) - claimed) <= _RESOLUTION * scale:
                return 0.0
            differences.append(((above - below) / (2 * step), rounding * abs(above) / step))
        derivative, uncertainty = _most_certain(differences)
        return max(0.0, abs(derivative - claimed) - uncertainty) / (max(scale, abs(derivative)) or 1.0)

    def directions(i: int) -> Iterator[np.ndarray]:
        yield rng.standard_normal(grads[i].shape).astype(grads[i].dtype)
        if norms[i]:
            yield grads[i].conj() / norms[i]

    if not np.isfinite(norms).all():
        return np.where(np.isfinite(norms), 0, np.inf)
    return np.array([max(map(functools.partial(error, i), directions(i))) for i in range(len(point))])


def _most_certain(differences: list[tuple[float, float]]) -> tuple[float, float]:
    """The most reliable of the (finite difference, rounding error) pairs, with its uncertainty.

    A step size that crosses a kink, or that is lost in rounding noise, disagrees with the next smaller one.
    """
    pairs = [
        (first, 4 * (abs(first - second) + rounding))
        for (first, _), (second, rounding) in itertools.pairwise(differences)
    ]
    return min((pair for pair in pairs if np.isfinite(pair[1])), key=lambda pair: pair[1], default=(0.0, np.inf))


def _in_float64_on_host(arrays: Leaves) -> list[np.ndarray]:
    return [np.asarray(array, complex if jnp.iscomplexobj(array) else float) for array in arrays]


def _values(body: equations.Body, point: Leaves) -> Callable[[Leaves], jax.Array]:
    """Returns a function from a perturbation h to the values at `point`, `point + h` and `point - h`.

    In all three, each `stop_gradient` returns its value at `point`, as it does for the derivative.
    """

    def held_constant(eqn: Any, operands: list[Any]) -> list[Any]:
        return [lax.all_gather(operands[0], "sides")[0]]

    holding = Rewrite(primitives.stops_a_gradient, held_constant)

    @jax.jit
    def values(point: Leaves, change: Leaves) -> jax.Array:
        def at(sign: jax.Array) -> jax.Array:
            perturbed = [tracing.typed_like(leaf + sign * own, leaf) for leaf, own in zip(point, change)]
            return holding.run(body, perturbed)[0]

        signs = jnp.array([0.0, 1.0, -1.0])
        return jax.vmap(at, axis_name="sides")(signs) if holding.applies_to(body.jaxpr) else lax.map(at, signs)

    return functools.partial(values, point)
