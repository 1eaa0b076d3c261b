"""The checks of test_exactness.py on a tiny T5. A file of its own, so that it runs beside them."""

import jax
import numpy as np
import pytest

from dam_jax import meta
from dam_jax.models import t5
from dam_jax.style.losses import TokenPairs, sequence_loss
from tests.meta.cases import Case
from tests.meta.helpers import KEY, check, normal

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(("steps", "gated"), [(1, True), (3, False)])
@pytest.mark.slow
def test_t5_with_dropout(steps, gated):
    config = t5.T5Config(11, 6, 2, 2, 8, 2, 2, "gelu_new", gated, tied=not gated, position_buckets=8)
    network = t5.T5(config, dropout=0.1 * gated)
    shapes = jax.eval_shape(lambda: t5.init(config, KEY))
    params = jax.tree.map(lambda leaf: normal(*leaf.shape), shapes)
    loss = sequence_loss(network)

    layers = [
        f"{stack}/layers/{name}" for stack in ("encoder", "decoder") for name in ("self_qkv", "self_out", "up", "down")
    ]
    kernels = [*layers, "decoder/layers/cross_q", "decoder/layers/cross_out", "cross_kv", *["head"] * gated]
    factored = {"embedding", "encoder/position_bias", "decoder/position_bias", *(f"{k}/kernel" for k in kernels)}
    support = TokenPairs(np.array([[3, 3, 1], [7, 1, 0]]), np.array([[4, 1], [1, 0]]))
    query = TokenPairs(np.array([[3, 9, 1], [2, 1, 0]]), np.array([[3, 1], [4, 1]]))
    check(lambda method: meta.maml(loss, 0.1, steps, method=method), Case(loss, params, factored, support, query))
