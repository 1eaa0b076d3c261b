"""Doubles a loss's own `jax.checkpoint`s, so that they last through two backward passes. Each pass consumes one."""

from typing import Any

import jax
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import tracing
from dam_kernels.jaxprs.rewriting import Rewrite


def is_around_matmuls(eqn: core.JaxprEqn) -> bool:
    """Whether it is a checkpoint with matmuls inside. That is meant to save memory; one without is only about speed."""
    return eqn.primitive.name == "remat2" and isinstance(eq.meaning(eqn), eq.Remat) and tracing.has_matmuls(eqn)


def is_rematerialising(eqn: core.JaxprEqn) -> bool:
    """Whether this checkpoint equation is the rematerialisation in a backward pass."""
    return bool(eqn.params["differentiated"])


def _is_doubled(eqn: core.JaxprEqn) -> bool:
    return [inner.primitive.name for inner in eq.body_of(eqn.params["jaxpr"]).jaxpr.eqns] == ["remat2"]


def _twice(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    remat = eq.meaning(eqn)
    if not isinstance(remat, eq.Remat) or _is_doubled(eqn):
        return eq.bind(eqn, operands)
    inner = jax.checkpoint(lambda inputs: _DOUBLING.run(remat.body, inputs), **remat.options)
    return jax.checkpoint(inner, **remat.options)(operands)


_DOUBLING = Rewrite(is_around_matmuls, _twice)


def has_any(jaxpr: core.Jaxpr) -> bool:
    return any(map(is_around_matmuls, jaxpr.eqns))


def has_single(jaxpr: core.Jaxpr) -> bool:
    """Whether some matmuls lie under a single checkpoint, which the first derivative would consume."""
    return any(
        not _is_doubled(eqn) if is_around_matmuls(eqn) else any(map(has_single, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def doubled(loss: tracing.Staged) -> tracing.Staged:
    return loss.again(lambda inputs: _DOUBLING.run(loss.body, inputs)) if has_single(loss.body.jaxpr) else loss
