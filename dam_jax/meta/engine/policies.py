"""The planner's heuristics: when to factor, unroll, materialise, rematerialise, hoist and stack.

Each is a function of plain numbers, and its docstring gives the reason.
"""

from typing import NamedTuple

from dam_jax.meta.engine import cost_model
from dam_jax.meta.engine.targets import Target

_MAX_UNROLLED_STEPS = 8

# Compile time grows with the number of jaxpr equations. A small loss with few steps is always unrolled.
_MAX_EQUATIONS, _FEW_STEPS = 600, 4
# On a CPU, a larger loop is unrolled only if a scan would copy at least this much in each step.
_MIN_BYTES_TO_UNROLL = 32 * 2**20
# The next three are keyed by `Target.is_cpu`. A scan's copies cost far more on an accelerator.
_MAX_UNROLLED_EQUATIONS = {True: 10_000, False: 40_000}  # SmolLM2's 30 layers have about 4,000
_REROLLED_FLOP_A_BYTE = {True: 150, False: 4000}
_BUDGET_IN_WEIGHTS = {True: 24, False: 8}  # a CPU gains little by holding many tasks at once
_MIN_REROLLED_EQUATIONS = 4000
_MAX_ALWAYS_GUARDED = 40  # factored matrices
_MAX_SCANS = 4
_MIN_ELEMENTS_TO_SPLIT = 2**19  # in one task's factors; below it, empty slots cost almost nothing
_MAPPED_SHARE_OF_BUDGET, _MAPPED_ON_A_CPU = 4, 64 * 2**20
_MATERIALISE_PERIODS = range(2, 65)
_BUDGETS_IN_MEMORY = 16
_MAX_STACKED_DENSE_SHARE = 0.25


class Schedule(NamedTuple):
    parts: int  # how many times the step is compiled; one part for each step means unrolled
    materialise_every: int | None = None  # steps

    def is_unrolled(self, steps: int) -> bool:
        return self.parts >= steps


class Choice(NamedTuple):
    schedule: Schedule
    factored: frozenset[int]  # leaves


def default_budget(weight_bytes: int, target: Target) -> int:
    """A fraction of the device's memory, or a multiple of the weights' size if that is larger.

    Activations grow with the weights, hence the multiple. The result never exceeds the memory of one microbatch.
    """
    wanted = max(target.memory // _BUDGETS_IN_MEMORY, _BUDGET_IN_WEIGHTS[target.is_cpu] * weight_bytes)
    return min(wanted, target.pass_bytes)


def may_unroll(steps: int, forward_hvp: bool, has_own_budget: bool) -> bool:
    """A loop that rematerialises its steps, or that was given a `memory_budget`, stays a scan.

    If it were unrolled, XLA would rematerialise several steps at once, and need up to twice the memory.
    """
    return steps <= _MAX_UNROLLED_STEPS and not (forward_hvp or has_own_budget)


def unrolls(steps: int, equations: int, step_bytes: int, budget: int, target: Target) -> bool:
    """Whether to unroll the steps, which avoids copying residuals and multiplying by factors that are still empty.

    But an unrolled loop keeps all its activations, and compiles for longer. On a CPU only large steps are worth that.
    """
    if steps <= 1 or (steps <= _FEW_STEPS and steps * equations <= _MAX_EQUATIONS):
        return True
    repays = not target.is_cpu or step_bytes >= _MIN_BYTES_TO_UNROLL
    is_affordable = steps <= _MAX_UNROLLED_STEPS and steps * equations <= _MAX_UNROLLED_EQUATIONS[target.is_cpu]
    return is_affordable and repays and steps * step_bytes <= budget


def rerolls(equations: int, flop: int, input_bytes: int, target: Target) -> bool:
    """Whether to roll checkpointed layers into a scan, which is compiled once but copies each layer's inputs.

    On a CPU that is worthwhile from about 400 tokens. An accelerator needs many more to hide the copies. A short
    program compiles quickly without it.
    """
    return equations >= _MIN_REROLLED_EQUATIONS and flop >= input_bytes * _REROLLED_FLOP_A_BYTE[target.is_cpu]


def scans(steps: int, equations: int, works: dict[int, cost_model.Work]) -> int:
    """How many scans to split the steps into. Each reserves only its own steps' factors, so fewer slots are empty."""
    affordable = max(1, _MAX_EQUATIONS // max(equations, 1))
    elements = steps * sum(work.layers * work.factor_elements for work in works.values())
    return max(1, min(affordable, _MAX_SCANS, steps // 2)) if elements >= _MIN_ELEMENTS_TO_SPLIT else 1


def falls_back_to_scan(steps: int) -> bool:
    """Whether to fall back to a scan. The reference implementation is unrolled, so many steps would compile slowly."""
    return steps > _FEW_STEPS


def compiled_parts(schedule: Schedule, steps: int, has_factors: bool) -> int:
    """How many times to compile the step. Without factors there are no empty slots, so one scan is enough."""
    return schedule.parts if has_factors or schedule.is_unrolled(steps) else 1


def stacks_losses(dense_size: int, whole_size: int) -> bool:
    """Whether to run two losses as one batch, which reads each shared matrix once but copies the dense leaves."""
    return dense_size <= _MAX_STACKED_DENSE_SHARE * whole_size


def summed_steps(steps: int, is_additive: bool, schedule: Schedule, are_stacked: bool) -> int:
    """How many steps descend the sum of two losses. Only the last needs separate gradients, for DAML's `old`.

    After a scan, that last step would be compiled again, which is not worthwhile if the losses are stacked anyway.
    """
    pays = schedule.is_unrolled(steps) or not are_stacked
    return steps - 1 if is_additive and pays and not schedule.materialise_every else 0


def dense_copies(steps: int, losses: int, is_additive: bool) -> int:
    """How often dense updates write a matrix: once per summed step, else once per loss. A scan sums no steps."""
    summed = max(steps - 1, 0) * (is_additive and steps <= _MAX_UNROLLED_STEPS)
    return summed + (steps - summed) * losses


def guards_cancellation(matrices: int, reads_only_tokens: bool) -> bool:
    """Whether to guard the factors against cancellation, which slows a deep network's step by a sixth.

    It slows compilation by more, so it is left out for deep models that read only tokens. Their input rows are either
    equal, and then round identically, or far apart. On pretrained models, `experiments.speed.precision` measures
    cancellation well below the guard's threshold.
    """
    return matrices <= _MAX_ALWAYS_GUARDED or not reads_only_tokens


def keeps_to_factors(is_asked_for: bool, factored_size: int, matrices_size: int) -> bool:
    """Any factored leaf rules out forward-over-reverse HVPs, so require that half of the weights are factored."""
    return is_asked_for or 2 * factored_size >= matrices_size


def rematerialises(steps: int, step_bytes: int, budget: int) -> bool:
    """Rematerialise only past the budget: a step costs 9 forward passes of arithmetic if stored, and 11 if not."""
    return steps * step_bytes > budget


def hoists(steps: int, kept_bytes: int, table_bytes: int | None, budget: int) -> bool:
    """Whether to hoist per-step work out of the loop. Its residuals for all steps must fit half of the budget.

    If the work is only embedding look-ups, hoisting just saves one table-sized gradient per step, so the residuals must
    also be smaller than the tables.
    """
    return 2 * steps * kept_bytes <= budget and (table_bytes is None or steps * kept_bytes <= table_bytes)


def hoists_under_checkpoint(steps: int, result_bytes: int, table_bytes: int | None, budget: int) -> bool:
    """Whether to hoist under a checkpoint, if only the results fit. That still keeps the work out of the HVP."""
    return table_bytes is None and hoists(steps, result_bytes, None, budget)


def maps_steps(steps: int, written_bytes: int, budget: int, target: Target) -> bool:
    """Whether to `vmap` hoisted work over steps: larger matmuls and one write of each gradient, but more memory."""
    return steps * written_bytes <= min(
        budget // _MAPPED_SHARE_OF_BUDGET, _MAPPED_ON_A_CPU if target.is_cpu else budget
    )


def factor_bytes(steps: int, works: dict[int, cost_model.Work]) -> int:
    """The bytes of all steps' factors and their cotangents, in float32."""
    return 2 * 4 * steps * sum(work.layers * work.factor_elements for work in works.values())


def schedules(steps: int, parts: int, has_momentum: bool, factors_fit: bool) -> list[Schedule]:
    """The candidate schedules. Periods that divide `steps` come first, since leftover steps are compiled again.

    A materialised momentum buffer is a second matrix to read at every step. So with momentum, the factors are
    materialised only if they do not fit the budget.
    """
    may_materialise = parts < steps and not (has_momentum and factors_fit)
    lengths = [n for n in _MATERIALISE_PERIODS if may_materialise and 2 * n <= steps]
    even = [n for n in lengths if steps % n == 0 or (steps > _MATERIALISE_PERIODS[-1] and n.bit_count() == 1)]
    materialising = [
        Schedule(1, n) for n in sorted(even if factors_fit else even or lengths, key=lambda n: steps % n > 0)
    ]
    return [Schedule(parts), *materialising] if factors_fit or not materialising else materialising


def saving(work: cost_model.Work, costs: cost_model.UnitCosts, schedule: Schedule) -> float:
    """The cost saved by factoring a leaf. It is negative if dense updates are cheaper."""
    if schedule.materialise_every is None:
        cost = cost_model.kept_as_factors(work, costs, schedule.parts)
    else:
        cost = cost_model.materialised_every(work, costs, schedule.materialise_every)
    return work.layers * (cost_model.dense(work, costs) - cost)


def saves_little(saved: float, steps: int, loss_flop: int) -> bool:
    """Whether the saving is under a tenth of the steps' cost, at nine forward passes each.

    That is within the cost model's error, and dense steps are faster to trace.
    """
    return 10 * saved < 9 * steps * loss_flop / 2


def best(
    works: dict[int, cost_model.Work], costs: cost_model.UnitCosts, candidates: list[Schedule], every_leaf: bool
) -> Choice:
    """The schedule that saves most, with the leaves that gain by it, or with `every_leaf`."""

    def savings(schedule: Schedule) -> dict[int, float]:
        found = {leaf: saving(work, costs, schedule) for leaf, work in works.items()}
        return {leaf: amount for leaf, amount in found.items() if every_leaf or amount > 0}

    schedule = max(candidates, key=lambda schedule: sum(savings(schedule).values()))
    return Choice(schedule, frozenset(savings(schedule)))
