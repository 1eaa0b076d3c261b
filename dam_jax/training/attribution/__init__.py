"""The exact gradient of a trained model's measure in the weight of every row that it trained on.

This is MAGIC (Ilyas and Engstrom 2025), computed as REPLAY computes it (Engstrom et al. 2025). A run is a chain of
states, each the weights and the optimiser's moments. The measure's gradient in the last state is carried back through
one step at a time, and each step also gives its rows' scores.

- `steps` compiles one step and its transpose.
- `schedule` finds the states, which are needed last to first, from a few that are kept. The rest are computed again.
- `shelves` keeps those few on the host or in a folder.
- `sweeps` walks forward and back, and saves how far it has come.
"""

from dam_jax.training.attribution.sweeps import Attribution, attribute

__all__ = ["Attribution", "attribute"]
