"""Runs a traced program with some equations replaced, however deep in calls, loops and branches they lie."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import outlining

_ENTERED = ("jit", "closed_call", "remat2", "scan", "cond", "while")


class Rewrite(NamedTuple):
    """A function with a custom derivative rule is never entered, since its rule would be lost."""

    picks: Callable[[core.JaxprEqn], bool]
    replace: Callable[[core.JaxprEqn, list[Any]], list[Any]]  # (a picked equation, its operands) -> its results

    def applies_to(self, jaxpr: core.Jaxpr) -> bool:
        return any(self.picks(eqn) or self._applies_within(eqn) for eqn in jaxpr.eqns)

    def _applies_within(self, eqn: core.JaxprEqn) -> bool:
        return eqn.primitive.name in _ENTERED and any(map(self.applies_to, core.jaxprs_in_params(eqn.params)))

    def run(self, body: eq.Body, inputs: Sequence[Any]) -> list[Any]:
        blocks: dict[int, Callable[..., list[Any]]] = {}  # residual blocks stay calls, and are rewritten once

        def run(body: eq.Body, inputs: Sequence[Any]) -> list[Any]:
            return eq.run(body, inputs, equation)

        def equation(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
            if self.picks(eqn):
                return self.replace(eqn, operands)
            if not self._applies_within(eqn):
                return eq.bind(eqn, operands)
            if outlining.is_block(eqn):
                body = eq.body_of(eqn.params["jaxpr"])
                return blocks.setdefault(id(body.jaxpr), outlining.as_block(lambda given: run(body, given)))(operands)
            return _within(eqn, operands, run)

        return run(body, inputs)


def _within(eqn: core.JaxprEqn, operands: list[Any], run: Callable[..., list[Any]]) -> list[Any]:
    """Runs the equation itself as it is, and what it holds with `run`."""
    if isinstance(call := eq.meaning(eqn), eq.Call | eq.Remat | eq.Scan):
        return eq.run_within(call, operands, run)
    if branches := eq.branches(eqn):
        return lax.switch(operands[0], [partial(run, branch) for branch in branches], operands[1:])
    if loop := eq.as_while(eqn):
        return lax.while_loop(
            lambda carry: loop.condition(operands, carry).any(),
            lambda carry: loop.advanced(operands, carry, run),
            loop.parts(operands)[2],
        )
    return eq.bind(eqn, operands)
