"""Traces a function once so that it can be read and replayed, and answers questions about the trace."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from dam_kernels.jaxprs import equations as eq

_RULE_PARAMETER = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
_SAFE_NAME = "dam_kernels_own_rule"
_KEEPS_ZEROS = {"broadcast_in_dim", "convert_element_type", "reshape", "transpose", "squeeze", "copy", "pvary"}
_KEEPS_ZEROS |= {"call_boundary"}


@dataclass(frozen=True, repr=False)  # JAX calls str() on what it transforms, and a large jaxpr takes seconds to print
class Staged:
    """A traced function. It may hold tracers: never keep it beyond the current trace."""

    body: eq.Body
    outputs: Any  # the pytree of output shapes

    def __call__(self, *arguments: Any) -> Any:
        return self.unflatten(eq.run(self.body, jax.tree.leaves(arguments)))

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.outputs), leaves)

    @property
    def types(self) -> Any:
        """The outputs' abstract values, which also say how they vary between devices."""
        return self.unflatten([atom.aval for atom in self.body.jaxpr.outvars])

    @cached_property
    def rules(self) -> list[eq.Body]:
        """What reverse mode runs for each custom rule that is not ours."""
        calls = (eqn for eqn in walk(self.body.jaxpr) if eqn.primitive.name in _RULE_PARAMETER)
        distinct = {id(eqn.params.get(_RULE_PARAMETER[eqn.primitive.name])): eqn for eqn in calls}
        return [rule for eqn in filter(_may_close_over_values, distinct.values()) if (rule := derivative(eqn))]

    def again(self, run: Callable[[list[Any]], list[Any]]) -> "Staged":
        """Traces `run`, an equivalent function from the flat list of inputs to the flat list of outputs."""
        return Staged(trace(run, [var.aval for var in self.body.jaxpr.invars]).body, self.outputs)

    def without_dead_code(self) -> "Staged":
        needed, _ = partial_eval.dce_jaxpr(self.body.jaxpr, True, instantiate=True)
        return Staged(eq.Body(needed, self.body.consts), self.outputs)


def trace(function: Callable[..., Any], *arguments: Any) -> Staged:
    """Traces a function whose replay will not be differentiated, or holds no user's rule."""
    closed, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return Staged(eq.body_of(closed), outputs)


def stage(function: Callable[..., Any], *arguments: Any) -> Staged:
    """Traces a function whose replay can be differentiated, or raises.

    A custom derivative rule runs only at differentiation. If it closes over a value of this trace, that value is
    gone by then, and JAX fails far from the cause.
    """
    own_trace = []

    def noted(*arguments: Any) -> Any:
        own_trace.append(core.find_top_trace(()))
        return function(*arguments)

    staged = trace(noted, *arguments)
    if any(getattr(value, "_trace", None) in own_trace for rule in staged.rules for value in rule.consts):
        raise ValueError("a custom derivative rule closes over a value made in the loss")
    return staged


def closes_over_nothing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function whose custom rule closes over no tracer, so that `stage` need not trace the rule to check."""
    function.__name__ = function.__qualname__ = _SAFE_NAME
    return function


def _may_close_over_values(eqn: core.JaxprEqn) -> bool:
    return eq.body_of(eqn.params["call_jaxpr"]).jaxpr.debug_info.func_name != _SAFE_NAME


def without_dead_code(function: Callable[..., Any], *arguments: Any) -> Staged:
    """Traces `function`, and keeps only the equations that its result needs."""
    return trace(function, *arguments).without_dead_code()


def dependents(jaxpr: core.Jaxpr, sources: Sequence[core.Var]) -> set[core.Var]:
    """The sources, and every variable that is computed from one of them or by an equation with an effect."""
    found = set(sources)
    for eqn in jaxpr.eqns:
        if eqn.effects or any(isinstance(atom, core.Var) and atom in found for atom in eqn.invars):
            found.update(eqn.outvars)
    return found


def walk(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation, those of inner jaxprs included."""
    for eqn in jaxpr.eqns:
        yield eqn
        yield from walk_within(eqn)


def inner_jaxprs(eqn: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    return core.jaxprs_in_params(eqn.params)


def walk_within(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    for inner in inner_jaxprs(eqn):
        yield from walk(inner)


def has_matmuls(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in eq.MATMULS or any(each.primitive.name in eq.MATMULS for each in walk_within(eqn))


def derivative(eqn: core.JaxprEqn) -> eq.Body | None:
    """What reverse mode runs for a call with a custom rule, or None if it cannot be differentiated."""
    closed_over = eqn.params.get("num_consts", 0)
    active = [i for i, atom in enumerate(eqn.invars) if i >= closed_over and is_inexact(atom.aval)]

    def forward_and_back(operands: list[Any]) -> Any:
        def call(primals: dict[int, Any]) -> list[Any]:
            results = eq.bind(eqn, [primals.get(i, operand) for i, operand in enumerate(operands)])
            return [result for result in results if is_inexact(jax.typeof(result))]

        results, pullback = jax.vjp(call, {i: operands[i] for i in active})
        return results, pullback(results)

    try:
        return trace(forward_and_back, [atom.aval for atom in eqn.invars]).body
    except jax.errors.UnexpectedTracerError:
        raise
    except Exception:  # it may lie where no gradient passes; if not, plain JAX will raise the same
        return None


def is_inexact(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def known_zeros(jaxpr: core.Jaxpr, zero_inputs: Sequence[bool] = ()) -> list[bool]:
    """Which outputs are zero whatever the data. That is how a pullback shows a cotangent that JAX kept symbolic."""
    zeros = {var for var, is_zero in zip(jaxpr.invars, zero_inputs) if is_zero}

    def read(atoms: Sequence[Any]) -> list[bool]:
        return [not np.any(atom.val) if isinstance(atom, core.Literal) else atom in zeros for atom in atoms]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, read(eqn.invars)
        results = operands[:1] if name in _KEEPS_ZEROS else []
        match eq.meaning(eqn) if name in ("jit", "remat2", "scan") else None:
            case eq.Call(body) | eq.Remat(body, _):
                results = known_zeros(body.jaxpr, operands)
            case eq.Scan(body, constants, carried):
                inside = [*operands[:constants], *[False] * carried, *operands[constants + carried :]]
                results = known_zeros(body.jaxpr, inside)
        zeros.update(var for var, is_zero in zip(eqn.outvars, results) if is_zero)
    return read(jaxpr.outvars)


def zeros(aval: Any) -> jax.Array:
    """Zeros of an abstract value's type."""
    return lax.pcast(jnp.zeros(aval.shape, aval.dtype), tuple(eq.varying_axes(aval)), to="varying")


def typed_like(value: jax.Array, model: Any) -> jax.Array:
    """Casts `value` to the dtype of `model`, and to its weak type if it has one, as a Python float does."""
    have, want = jax.typeof(value), jax.typeof(model)
    if (have.dtype, have.weak_type) == (want.dtype, want.weak_type):
        return value
    return lax.convert_element_type_p.bind(value, new_dtype=want.dtype, weak_type=want.weak_type, sharding=None)


def upcast(term: jax.Array) -> jax.Array:
    """Casts to at least float32, for accumulation. A 16-bit sum stops growing after a few hundred terms."""
    return term.astype(jnp.promote_types(term.dtype, jnp.float32))


def same_types(first: Any, second: Any) -> bool:
    """Whether two trees of abstract values could be the same carry of a scan."""

    def described(tree: Any) -> Any:
        avals, structure = jax.tree.flatten(tree)
        return structure, [(aval.shape, aval.dtype, eq.varying_axes(aval)) for aval in avals]

    return bool(described(first) == described(second))


def types_of(tree: Any) -> Any:
    return jax.tree.map(jax.typeof, tree)


def count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
