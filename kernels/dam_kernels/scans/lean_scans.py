"""Removes two kinds of waste that differentiating a scan twice leaves, and that XLA does not.

- A scan stacks the same value twice: once for the inner backward pass, and once for the outer.
- Every backward scan over layers fills its own stack of weight gradients, and the stacks are summed afterwards.
  Here each adds into the sum so far, in place, so there is one gradient in memory instead of one per scan.
"""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import primitives, tracing


def lean(staged: tracing.Staged) -> tracing.Staged:
    """The same function of no arguments."""
    return tracing.trace(lambda: staged.unflatten(_run(staged.body, [])))


def _run(body: eq.Body, inputs: list[Any]) -> list[Any]:
    values = eq.Values(body, inputs)
    summands = _summands(body.jaxpr)
    for eqn in body.jaxpr.eqns:
        if eqn.outvars and all(var in values for var in eqn.outvars):
            continue  # a sum that a scan has already taken
        scan = eq.meaning(eqn)
        if not isinstance(scan, eq.Scan) or eqn.effects:
            values.advance([eqn])
            continue
        sums = {i: summands[var] for i, var in enumerate(eqn.outvars) if i >= scan.carried and var in summands}
        sums = {i: (so_far, total) for i, (so_far, total) in sums.items() if so_far in values}
        results = _scan(scan, values.read(eqn.invars), {i: values[so_far] for i, (so_far, _) in sums.items()})
        values.update((sums[i][1] if i in sums else var, results[i]) for i, var in enumerate(eqn.outvars))
    return values.read(body.jaxpr.outvars)


def _summands(jaxpr: core.Jaxpr) -> dict[core.Var, tuple[core.Var, core.Var]]:
    """For each value whose only use is in a sum of cotangents: the other term, and the sum."""
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    uses = Counter(atom for atom in atoms if isinstance(atom, core.Var))
    found: dict[core.Var, tuple[core.Var, core.Var]] = {}
    for eqn in jaxpr.eqns:
        terms = [atom for atom in eqn.invars if isinstance(atom, core.Var)]
        if primitives.sums_cotangents(eqn) and len(terms) == 2 and tracing.same_types(terms[0].aval, terms[1].aval):
            found |= {a: (b, eqn.outvars[0]) for a, b in (terms, terms[::-1]) if uses[a] == 1}
    return found


def _scan(scan: eq.Scan, operands: list[Any], totals: dict[int, jax.Array]) -> list[Any]:
    """The scan's outputs, where output i has `totals[i]` added."""
    first_sliced = scan.constants + scan.carried
    names = [id(atom) for atom in scan.body.jaxpr.outvars]
    stacked = {names[i]: i for i in range(scan.carried, len(names)) if i not in totals}

    def iteration(carry: tuple[list[Any], dict[int, Any]], sliced: tuple[list[Any], jax.Array]) -> tuple[Any, Any]:
        outputs = _run(scan.body, [*operands[: scan.constants], *carry[0], *sliced[0]])
        added = {i: _add_at(total, sliced[1], outputs[i]) for i, total in carry[1].items()}
        return (outputs[: scan.carried], added), {i: outputs[i] for i in stacked.values()}

    start, sliced = (
        (operands[scan.constants : first_sliced], totals),
        (operands[first_sliced:], jnp.arange(scan.length)),
    )
    (carry, added), stacks = lax.scan(iteration, start, sliced, **scan.options)
    return [*carry, *(added[i] if i in added else stacks[stacked[names[i]]] for i in range(scan.carried, len(names)))]


def _add_at(total: jax.Array, index: jax.Array, term: jax.Array) -> jax.Array:
    so_far = lax.dynamic_index_in_dim(total, index, keepdims=False, allow_negative_indices=False)
    return lax.dynamic_update_index_in_dim(total, so_far + term, index, 0, allow_negative_indices=False)
