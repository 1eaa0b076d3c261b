"""What the guards do not know, they do not trust. `.ci/run` also runs this file under JAX's upgrade flags."""

import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dam_jax import meta
from dam_kernels.jaxprs import mapping, primitives, symmetry
from tests.meta.helpers import KEY, by_hand, clip_gradient, normal, worst_error

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.falls_back]

# An identity whose backward pass is not linear, as a new JAX might stage a custom rule.
newcomer = Primitive("newcomer")
newcomer.def_impl(lambda x: x)
newcomer.def_abstract_eval(lambda x: x)
ad.deflinear2(newcomer, lambda cotangent, _: [jnp.tanh(3 * cotangent)])
batching.defvectorized(newcomer)
mlir.register_lowering(newcomer, lambda context, x: [x])


def test_an_unknown_primitive_fails_every_guard():
    jaxpr = jax.make_jaxpr(jax.jit(newcomer.bind))(1.0).jaxpr
    assert mapping.has_backward_rule(jaxpr) and not mapping.is_a_loop_under_vmap(jaxpr, [True])
    assert symmetry.obstacle(jaxpr) and None in mapping.signatures(jaxpr, 0)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
@pytest.mark.parametrize("rule", [clip_gradient, newcomer.bind])
def test_a_backward_rule_on_a_shared_value_sees_each_task_and_step(rule, wrap):
    def loss(w, x, key, scale):
        return wrap(lambda w: jnp.sin(x @ w * rule(scale @ scale)).sum())(w)

    def plain(w, support, query, key, scale):
        return by_hand([lambda *arguments: loss(*arguments, scale)], 2)(w, support, query, key)

    w, support, query, scale = normal(4, 4), normal(3, 5, 4), normal(3, 5, 4, seed=1), normal(4)
    _, ours = jax.jit(meta.value_and_grad(meta.maml(loss, 0.2, 2), (0, 4)))(w, support, query, KEY, scale)
    each = [jax.grad(lambda *task: plain(*task) / 3, (0, 4))(w, *task, KEY, scale) for task in zip(support, query)]
    assert worst_error(ours, jax.tree.map(lambda *terms: sum(terms), *each)) < 1e-9


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_sum_over_a_mapped_axis_is_refused_wherever_it_lies(wrap):
    task_loss = meta.maml(lambda w, x, key: wrap(lambda w: jax.lax.pmean((x @ w).sum() ** 2, "rows"))(w), 0.1)
    with pytest.raises(ValueError, match="psum or pmean"):
        jax.vmap(task_loss, (None, 0, 0, None), axis_name="rows")(normal(4), normal(2, 4), normal(2, 4), KEY)


@pytest.mark.skipif(jax.config.jax_custom_vjp3, reason="the upgrade flags are meant to bring unknown ones")
def test_ordinary_networks_have_only_known_primitives():
    def network(w, x):
        h = jax.nn.softmax(jax.nn.gelu(x @ w)) * jax.random.bernoulli(KEY, 0.5, x.shape)
        return jax.nn.logsumexp(jnp.sort(jax.nn.relu(h)).cumsum(-1)) + jnp.linalg.slogdet(w)[1]

    assert all(map(primitives.is_known, jax.make_jaxpr(network)(normal(4, 4), normal(3, 4)).eqns))


def untraceable(w, x, key):
    return (x @ w).sum() ** 2 if w[0] > 0 else w.sum()


def test_a_lost_fast_path_warns_once_or_raises():
    gradient, task = jax.grad(meta.maml(untraceable, 0.1)), (abs(normal(4)), normal(3, 4), normal(3, 4), KEY)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("default", meta.FallbackWarning)
        gradient(*task), gradient(*task)
    assert [each.category for each in heard] == [meta.FallbackWarning]
    with warnings.catch_warnings(), pytest.raises(meta.FallbackWarning, match="the fast path cannot be traced"):
        warnings.simplefilter("error", meta.FallbackWarning)
        gradient(*task)


def test_a_mistake_in_the_loss_is_raised_without_a_warning():
    with warnings.catch_warnings(), pytest.raises(KeyError):
        warnings.simplefilter("error", meta.FallbackWarning)
        meta.maml(lambda p, x, key: p["missing"], 0.1)({"w": 1.0}, None, None, KEY)


def test_only_one_package_reads_primitives():
    sources = [path for folder in ("dam_jax", "kernels") for path in (ROOT / folder).rglob("*.py")]
    readers = {path.parent.name for path in sources if re.search(r"\.primitive\b|eqn\.params", path.read_text("utf-8"))}
    assert readers == {"jaxprs"}
