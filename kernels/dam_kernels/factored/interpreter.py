"""Runs a traced loss on weights that carry their gradient steps as factors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dam_kernels import equations as eq
from dam_kernels.factored import updates, uses, views
from dam_kernels.factored.analysis import Program, Site, Use
from dam_kernels.factored.updates import Update


class Weight(NamedTuple):
    """shared − rate · Σ steps. As a pytree, a scan over layers slices the matrix and its factors together."""

    shared: jax.Array
    steps: tuple[Update, ...] = ()


Leaf = jax.Array | Weight
Taps = dict[Site, jax.Array]
Record = dict[Site, uses.Seen]


def evaluate(program: Program, leaves: Sequence[Leaf], rates: Sequence[Any], *inputs: Any) -> Any:
    """The program's result. `rates` has an entry per leaf; those of `Weight`s must be scalars."""
    return _Interpreter(program, rates).call(leaves, inputs, {})[0]


def gradients(
    program: Program, leaves: Sequence[Leaf], rates: Sequence[Any], *inputs: Any
) -> tuple[Any, list[jax.Array | tuple[Update, ...]]]:
    """The (loss, aux) of a program, and each leaf's gradient: an array for an array, factors for a `Weight`.

    The result can be differentiated in everything, to any order.
    """
    dense = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Weight)}
    taps = {site: _zero_tap(use) for site, use in program.uses.items() if use.leaf not in dense}

    def tapped(dense: Mapping[int, jax.Array], taps: Taps) -> tuple[jax.Array, tuple[Any, Record]]:
        merged = [dense.get(index, leaf) for index, leaf in enumerate(leaves)]
        result, record = _Interpreter(program, rates).call(merged, inputs, taps)
        return result[0], (result, record)

    (dense_grads, cotangents), (result, record) = jax.grad(tapped, (0, 1), has_aux=True)(dense, taps)
    steps = defaultdict(list)
    for site in taps:
        use = program.uses[site]
        steps[use.leaf].append(uses.update(use, record[site], cotangents[site]))
    return result, [dense_grads[i] if i in dense else updates.join(steps[i]) for i in range(len(leaves))]


def _zero_tap(use: Use) -> jax.Array:
    shape = (*(length for length, _ in use.scans), use.tokens, views.size(use.outward))
    return lax.pcast(jnp.zeros(shape, use.output.dtype), tuple(eq.varying_axes(use.output)), to="varying")


@jax.custom_jvp
def _add_zero(value: jax.Array, zero: jax.Array) -> jax.Array:
    """value + zero, whose gradient in `zero` is D. It never reads the zeros, so XLA never allocates them."""
    return value


_add_zero.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


class _Interpreter(NamedTuple):
    program: Program
    rates: Sequence[Any]

    def call(self, leaves: Sequence[Leaf], inputs: Sequence[Any], taps: Taps) -> tuple[Any, Record]:
        outputs, record = self.run(self.program.body, [*leaves, *jax.tree.leaves(inputs)], (), taps)
        return jax.tree.unflatten(jax.tree.structure(self.program.outputs), outputs), record

    def run(self, body: eq.Body, inputs: Sequence[Any], path: Site, taps: Taps) -> tuple[list[Any], Record]:
        """One jaxpr's outputs, and what each tapped use within it saw."""
        values = eq.Values(body, inputs)
        record: Record = {}
        for index, eqn in enumerate(body.jaxpr.eqns):
            operands = values.read(eqn.invars)
            if any(isinstance(operand, Weight) for operand in operands):
                results, found = self.equation(eqn, operands, (*path, index), taps)
                record |= found
            else:
                results = eq.bind(eqn, operands)
            values.update(zip(eqn.outvars, results, strict=True))
        return values.read(body.jaxpr.outvars), record

    def equation(self, eqn: core.JaxprEqn, operands: list[Any], site: Site, taps: Taps) -> tuple[list[Any], Record]:
        taps = {inner: tap for inner, tap in taps.items() if inner[: len(site)] == site}
        match meaning := eq.meaning(eqn):
            case eq.Rearrange() | eq.Spread():
                return [Weight(eq.bind(eqn, [operands[0].shared])[0], operands[0].steps)], {}
            case eq.Product() | eq.Lookup():
                return self.use(eqn, operands, site, taps)
            case eq.Call(body):
                return self.run(body, operands, site, taps)
            case eq.Remat(body, options):
                return jax.checkpoint(lambda xs, taps: self.run(body, xs, site, taps), **options)(operands, taps)
            case eq.Scan():
                return self.scan(meaning, operands, site, taps)
        raise ValueError(f"a leaf that cannot be factored was given as a Weight: {meaning}")

    def scan(self, scan: eq.Scan, operands: list[Any], site: Site, taps: Taps) -> tuple[list[Any], Record]:
        first_sliced = scan.constants + scan.carried

        def iteration(carry: list[Any], sliced: tuple[list[Any], Taps]) -> tuple[list[Any], Any]:
            outputs, record = self.run(scan.body, [*operands[: scan.constants], *carry, *sliced[0]], site, sliced[1])
            return outputs[: scan.carried], (outputs[scan.carried :], record)

        start, sliced = operands[scan.constants : first_sliced], (operands[first_sliced:], taps)
        carry, (stacked, record) = lax.scan(iteration, start, sliced, length=scan.length, **scan.options)
        return [*carry, *stacked], record

    def use(self, eqn: core.JaxprEqn, operands: list[Any], site: Site, taps: Taps) -> tuple[list[Any], Record]:
        use = self.program.uses[site]
        shared, steps = operands[use.operand]
        other = operands[1 - use.operand]
        fed = uses.seen(use, other, shared.dtype)
        if isinstance(use.meaning, eq.Product) and fed.rows.dtype == shared.dtype:
            rows = uses.product(use, use.meaning, fed, shared)
        else:
            (result,) = eq.bind(eqn, [shared, other] if use.operand == 0 else [other, shared])
            rows = uses.as_rows(use, result, shared.ndim)
        if steps:
            with jax.named_scope("factored_correction"):
                change = uses.correction(use, fed, steps, self.rates[use.leaf], shared.dtype)
                rows = (rows.astype(change.dtype) + change).astype(rows.dtype)
        if site not in taps:
            return [uses.as_output(use, rows, shared.ndim)], {}
        return [uses.as_output(use, _add_zero(rows, taps[site]), shared.ndim)], {site: fed}
