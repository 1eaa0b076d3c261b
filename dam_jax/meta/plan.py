"""Decides how a run goes: which leaves are factored, which losses are stacked, and whether it is unrolled."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dam_jax.meta import costs, rates
from dam_jax.meta.fit import Fit
from dam_jax.meta.problem import BoundLoss, Problem
from dam_kernels import factored, tracing

MAX_UNROLLED_STEPS = 4  # longer loops run in a scan, which bounds compile time

# The default memory budget is the larger of these.
_LEAST_BUDGET = 256 * 2**20
_BUDGET_IN_WEIGHTS = 4

# Where each loss has dense leaves of its own, stacking the losses copies those, so they must be a small share.
_MAX_STACKED_DENSE_SHARE = 0.25


class Way(NamedTuple):
    name: str  # "factored" or "dense"
    reason: str


class Plan(NamedTuple):
    ways: list[Way]  # one per stepped leaf
    cuts: dict[int, factored.Cut]  # of the factored ones
    inner: factored.Losses | None  # for a step that keeps their gradients apart
    summed: factored.Losses | None  # for a step on their sum
    summed_steps: int  # how many steps, from the first, are on the sum
    watched: factored.Losses | None
    final: factored.Losses | None
    unroll: bool
    memory_budget: int


def memory_budget(problem: Problem, fit: Fit) -> int:
    given = problem.options.memory_budget
    return max(_LEAST_BUDGET, _BUDGET_IN_WEIGHTS * tracing.count_bytes(fit.shared)) if given is None else given


def make(problem: Problem, fit: Fit) -> Plan:
    def traced(losses: Sequence[BoundLoss], state: Any, batch: Any = None) -> list[factored.Program]:
        return [factored.trace(loss, fit.shared, state, fit.count, batch, patches=True) for loss in losses]

    stepping = problem.steps > 0
    inner = traced(problem.inner, fit.state, jax.tree.map(lambda leaf: leaf[0], problem.batches)) if stepping else []
    _, (later_state, _) = inner[0].staged.types if stepping else (None, (fit.state, None))
    watched = traced([problem.watched] if problem.watched and stepping else [], later_state)
    final = traced(problem.final, later_state)
    unroll = problem.steps <= MAX_UNROLLED_STEPS
    ways, cuts = _choose(problem, fit, inner, watched, final, unroll)

    sizes = [leaf.size for leaf in fit.shared]
    mostly_factored = sum(size for i, size in enumerate(sizes) if i not in cuts) <= _MAX_STACKED_DENSE_SHARE * sum(
        sizes
    )

    def grouped(programs: list[factored.Program], stack: bool) -> factored.Losses | None:
        return (factored.together(programs) if stack else factored.Losses(programs)) if programs else None

    # Only the last step needs the gradients apart, for DAML's `old`. Past a scan, that step is compiled a second time.
    sums = len(inner) > 1 and problem.options.is_additive and (unroll or not mostly_factored)
    summed_steps = problem.steps - 1 if sums else 0
    apart = grouped(inner, mostly_factored)
    summed = apart if mostly_factored or not summed_steps else grouped(inner, True)
    queries = grouped(watched, False), grouped(final, mostly_factored)
    return Plan(ways, cuts, apart, summed, summed_steps, *queries, unroll, memory_budget(problem, fit))


def _choose(
    problem: Problem,
    fit: Fit,
    inner: list[factored.Program],
    watched: list[factored.Program],
    final: list[factored.Program],
    unroll: bool,
) -> tuple[list[Way], dict[int, factored.Cut]]:
    """Factors the leaves that can be, and under `auto` only where it pays."""
    options = problem.options
    if options.inner_optimizer is not None:
        return [Way("dense", "an inner optimiser needs the whole gradient")] * len(fit.weights), {}
    earlier_cuts = {i: basis.cut for i, basis in fit.bases.items()}
    obstacles = factored.obstacles(inner, [*watched, *final], earlier_cuts)
    first_rates = rates.at_step(options.inner_lr, fit.layout, fit.count) if inner else [0] * len(fit.weights)
    stepping, watching, reading = map(_uses_by_leaf, (inner, watched, final))
    # Additive steps write each weight once, but the last, which keeps the losses apart.
    copies = len(inner) + (problem.steps - 1) * (1 if options.is_additive else len(inner)) if inner else 0

    ways, cuts = [], {}
    for leaf, rate in enumerate(first_rates):
        if leaf in obstacles:
            ways.append(Way("dense", obstacles[leaf]))
        elif not inner and leaf not in fit.bases:
            ways.append(Way("dense", "there are no inner steps"))
        elif jnp.ndim(rate):
            ways.append(Way("dense", "has a per-element rate"))
        else:
            cut = stepping[leaf][0].cut if inner else earlier_cuts[leaf]
            earlier_rank = fit.bases[leaf].rank if leaf in fit.bases else 0
            uses = stepping[leaf], watching[leaf], reading[leaf]
            work = costs.Work(cut, *uses, problem.steps, copies, earlier_rank, unroll, problem.will_fold)
            rows, columns = work.sides[::-1] if inner and stepping[leaf][0].flipped else work.sides
            shape = f"rank {work.rank} on {rows} x {columns}"
            if options.method == "factored" or costs.factoring_pays(work):
                ways.append(Way("factored", shape))
                cuts[leaf] = cut
            else:
                ways.append(Way("dense", f"{shape} does not pay"))
    return ways, cuts


def _uses_by_leaf(programs: list[factored.Program]) -> dict[int, costs.Uses]:
    uses = defaultdict(list)
    for use in (use for program in programs for use in program.uses.values()):
        uses[use.leaf].append(use)
    return uses
