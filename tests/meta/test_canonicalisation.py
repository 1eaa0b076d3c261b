"""Convolutions, pooling and fused cells are written anew for speed, with the same gradient."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from dam_jax import meta
from dam_kernels.jaxprs import canonicalisation, tracing
from tests.meta.helpers import KEY, factored_leaves, normal, worst_error

pytestmark = pytest.mark.usefixtures("float64")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator keeps its own convolutions")


def canonicalisation_error(function, *leaves):
    """Of the value and the gradient, after checking that no window is left."""
    staged = tracing.trace(lambda leaves: jnp.sin(function(*leaves)).sum(), list(leaves))
    rewritten = canonicalisation.canonicalised(staged, im2col=True)
    assert not canonicalisation.has_windows(tracing.trace(rewritten, list(leaves)))
    return worst_error(*jax.jit(lambda x: [jax.value_and_grad(f)(x) for f in (rewritten, staged)])(list(leaves)))


AXIS = st.tuples(*(st.integers(1, most) for most in (3, 3, 2, 2)), st.tuples(st.integers(-1, 2), st.integers(0, 2)))


@settings(max_examples=20)
@given(st.lists(AXIS, min_size=1, max_size=2), st.sampled_from([1, 2, 4]), st.randoms(use_true_random=False))
def test_any_convolution_by_im2col(axes, groups, random):
    window, strides, input_dilation, dilation, padding = zip(*axes)
    specs = [tuple(random.sample(range(len(axes) + 2), len(axes) + 2)) for _ in range(3)]
    images = np.moveaxis(normal(2, 4, *(7, 6)[: len(axes)]), range(len(axes) + 2), specs[0])
    kernel = np.moveaxis(normal(8, 4 // groups, *window), range(len(axes) + 2), specs[1])

    def convolve(images, kernel):
        numbers = lax.ConvDimensionNumbers(*specs)
        return lax.conv_general_dilated(images, kernel, strides, padding, input_dilation, dilation, numbers, groups)

    assert canonicalisation_error(convolve, images, kernel) < 1e-12


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from(["SAME", "VALID"]))
def test_max_pooling_sends_the_gradient_to_the_first_of_equal_values(window, stride, padding):
    assume(window > 1 or stride > 1)
    assert (
        canonicalisation_error(lambda x: nn.max_pool(x, (window, 2), (stride, 2), padding), normal(2, 7, 5, 2).round())
        < 1e-12
    )


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("spec", ["tb,abc->tac", "abc,tb->act"])
def test_a_matmul_with_concatenated_weights(spec, axis):
    def product(first, second):
        joined = jnp.concatenate([first, second], axis)
        operands = normal(5, joined.shape[1]), joined
        return jax.jit(lambda *both: jnp.einsum(spec, *both))(*operands[:: 1 if spec[0] == "t" else -1]) + joined.sum()

    assert canonicalisation_error(product, normal(2, 3, 4), normal(2, 3, 4, seed=1)) < 1e-12


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(3, (2, 2), use_bias=False)(x))
        return nn.Conv(2, (2, 2), strides=2)(nn.max_pool(nn.relu(x), (2, 2), (2, 2)))


def linen():
    variables = Pooled().init(KEY, normal(3, 5, 4, 2))
    return variables["params"], lambda p, x: Pooled().apply(variables | {"params": p}, x, mutable=True)[0], (5, 4, 2), 2


def flax_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind the newest JAX
    graph, params = nnx.split(nnx.Conv(2, 3, 3, kernel_dilation=2, padding="CAUSAL", rngs=nnx.Rngs(0)))
    return params, lambda p, x: nnx.merge(graph, p)(x), (6, 2), 1


def equinox():
    return eqx.nn.Conv2d(2, 3, 2, stride=2, padding=1, key=KEY), lambda p, x: jax.vmap(p)(x), (2, 5, 4), 1


def fused_lstm():
    network = nn.RNN(nn.OptimizedLSTMCell(3, param_dtype=float))
    return network.init(KEY, normal(3, 4, 2)), network.apply, (4, 2), 8


@pytest.mark.parametrize(
    "model", [*(pytest.param(each, marks=on_cpu) for each in (linen, flax_nnx, equinox)), fused_lstm]
)
def test_unmodified_layers_are_factored_and_exact(model):
    params, apply, shape, matrices = model()
    params = jax.tree.map(lambda leaf: normal(*leaf.shape), params)
    fast, plain = (
        meta.maml(lambda p, x, key: jnp.sin(apply(p, x) + 0.3).mean(), 0.3, 2, method=method)
        for method in ("factored", "autodiff")
    )
    support, query = normal(2, 2, 3, *shape)
    assert len(factored_leaves(fast, params, support[0], query[0], KEY)) == matrices
    assert worst_error(*(jax.jit(meta.value_and_grad(f))(params, support, query, KEY) for f in (fast, plain))) < 1e-9


@on_cpu
def test_patches_of_a_large_image_are_not_kept():
    def loss(kernel, x, key):
        return jnp.sin(lax.conv(x, kernel, (1, 1), "SAME")).mean()

    def kept(method):
        task_loss, x = meta.maml(loss, 0.1, method=method), np.ones((2, 16, 84, 84))
        pullback = jax.eval_shape(lambda k: jax.vjp(lambda k: task_loss(k, x, x, KEY), k)[1], np.ones((16, 16, 3, 3)))
        return tracing.count_bytes(pullback)

    assert kept("auto") < 1.5 * kept("autodiff")
