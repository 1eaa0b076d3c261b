import jax.numpy as jnp
import pytest
from etils import epath

from dam_jax.runs import checkpoints


@pytest.mark.slow
def test_a_leaf_of_a_whole_gigabyte_is_saved_despite_the_limit_on_bytes_in_flight(tmp_path):
    folder, state = epath.Path(tmp_path), {"large": jnp.zeros((1000, 10**6), jnp.int8), "step": 3}
    checkpoints.save(checkpoints.manager(folder, state), 1, state)
    assert checkpoints.steps_in(folder) == [1]
