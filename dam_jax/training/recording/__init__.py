"""Exact gradients through a whole training run: REPLAY (Engstrom et al. 2025) and MAGIC (Ilyas and Engstrom 2025).

A run is a sequence of states s[k+1] = step(s[k], inputs[k]), each holding the trained weights and the optimiser state.
The backward sweep starts from a query loss's gradient in the last state, and applies each step's VJP from last to
first. Each VJP also gives the gradient in that step's inputs. The public API calls a query loss a `measure`.

- `step` compiles one step of training, its VJP and its JVP.
- `trajectory` trains, and replays any state from a checkpoint. `stores` hold those, on the Revolve `schedule`.
- `query_losses` evaluates and differentiates the query losses.
- `sweeps` differentiates the run in reverse or forward mode, and saves its progress.
- `verification` compares the scores with retraining.
- `run` and `attribution` are what users call.
"""

from dam_jax.training.recording.attribution import Attribution, attribute
from dam_jax.training.recording.run import Run, record
from dam_jax.training.recording.verification import Verification

__all__ = ["Attribution", "Run", "Verification", "attribute", "record"]
