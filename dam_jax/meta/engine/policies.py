"""When to factor, unroll, fold, recompute and stack. Each rule is a function of plain numbers, with its reason."""

from typing import NamedTuple

from dam_jax.meta.engine import cost_model
from dam_jax.meta.engine.targets import Target

_MAX_UNROLLED_STEPS = 8

# Compile time follows the equations compiled. A small loss is unrolled for a few steps whatever its arrays' sizes.
_MAX_EQUATIONS, _FEW_STEPS = 600, 4
# Past that, only where the copies that a scan makes of so many bytes a step would be felt.
_MIN_BYTES_TO_UNROLL = 32 * 2**20
# These three are for a CPU, and for any other device, where a scan's copies cost far more.
_MAX_UNROLLED_EQUATIONS = {True: 10_000, False: 40_000}  # SmolLM2's 30 layers have about 4,000
_REROLLED_FLOP_A_BYTE = {True: 150, False: 4000}
_BUDGET_IN_WEIGHTS = {True: 24, False: 8}  # a CPU gains little by holding many tasks at once
_MIN_REROLLED_EQUATIONS = 4000
_MAX_ALWAYS_GUARDED = 40  # matrices
_MAX_SCANS = 4
_MIN_ELEMENTS_TO_SPLIT = 2**19  # of one task's factors; with fewer, a scan's empty blocks cost next to nothing
_MAPPED_SHARE_OF_BUDGET, _MAPPED_ON_A_CPU = 4, 64 * 2**20
_MATERIALISE_PERIODS = range(2, 65)
_BUDGETS_IN_MEMORY = 16
_MAX_STACKED_DENSE_SHARE = 0.25


class Schedule(NamedTuple):
    parts: int  # how many times the step is compiled; with one for each step, the loop is unrolled
    materialise_every: int | None = None  # steps

    def is_unrolled(self, steps: int) -> bool:
        return self.parts >= steps


class Choice(NamedTuple):
    schedule: Schedule
    factored: frozenset[int]  # leaves


def default_budget(weight_bytes: int, target: Target) -> int:
    """A share of the device's memory, or if that is more a multiple of all the weights, which activations follow.

    It is never more than a whole pass may take.
    """
    wanted = max(target.memory // _BUDGETS_IN_MEMORY, _BUDGET_IN_WEIGHTS[target.is_cpu] * weight_bytes)
    return min(wanted, target.pass_bytes)


def may_unroll(steps: int, forward_hvp: bool, has_own_budget: bool) -> bool:
    """Unrolled, a compiler starts to recompute several steps at once, and so needs up to twice the memory.

    So a loop that is meant to recompute, or was given a budget, stays a scan.
    """
    return steps <= _MAX_UNROLLED_STEPS and not (forward_hvp or has_own_budget)


def unrolls(steps: int, equations: int, step_bytes: int, budget: int, target: Target) -> bool:
    """An unrolled loop copies no saved value, and multiplies by no factors that are still empty.

    But it keeps all that its steps compute, and takes longer to compile, which on a CPU only a large step repays.
    """
    if steps <= 1 or (steps <= _FEW_STEPS and steps * equations <= _MAX_EQUATIONS):
        return True
    repays = not target.is_cpu or step_bytes >= _MIN_BYTES_TO_UNROLL
    is_affordable = steps <= _MAX_UNROLLED_STEPS and steps * equations <= _MAX_UNROLLED_EQUATIONS[target.is_cpu]
    return is_affordable and repays and steps * step_bytes <= budget


def rerolls(equations: int, flop: int, input_bytes: int, target: Target) -> bool:
    """Whether checkpointed layers go into a scan, which copies their inputs in each pass and is compiled once.

    On a CPU that pays from about 400 tokens on. An accelerator needs many more to hide a copy. A short program
    compiles quickly as it is.
    """
    return equations >= _MIN_REROLLED_EQUATIONS and flop >= input_bytes * _REROLLED_FLOP_A_BYTE[target.is_cpu]


def scans(steps: int, equations: int, works: dict[int, cost_model.Work]) -> int:
    """Several scans, each with room for only its own steps, spare most of the work on blocks that are still empty."""
    affordable = max(1, _MAX_EQUATIONS // max(equations, 1))
    elements = steps * sum(work.layers * work.factor_elements for work in works.values())
    return max(1, min(affordable, _MAX_SCANS, steps // 2)) if elements >= _MIN_ELEMENTS_TO_SPLIT else 1


def falls_back_to_scan(steps: int) -> bool:
    """The definition is unrolled, which only a few steps can afford to compile."""
    return steps > _FEW_STEPS


def compiled_parts(schedule: Schedule, steps: int, has_factors: bool) -> int:
    """Without factors there are no empty blocks, which are all that a second scan saves."""
    return schedule.parts if has_factors or schedule.is_unrolled(steps) else 1


def stacks_losses(dense_size: int, whole_size: int) -> bool:
    """Stacked, two losses read each shared matrix once. But their dense leaves are copied, so those must be few."""
    return dense_size <= _MAX_STACKED_DENSE_SHARE * whole_size


def summed_steps(steps: int, is_additive: bool, schedule: Schedule, are_stacked: bool) -> int:
    """How many steps descend the sum of two losses. Only the last needs their gradients apart, for DAML's `old`.

    After a scan that step would be compiled again, which does not pay if the losses are stacked anyway.
    """
    pays = schedule.is_unrolled(steps) or not are_stacked
    return steps - 1 if is_additive and pays and not schedule.materialise_every else 0


def dense_copies(steps: int, losses: int, is_additive: bool) -> int:
    """How often dense steps write a matrix: once for a step on a sum, and else once a loss. A scan sums no step."""
    summed = max(steps - 1, 0) * (is_additive and steps <= _MAX_UNROLLED_STEPS)
    return summed + (steps - summed) * losses


def guards_cancellation(matrices: int, reads_only_tokens: bool) -> bool:
    """Guarding factors against cancellation slows a deep network's step by a sixth, and its compilation by more.

    So it is left out for a deep model of tokens. Its rows are either equal, and then round alike, or far apart: on
    pretrained ones, `experiments.speed.precision` finds a small part of the cancellation at which the guard would act.
    """
    return matrices <= _MAX_ALWAYS_GUARDED or not reads_only_tokens


def keeps_to_factors(is_asked_for: bool, factored_size: int, matrices_size: int) -> bool:
    """Factors rule out the Hessian's product in forward mode. A few small matrices must not deny that to the rest."""
    return is_asked_for or 2 * factored_size >= matrices_size


def rematerialises(steps: int, step_bytes: int, budget: int) -> bool:
    """A step whose arrays are kept costs nine forward passes of arithmetic, and one that is recomputed eleven."""
    return steps * step_bytes > budget


def hoists(steps: int, kept_bytes: int, table_bytes: int | None, budget: int) -> bool:
    """Work that is done before the loop keeps what its backward pass needs for all steps, within half of the budget.

    If it only looks rows up in tables, all that it can save is a gradient of their size at each step.
    """
    return 2 * steps * kept_bytes <= budget and (table_bytes is None or steps * kept_bytes <= table_bytes)


def hoists_under_checkpoint(steps: int, result_bytes: int, table_bytes: int | None, budget: int) -> bool:
    """If only its results fit, such work still stays out of the second derivative. Mere look-ups gain nothing by it."""
    return table_bytes is None and hoists(steps, result_bytes, None, budget)


def maps_steps(steps: int, written_bytes: int, budget: int, target: Target) -> bool:
    """All steps at once make larger products, and write a shared weight's gradient once. But they need more room."""
    return steps * written_bytes <= min(
        budget // _MAPPED_SHARE_OF_BUDGET, _MAPPED_ON_A_CPU if target.is_cpu else budget
    )


def factor_bytes(steps: int, works: dict[int, cost_model.Work]) -> int:
    """Of all steps' factors and their cotangents, in float32."""
    return 2 * 4 * steps * sum(work.layers * work.factor_elements for work in works.values())


def schedules(steps: int, parts: int, has_momentum: bool, factors_fit: bool) -> list[Schedule]:
    """Steps that are left over after the last fold are compiled again, so lengths that leave none come first.

    A folded velocity is a second matrix to read at every step, so with momentum only the budget is a reason to fold.
    """
    may_materialise = parts < steps and not (has_momentum and factors_fit)
    lengths = [n for n in _MATERIALISE_PERIODS if may_materialise and 2 * n <= steps]
    even = [n for n in lengths if steps % n == 0 or (steps > _MATERIALISE_PERIODS[-1] and n.bit_count() == 1)]
    materialising = [
        Schedule(1, n) for n in sorted(even if factors_fit else even or lengths, key=lambda n: steps % n > 0)
    ]
    return [Schedule(parts), *materialising] if factors_fit or not materialising else materialising


def saving(work: cost_model.Work, costs: cost_model.UnitCosts, schedule: Schedule) -> float:
    """What factoring a leaf saves, or if negative, loses."""
    if schedule.materialise_every is None:
        cost = cost_model.kept_as_factors(work, costs, schedule.parts)
    else:
        cost = cost_model.materialised_every(work, costs, schedule.materialise_every)
    return work.layers * (cost_model.dense(work, costs) - cost)


def saves_little(saved: float, steps: int, loss_flop: int) -> bool:
    """Under a tenth of the nine passes of each step. That is within the model's error, and dense steps trace faster."""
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
