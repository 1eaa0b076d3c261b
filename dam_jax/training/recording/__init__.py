"""Exact gradients through a whole training run: REPLAY (Engstrom et al. 2025) and MAGIC (Ilyas and Engstrom 2025).

A run is a chain of states, each the trained weights and the optimiser's moments. The backward sweep carries a
measure's gradient in the last state back through one step at a time, and each step gives the gradient in its inputs.

- `step` compiles one step of training, its VJP and its JVP.
- `trajectory` takes the steps, and gives any state again. It keeps checkpoints in `stores`, by the Revolve `schedule`.
- `measures` evaluates and differentiates what is asked about the trained model.
- `sweeps` differentiates the run, in reverse or in forward mode, and saves how far it has come.
- `verification` compares the scores with retraining.
- `run` and `attribution` are what users call.
"""

from dam_jax.training.recording.attribution import Attribution, attribute
from dam_jax.training.recording.run import Run, record
from dam_jax.training.recording.verification import Verification

__all__ = ["Attribution", "Run", "Verification", "attribute", "record"]
