import jax
import numpy as np
import optax

from dam_jax.data.text.words import Edit
from dam_jax.style import Settings
from dam_jax.style.baselines import paper
from dam_jax.tools import bench


def test_in_stage_one_the_discriminator_learns_without_moving_the_model():
    work = bench.workload("t5-tiny", Settings(tasks=1), tokens=4)
    params, support, _, key, critic = work.arguments
    batch = jax.tree.map(lambda leaf: leaf[0], support)
    joint, copying = (jax.jit(jax.grad(f, (0, 3)))(params, batch, key, critic) for f in work.losses[:2])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), joint[0], copying[0])
    assert optax.tree.norm(joint[1]) > 0 == optax.tree.norm(copying[1])


def test_what_the_tokenizer_drops_is_no_edit():
    assert paper.differences(["a", "🍲", "was", "good"], ["a", "was", "bad"]) == [Edit(3, 4, "bad")]
