"""Stage 2: decides which leaves are factored, how the others are differentiated, and the layout of the steps."""

from collections import defaultdict
from typing import Any, NamedTuple

import jax.numpy as jnp

from dam_jax.meta.engine import cost_model, learning_rates, mixed_precision, policies, targets, trace_losses
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.loop_types import LeafMethod, Loop, LoopSpec
from dam_jax.meta.engine.trace_losses import Programs, Traced
from dam_kernels import low_rank
from dam_kernels.hvp import gradients, while_loops
from dam_kernels.jaxprs import activity, checkpoints, equations, footprint, symmetry, tracing


class Plan(NamedTuple):
    loop: Loop
    methods: list[LeafMethod]  # one per stepped leaf
    cuts: dict[int, low_rank.Cut]  # for each factored leaf, how it is viewed as a matrix
    schedule: policies.Schedule
    dense: list[gradients.ValueAndGrad]  # per inner loss, if nothing is factored; else the next two apply
    inner: low_rank.LossGroup | None  # for a step that needs each loss's own gradient
    summed: low_rank.LossGroup | None  # for a step on their sum
    summed_steps: int  # how many steps, from the first, are on the sum
    step_query: low_rank.LossGroup | None
    final: low_rank.LossGroup | None
    roundings: dict[int, mixed_precision.Rounding]  # of the leaves that a matmul reads in low precision
    guards_cancellation: bool  # whether `low_rank.cancellation` is applied


def plan(traced: Traced) -> Plan:
    loop, programs = traced.loop, traced.programs
    spec, fit = loop.spec, loop.fit

    # Which leaves are factored, and how the steps are laid out.
    works, obstacles = _candidates(spec, fit, programs)
    schedule, chosen = _choose(loop, programs, works)
    forward = False
    if not _keeps_to_factors(spec, fit, works, chosen):
        forward = _uses_forward_hvp(loop, programs, schedule.is_unrolled(spec.steps))
        if forward or (chosen and _saves_little(spec, programs, schedule, [works[leaf] for leaf in chosen])):
            obstacles |= dict.fromkeys(chosen, "gains little from factoring while most matrices are dense")
            schedule, chosen = _choose(loop, programs, {}, forward)
    cuts = {leaf: works[leaf].cut for leaf in sorted(chosen)}
    methods = [
        LeafMethod("dense", obstacles[leaf]) if leaf in obstacles else _describe(works[leaf], schedule, leaf in chosen)
        for leaf in range(len(fit.weights))
    ]

    # How the losses are evaluated.
    if not forward and spec.options.method != "first_order":
        programs = programs._replace(inner=list(map(_with_doubled_checkpoints, programs.inner)))
    stay_factored = () if schedule.materialise_every else cuts.keys() & fit.bases.keys()
    roundings = mixed_precision.roundings(fit, [each for own in programs for each in own], stay_factored)
    matrices = sum(works[leaf].layers for leaf in cuts)
    rest: Any = roundings, policies.guards_cancellation(matrices, traced.reads_only_tokens)
    if not cuts:
        programs = Programs(*([trace_losses.compiled_once(each) for each in own] for own in programs))
    dense_size = sum(leaf.size for i, leaf in enumerate(fit.shared) if i not in cuts)
    stacks = policies.stacks_losses(dense_size, sum(leaf.size for leaf in fit.shared))
    queries = _grouped(programs.step_query, False), _grouped(programs.final, stacks and not schedule.materialise_every)
    if not cuts and _takes_plain_gradients(programs, forward):
        exact = gradients.forward_over_reverse if forward else gradients.reverse_over_reverse
        differentiate = gradients.first_order if spec.options.method == "first_order" else exact
        dense = [differentiate(program.staged, program.leaf_count) for program in programs.inner]
        return Plan(loop, methods, cuts, schedule, dense, None, None, 0, *queries, *rest)

    has_a_sum = len(programs.inner) > 1 and spec.options.is_additive
    summed_steps = policies.summed_steps(spec.steps, has_a_sum, schedule, stacks)
    apart = _grouped(programs.inner, stacks)
    summed = apart if stacks or not summed_steps else _grouped(programs.inner, True)
    return Plan(loop, methods, cuts, schedule, [], apart, summed, summed_steps, *queries, *rest)


def _grouped(programs: list[low_rank.Program], stack: bool) -> low_rank.LossGroup | None:
    return (low_rank.together(programs) if stack else low_rank.LossGroup(programs)) if programs else None


def _takes_plain_gradients(programs: Programs, forward: bool) -> bool:
    """With no factored leaf, whether to bypass the interpreter. Two losses normally use it, since it can stack them."""
    return forward or len(programs.inner) == 1 or any(map(_needs_own_gradient, programs.inner))


def _needs_own_gradient(program: low_rank.Program) -> str | None:
    """Why the gradient of this loss cannot be taken as factors."""
    if activity.has_refs(program.body.jaxpr) or activity.has_external_effects(program.body.jaxpr):
        return "the loss has a jax.Ref or a side effect"
    return "the loss has a while_loop in a derivative rule" if while_loops.are_in_a_rule(program.staged) else None


def _with_doubled_checkpoints(program: low_rank.Program) -> low_rank.Program:
    doubled = checkpoints.doubled(program.staged)
    return program if doubled is program.staged else low_rank.analyse(doubled, program.leaf_count)


def _saves_little(
    spec: LoopSpec, programs: Programs, schedule: policies.Schedule, works: list[cost_model.Work]
) -> bool:
    saved = sum(policies.saving(work, cost_model.unit_costs(), schedule) for work in works)
    flop = sum(footprint.flop(program.body.jaxpr) for program in programs.inner)
    return policies.saves_little(saved, spec.steps, flop)


def _uses_forward_hvp(loop: Loop, programs: Programs, is_unrolled: bool) -> bool:
    """Whether HVPs are taken forward-over-reverse, rematerialising each step. All leaves are then dense."""
    spec, fit = loop.spec, loop.fit
    if not programs.inner or not fit.weights or spec.options.method == "first_order":
        return False
    jaxprs = [program.body.jaxpr for program in programs.inner]
    activations = sum(footprint.written_bytes(program.body.jaxpr, program.views) for program in programs.inner)
    # A scan also saves each step's weights and optimiser state, and with an Optax optimiser its gradient.
    gradient = fit.shared if spec.options.inner_optimizer else None
    stacked = 0 if is_unrolled else tracing.count_bytes((fit.shared, fit.opt_states, gradient))
    is_wanted = (
        any(map(activity.has_refs, jaxprs))  # JAX cannot transpose those twice within a scan
        or any(map(checkpoints.has_single, jaxprs))
        or policies.rematerialises(spec.steps, activations + stacked, loop.memory_budget)
    )
    return is_wanted and not any(map(symmetry.obstacle, jaxprs))


def _keeps_to_factors(spec: LoopSpec, fit: Fit, works: dict[int, cost_model.Work], chosen: frozenset[int]) -> bool:
    """Whether enough is factored to rule out forward-over-reverse.

    Embedding tables do not count, since they are cheap in either form.
    """
    tables = {
        i for i, work in works.items() if all(isinstance(use.meaning, equations.Lookup) for use in work.inner_uses)
    }
    sizes = {i: leaf.size for i, leaf in enumerate(fit.shared) if leaf.ndim > 1 and i not in tables}
    factored_size, is_asked_for = (
        sum(size for i, size in sizes.items() if i in chosen),
        spec.options.method == "factored",
    )
    return bool(chosen) and policies.keeps_to_factors(is_asked_for, factored_size, sum(sizes.values()))


def _candidates(spec: LoopSpec, fit: Fit, programs: Programs) -> tuple[dict[int, cost_model.Work], dict[int, str]]:
    """The leaves that can be factored, and why each of the others cannot."""
    options, leaves, inner = spec.options, range(len(fit.weights)), programs.inner
    if options.inner_optimizer is not None:
        return {}, dict.fromkeys(leaves, "inner_optimizer needs a dense gradient")
    if reason := next(filter(None, map(_needs_own_gradient, inner)), None):
        return {}, dict.fromkeys(leaves, reason)
    earlier_cuts = {leaf: basis.cut for leaf, basis in fit.bases.items()}
    if inner:
        first_lrs = learning_rates.at_step(options.inner_lr, fit, fit.count)
        obstacles = {leaf: "has a per-element learning rate" for leaf in leaves if jnp.ndim(first_lrs[leaf])}
    else:
        obstacles = {leaf: "there are no inner steps" for leaf in leaves if leaf not in fit.bases}
    obstacles |= low_rank.obstacles(inner, [*programs.step_query, *programs.final], earlier_cuts)

    inner_uses, step_query, final = map(_uses_by_leaf, programs)
    copies = policies.dense_copies(spec.steps, len(inner), options.is_additive)

    def work(leaf: int) -> cost_model.Work:
        cut = inner_uses[leaf][0].cut if inner else earlier_cuts[leaf]
        earlier_rank = fit.bases[leaf].rank if leaf in fit.bases else 0
        uses = inner_uses[leaf], step_query[leaf], final[leaf]
        return cost_model.Work(cut, *uses, spec.steps, copies, earlier_rank, spec.will_materialise)

    return {leaf: work(leaf) for leaf in leaves if leaf not in obstacles}, obstacles


def _choose(
    loop: Loop, programs: Programs, works: dict[int, cost_model.Work], forward: bool = False
) -> policies.Choice:
    """Chooses the schedule and the factored leaves.

    The memory of an unrolled loop depends on which leaves stay dense, so that loop is planned first and then checked.
    """
    spec, fit, budget = loop.spec, loop.fit, loop.memory_budget
    each_step = [*programs.inner, *programs.step_query]
    count = sum(1 for program in each_step for _ in tracing.walk(program.body.jaxpr))
    if any(activity.has_refs(program.body.jaxpr) for program in each_step):  # JAX cannot differentiate those in a scan
        return _best(loop, works, spec.steps)
    if policies.may_unroll(spec.steps, forward, has_own_budget=spec.options.memory_budget is not None):
        unrolled = _best(loop, works, spec.steps)
        dense = [leaf for i, leaf in enumerate(fit.shared) if i not in unrolled.factored]
        activations = sum(footprint.written_bytes(program.body.jaxpr, program.views) for program in each_step)
        step_bytes = activations + tracing.count_bytes(dense)
        if policies.unrolls(spec.steps, count, step_bytes, budget, targets.current_target()):
            return unrolled
    return _best(loop, works, policies.scans(spec.steps, count, works))


def _best(loop: Loop, works: dict[int, cost_model.Work], parts: int) -> policies.Choice:
    options, steps, budget = loop.spec.options, loop.spec.steps, loop.memory_budget
    candidates = policies.schedules(steps, parts, options.has_momentum, policies.factor_bytes(steps, works) <= budget)
    if loop.choose:
        return loop.choose(works, candidates)
    return policies.best(works, cost_model.unit_costs(), candidates, every_leaf=options.method == "factored")


def _describe(work: cost_model.Work, schedule: policies.Schedule, is_factored: bool) -> LeafMethod:
    rows, columns = work.sides[::-1] if work.inner_uses and work.inner_uses[0].flipped else work.sides
    if is_factored and schedule.materialise_every:
        every = schedule.materialise_every
        shape = f"rank {every * work.step_rank} on {rows} x {columns}"
        return LeafMethod("factored", f"{shape}, materialised every {every} steps")
    shape = f"rank {work.earlier_rank + work.steps * work.step_rank} on {rows} x {columns}"
    return LeafMethod("factored", shape) if is_factored else LeafMethod("dense", f"{shape} would be slower")


def _uses_by_leaf(programs: list[low_rank.Program]) -> dict[int, cost_model.Uses]:
    uses = defaultdict(list)
    for use in (use for program in programs for use in program.uses.values()):
        uses[use.leaf].append(use)
    return uses
