"""Stage 1: traces a loop's losses, and hoists out of the loop all work that depends on no stepped leaf."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from dam_jax.meta.engine import cost_model, mesh_axes, policies, targets
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.loop_types import BoundLoss, Loop, LoopSpec
from dam_kernels import low_rank
from dam_kernels.jaxprs import (
    checkpoints,
    footprint,
    hoisting,
    matmuls,
    outlining,
    primitives,
    rerolling,
    tracing,
)


class Programs(NamedTuple):
    inner: list[low_rank.Program]
    step_query: list[low_rank.Program]
    final: list[low_rank.Program]


class Traced(NamedTuple):
    loop: Loop  # its batches also hold each step's hoisted values
    programs: Programs
    reads_only_tokens: bool  # whether the inner losses embed tokens, and add no Gaussian noise


def trace(loop: Loop) -> Traced:
    spec, fit, budget = loop.spec, loop.fit, loop.memory_budget
    leaves, im2col = len(fit.weights), cost_model.unit_costs().patches

    def traced(losses: Sequence[BoundLoss], state: Any, batch: Any = None) -> list[low_rank.Program]:
        programs = (low_rank.trace(loss, fit.shared, state, fit.count, batch, im2col=im2col) for loss in losses)
        return list(map(for_the_compiler, programs))

    def hoist_invariant_work(program: low_rank.Program) -> low_rank.Program:
        staged = hoisting.once(hoisting.opened(program.staged, leaves))
        return program if staged is program.staged else low_rank.analyse(staged, leaves)

    if not spec.steps:
        return Traced(loop, Programs([], [], traced(spec.final, fit.state)), False)
    inner = traced(spec.inner, fit.state, spec.first_batch)
    for program in inner:
        mesh_axes.refuse_unchecked_sums(program.staged, leaves)
    reads_only_tokens = all(primitives.embeds_without_noise(program.body.jaxpr) for program in inner)
    _, (later_state, _) = inner[0].staged.types
    step_query = traced([spec.step_query] if spec.step_query else [], later_state)
    inner, step_query = list(map(hoist_invariant_work, inner)), list(map(hoist_invariant_work, step_query))
    if len(inner) == 1 and (hoisted := _hoist_per_step_work(spec, fit, inner[0].staged, budget)):
        staged, values = hoisted
        inner = [low_rank.analyse(staged, leaves)]
        spec = spec._replace(inner=[staged], batches=(spec.batches, values))
    return Traced(
        loop._replace(spec=spec), Programs(inner, step_query, traced(spec.final, later_state)), reads_only_tokens
    )


def for_the_compiler(program: low_rank.Program) -> low_rank.Program:
    """Rewrites matmuls so that their derivatives are fast, and outlines each residual block as a call."""
    staged = outlining.outlined(matmuls.rewritten(program.staged, every_type=targets.current_target().is_cpu))
    return program if staged is program.staged else low_rank.analyse(staged, program.leaf_count)


def compiled_once(program: low_rank.Program) -> low_rank.Program:
    """Rolls the layers into a scan, if that costs the step little. Their leaves can then no longer be factored."""
    staged = _rerolled(program.staged)
    return program if staged is program.staged else low_rank.analyse(staged, program.leaf_count)


def _rerolled(staged: tracing.Staged) -> tracing.Staged:
    blocks = outlining.calls_in(staged.body.jaxpr)
    if not blocks or not all(map(checkpoints.has_any, blocks[1:])):  # or the scan would copy all their activations too
        return staged
    count, flop = sum(1 for _ in tracing.walk(staged.body.jaxpr)), sum(map(footprint.flop, blocks))
    input_bytes = tracing.count_bytes([var.aval for block in blocks for var in block.invars])
    return (
        rerolling.rerolled(staged) if policies.rerolls(count, flop, input_bytes, targets.current_target()) else staged
    )


def _hoist_per_step_work(
    spec: LoopSpec, fit: Fit, loss: tracing.Staged, budget: int
) -> tuple[tracing.Staged, list[jax.Array]] | None:
    """Hoists what depends only on a step's batch and key, such as early frozen layers, and runs it for all steps."""
    jaxpr, changing = loss.body.jaxpr, len(jax.tree.leaves((fit.weights, fit.state)))
    found = hoisting.split(jaxpr, jaxpr.invars[:changing])
    if found is None:
        return None
    passed = tracing.count_bytes([var.aval for var in found.early.outvars])
    kept = passed + footprint.written_bytes(found.early, checkpoints=True)
    early = hoisting.closed(found.early, loss.body.consts)
    tables = None if footprint.flop(found.early) else tracing.count_bytes(early.consts)
    keeps = policies.hoists(spec.steps, kept, tables, budget)
    if not (keeps or policies.hoists_under_checkpoint(spec.steps, passed, tables, budget)):
        return None
    at_once = policies.maps_steps(spec.steps, footprint.written_bytes(found.early), budget, targets.current_target())
    early = _rerolled(tracing.Staged(early, None)).body
    values = hoisting.for_all_steps(early, changing, spec.inputs(fit), at_once, rematerialises=not keeps)
    late = found.late.replace(invars=[*jaxpr.invars, *found.early.outvars])
    return tracing.Staged(hoisting.closed(late, loss.body.consts), loss.outputs), found.stopped(values)
