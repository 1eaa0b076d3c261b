"""The fast path of the inner loop: trace, plan, run. Each stage takes a record and returns one.

Plain `grad` of `grad` writes a copy of every weight for each task and step. But a matrix that saw inputs X and got
output cotangents D has the gradient XᵀD, so x(W − a XᵀD) = xW − a (xXᵀ)D. All tasks can share W, and keep only the
low-rank factors X and D. Where that does not pay, what is left to save is the memory of the steps' activations.

1. `trace_losses.trace`, from `Loop` to `Traced`, turns each loss into a jaxpr and finds every use of a stepped leaf.
   It hoists out of the loop all work that no stepped leaf reaches.
2. `plan_steps.plan`, from `Traced` to `Plan`, decides which leaves get low-rank updates, whether Hessian-vector
   products (HVPs) are forward-over-reverse, and whether the steps are unrolled or scanned. Each rule is a function in
   `policies`, and `cost_model` has the costs on the device in `targets`.
3. `run_steps.run`, from `Plan` to `Outcome`, takes the steps within the loop's memory budget.
4. `task_batching.batch`, from `Batch` to `Summed`, differentiates the loops of as many tasks at once as fit. It is
   reached through `meta.value_and_grad`, and wraps the user's task loss, within which the first three run.

All of this happens while JAX traces. docs/reference/fast-path.md gives the equations.
"""

import jax

from dam_jax.meta.engine import plan_steps, run_steps, trace_losses
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.loop_types import Loop, LoopSpec, Outcome, Solved
from dam_kernels.jaxprs import tracing
from dam_kernels.scans import budgeted


def solve(loop: Loop) -> Solved:
    """Runs stages 1 to 3. A trace fixes the type of the loss's state, so a step that changes that type runs alone."""
    spec, fit, records = loop.spec, loop.fit, []
    while True:
        steps = 1 if spec.steps > 1 and _state_changes_type(spec, fit) else spec.steps
        traced = trace_losses.trace(loop._replace(spec=spec.part(0, steps), fit=fit))
        plan = plan_steps.plan(traced)
        fit, record, final = run_steps.run(plan)
        records.append(record)
        if steps == spec.steps:
            return Solved(Outcome(fit, budgeted.concatenate(records), final), plan.methods)
        spec = spec.part(steps, spec.steps)


def _state_changes_type(spec: LoopSpec, fit: Fit) -> bool:
    if not spec.options.has_state:
        return False
    _, (after, _) = tracing.trace(spec.inner[0], fit.shared, fit.state, fit.count, spec.first_batch).types
    return bool(jax.tree.flatten(after) != jax.tree.flatten(tracing.types_of(fit.state)))
