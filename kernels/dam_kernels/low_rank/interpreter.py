"""Runs a traced loss on weights that carry their gradient steps as factors."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import outlining
from dam_kernels.jaxprs.equations import Site
from dam_kernels.low_rank import uses
from dam_kernels.low_rank.analysis import Program
from dam_kernels.low_rank.updates import Coefficients, Update


class Weight(NamedTuple):
    """A matrix and its gradients so far. As a pytree, a scan over layers slices them together."""

    shared: jax.Array
    steps: tuple[Update, ...] = ()


Leaf = jax.Array | Weight
Taps = dict[Site, jax.Array]  # a zero to add to the output of each use, whose cotangent is the factor D
Record = dict[Site, uses.Seen]  # the input of each use, which is the factor X


@jax.custom_jvp
def _add_zero(value: jax.Array, zero: jax.Array) -> jax.Array:
    """The cotangent of `zero` is D. After differentiation the zeros are not read, so XLA never allocates them."""
    return value + zero


_add_zero.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


class Interpreter(NamedTuple):
    program: Program
    coefficients: dict[int, Coefficients]  # of each leaf that is a `Weight`

    def advance(self, values: eq.Values, eqns: Iterable[tuple[int, core.JaxprEqn]], path: Site, taps: Taps) -> Record:
        """Runs numbered equations, adding to `values`. Returns what each tapped use within them saw."""
        record: Record = {}
        for index, eqn in eqns:
            operands = values.read(eqn.invars)
            if any(isinstance(operand, Weight) for operand in operands):
                results, found = self.equation(eqn, operands, (*path, index), taps)
                record |= found
            else:
                results = eq.bind(eqn, operands)
            values.update(zip(eqn.outvars, results, strict=True))
        return record

    def run(self, body: eq.Body, inputs: Sequence[Any], path: Site, taps: Taps) -> tuple[list[Any], Record]:
        values = eq.Values(body, inputs)
        record = self.advance(values, enumerate(body.jaxpr.eqns), path, taps)
        return values.read(body.jaxpr.outvars), record

    def equation(self, eqn: core.JaxprEqn, operands: list[Any], site: Site, taps: Taps) -> tuple[list[Any], Record]:
        taps = {inner: tap for inner, tap in taps.items() if inner[: len(site)] == site}
        match meaning := eq.meaning(eqn):
            case eq.Rearrange() | eq.Pvary():
                return [Weight(eq.bind(eqn, [operands[0].shared])[0], operands[0].steps)], {}
            case eq.Matmul() | eq.Lookup():
                return self.use(eqn, operands, site, taps)
            case eq.Call(body) if outlining.is_block(eqn):
                return self.block(body, operands, site, taps)
            case eq.Call(body):
                return self.run(body, operands, site, taps)
            case eq.Remat(body, options):
                return jax.checkpoint(lambda xs, taps: self.run(body, xs, site, taps), **options)(operands, taps)
            case eq.Scan():
                return self.scan(meaning, operands, site, taps)
        raise ValueError(f"a leaf that cannot be factored was given as a Weight: {meaning}")

    def block(self, body: eq.Body, operands: list[Any], site: Site, taps: Taps) -> tuple[list[Any], Record]:
        """Runs a residual block. Blocks that use their weights alike share a jitted function, with local numbering."""
        inside = {s[len(site) :]: use for s, use in self.program.uses.items() if s[: len(site)] == site}
        leaves = list(dict.fromkeys(use.leaf for use in inside.values() if use.leaf in self.coefficients))
        own = {s: use._replace(leaf=leaves.index(use.leaf)) for s, use in inside.items() if use.leaf in leaves}
        program = self.program._replace(uses=own)

        def run(operands: list[Any], coefficients: dict[int, Coefficients], taps: Taps) -> tuple[list[Any], Record]:
            return Interpreter(program, coefficients).run(body, operands, (), taps)

        function = program.blocks.setdefault((id(body.jaxpr), *own.items()), outlining.as_block(run))
        coefficients = {number: self.coefficients[leaf] for number, leaf in enumerate(leaves)}
        results, record = function(operands, coefficients, {s[len(site) :]: tap for s, tap in taps.items()})
        return results, {(*site, *s): seen for s, seen in record.items()}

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
        if isinstance(use.meaning, eq.Matmul) and fed.rows.dtype == shared.dtype:
            rows = uses.matmul(use, use.meaning, fed, shared)
        else:
            (result,) = eq.bind(eqn, [shared, other] if use.operand == 0 else [other, shared])
            rows = uses.as_rows(use, result, shared.ndim)
        coefficients = self.coefficients[use.leaf]
        if steps or coefficients.scale is not None:
            with jax.named_scope("factored_correction"):
                rows = uses.corrected(use, fed, rows, steps, coefficients, shared.dtype)
        if site not in taps:
            return [uses.as_output(use, rows, shared.ndim)], {}
        return [uses.as_output(use, _add_zero(rows, taps[site]), shared.ndim)], {site: fed}
