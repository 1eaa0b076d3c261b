import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from dam_kernels.jaxprs import equations, tracing
from dam_kernels.jaxprs.shared_product import shared_product
from dam_kernels.low_rank import views
from dam_kernels.scans import lean_scans
from tests.meta.helpers import normal, worst_error

pytestmark = pytest.mark.usefixtures("float64")
SHAPES = st.sampled_from([(24,), (4, 6), (6, 4), (2, 3, 4), (3, 1, 8), (2, 2, 3, 2), (12, 2)])


@given(SHAPES, st.lists(SHAPES, max_size=3), st.randoms(use_true_random=False))
def test_a_view_says_where_each_element_lies(start, shapes, random):
    array, view = np.arange(24).reshape(start), views.whole(start)
    for shape in shapes:
        order = random.sample(range(array.ndim), array.ndim)
        moved = views.reshape(tuple(view[axis] for axis in order), shape)
        if moved is not None:
            array, view = array.transpose(order).reshape(shape), moved
    sizes, strides = zip(*(piece for axis in view for piece in axis))
    assert tuple(map(views.size, view)) == array.shape
    np.testing.assert_array_equal(np.indices(sizes).reshape(len(sizes), -1).T @ strides, array.ravel())


def test_an_unknown_parameter_makes_an_equation_opaque():
    (eqn,) = jax.make_jaxpr(jnp.dot)(np.ones((2, 2)), np.ones((2, 2))).eqns
    assert isinstance(equations.meaning(eqn), equations.Matmul)
    assert isinstance(equations.meaning(eqn.replace(params=eqn.params | {"scale": 2})), equations.Opaque)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("mapped", [(1, None), (None, 1), (1, 1)])
def test_shared_product_is_a_matmul_to_second_order(axis, mapped):
    def derivatives(product):
        def loss(*operands):
            return jnp.sin(jax.vmap(product, mapped)(*operands)).sum()

        def squared_gradient(*operands):
            return sum((grad**2).sum() for grad in jax.grad(loss, (0, 1))(*operands))

        rows, matrix = normal(2, 3, 4), normal(4, 3, 4) if mapped[1] else normal(4, 4)
        return jax.jit(jax.value_and_grad(squared_gradient, (0, 1)))(rows, matrix)

    ours = derivatives(lambda x, w: shared_product(x, w, axis, None, x.dtype))
    assert worst_error(ours, derivatives(lambda x, w: x @ (w.T if axis else w))) < 1e-12


@pytest.mark.parametrize("stacked", [0, 1])
def test_bfloat16_operands_are_summed_in_float32_at_a_real_size(stacked):
    rows, matrix = (jnp.ones((2,) * stacked + shape, "bfloat16") for shape in ((128, 257), (257, 512)))

    def total(rows, matrix):
        return shared_product(rows, matrix, 0, "highest", "float32", stacked).mean()

    value, (_, grad) = jax.jit(jax.value_and_grad(total, (0, 1)))(rows, matrix)
    assert float(value) == pytest.approx(257, rel=1e-3) and np.all(
        grad == 1 / 512 / (1 + stacked)
    )  # 257 is no bfloat16


def test_shared_product_keeps_the_default_precision_of_its_caller():
    def product(x):
        with jax.default_matmul_precision("highest"):
            return shared_product(x, x, 0, None, x.dtype)

    assert "HIGHEST" in jax.jit(product).lower(np.ones((2, 2), "float32")).as_text()


def test_lean_scans_stack_a_value_once_and_sum_in_place():
    def twice(stack, reverse):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w),) * 2, normal(2, 4), stack, reverse=reverse)[1].sum()

    def program():
        repeated = lax.scan(lambda c, x: (c, (jnp.sin(x),) * 2), 0.0, normal(3))[1]
        return repeated, jax.grad(lambda stack: twice(stack, False) * twice(stack, True))(normal(3, 4, 4))

    lean = lean_scans.lean(tracing.trace(program))
    assert worst_error(lean(), program()) < 1e-12
    before, after = (jax.make_jaxpr(lambda f=f: f())().eqns for f in (program, lean))

    def stack_sums(eqns):
        return sum(eqn.primitive.name == "add_any" and eqn.outvars[0].aval.shape == (3, 4, 4) for eqn in eqns)

    assert (stack_sums(before), stack_sums(after)) == (1, 0)
    assert len(next(eqn for eqn in after if eqn.primitive.name == "scan").outvars) < len(before[0].outvars)
