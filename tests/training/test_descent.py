import jax.numpy as jnp
import pytest

from dam_jax.training import descent


def test_adams_rate_rises_stays_and_falls_to_a_fifth():
    """Under a constant gradient, each of Adam's steps is as long as its rate."""
    adam, lengths = descent.adam(1.0, warmup_steps=1, clip_norm=1.0, decay_step=3).transformation, []
    state = adam.init(jnp.zeros(()))
    for _ in range(5):
        update, state = adam.update(jnp.ones(()), state)
        lengths.append(-float(update))
    assert lengths == pytest.approx([0.5, 1, 1, 0.2, 0.2], rel=1e-3)
