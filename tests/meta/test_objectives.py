import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dam_jax import meta
from tests.meta.helpers import KEY, factored_leaves, mlp, mlp_params, normal, other_mlp, worst_error

pytestmark = pytest.mark.usefixtures("float64")
X, Q = normal(4, 5, seed=1), normal(3, 5, seed=2)
EXACT = ["autodiff", "factored", "auto"]


def stepped(params, grads, rate=0.2):
    return jax.tree.map(lambda p, g: p - rate * g, params, grads)


@pytest.mark.parametrize("method", EXACT)
@pytest.mark.parametrize("steps", [2, 6])
def test_daml_follows_its_equations_with_a_batch_and_a_key_per_step(method, steps):
    supports = normal(steps, 4, 5)

    @jax.jit
    def by_hand(new):
        losses = []
        for k in range(steps):
            at = new, supports[k], jax.random.fold_in(KEY, k)
            losses.append([mlp(*at), other_mlp(*at)])
            old = stepped(new, jax.grad(mlp)(*at))
            new = stepped(old, jax.grad(other_mlp)(*at))
        last = jax.random.fold_in(KEY, steps)
        return mlp(old, Q, last) + other_mlp(new, Q, last), jnp.array(losses)

    def with_aux(loss):
        return lambda p, x, key: (loss(p, x, key), {"sum": x.sum()})

    task_loss = meta.daml(with_aux(mlp), with_aux(other_mlp), 0.2, steps, method=method, per_step=True, has_aux=True)
    value, info = jax.jit(task_loss)(mlp_params(), supports, Q, KEY)
    assert worst_error((value, info.inner_losses), by_hand(mlp_params())) < 1e-12
    np.testing.assert_allclose(info.inner_aux[1]["sum"], supports.sum((1, 2)))
    np.testing.assert_allclose(info.query_aux[0]["sum"], Q.sum())


@pytest.mark.parametrize("steps", [0, 2, 6])
@pytest.mark.parametrize("way", [{"inner_lr": 0.2}, {"inner_optimizer": optax.adam(0.1)}], ids=["sgd", "adam"])
def test_adapt_reaches_the_point_that_maml_scores(steps, way):
    adapted = meta.adapt(mlp, mlp_params(), X, KEY, steps=steps, **way)
    value = jax.jit(meta.maml(mlp, steps=steps, query_loss=other_mlp, **way))(mlp_params(), X, Q, KEY)
    assert worst_error(value, other_mlp(adapted, Q, jax.random.fold_in(KEY, steps))) < 1e-10


def test_a_step_keeps_each_leafs_type():
    params = jax.tree.map(np.float32, mlp_params())
    adapted = meta.adapt(mlp, params, np.float32(X), KEY, inner_lr=np.float64(0.1))
    assert {leaf.dtype.name for leaf in adapted.values()} == {"float32"}


def test_extra_arguments_reach_every_loss_unchanged():
    def loss(params, x, key, frozen, mode):
        assert mode == "train"
        return mlp(params, x @ frozen, key)

    value = meta.maml(loss, 0.2)(mlp_params(), X, Q, KEY, 2 * np.eye(5), "train")
    assert worst_error(value, meta.maml(mlp, 0.2)(mlp_params(), 2 * X, 2 * Q, KEY)) < 1e-12


@pytest.mark.parametrize("method", EXACT)
def test_a_mask_is_a_learning_rate_of_zero(method):
    arguments = mlp_params(), X, Q, KEY
    masked = meta.maml(mlp, 0.2, 2, method=method, mask={"w": False, "b": True, "v": True})
    zero = meta.maml(mlp, {"w": 0.0, "b": 0.2, "v": 0.2}, 2, method="autodiff")
    assert worst_error(jax.jit(jax.grad(masked))(*arguments), jax.jit(jax.grad(zero))(*arguments)) < 1e-12
    assert meta.explain(masked, *arguments)["['w']"] == ("dense", "is masked out, so never stepped")


@pytest.mark.parametrize("steps", [2, 5])
def test_adam_inside_gives_no_nan_at_zero_gradients(steps):
    def loss(params, x, key):
        return mlp(params, x * jnp.array([1, 1, 0, 1, 1]), key)  # one row of w never gets a gradient

    def gradient(optimizer, method):
        task_loss = meta.maml(loss, steps=steps, inner_optimizer=optimizer, method=method)
        return jax.jit(jax.grad(task_loss))(mlp_params(), X, Q, KEY)

    expected = gradient(optax.adam(0.05, eps_root=1e-60), "autodiff")
    assert worst_error(gradient(optax.adam(0.05), "auto"), expected) < 1e-7


def test_optax_sgd_keeps_its_derivative_at_zero_gradients():
    arguments = mlp_params() | {"v": np.zeros((6, 3))}, X, Q, KEY
    through_optax = meta.daml(mlp, other_mlp, steps=2, inner_optimizer=optax.sgd(0.2))
    plain = meta.daml(mlp, other_mlp, 0.2, 2)
    assert factored_leaves(through_optax, *arguments) == set()
    assert worst_error(*(jax.jit(jax.grad(f))(*arguments) for f in (through_optax, plain))) < 1e-12


@pytest.mark.parametrize(("tokens", "factored"), [(8, {"w"}), (2048, set())])
def test_auto_chooses_from_the_shapes(tokens, factored):
    task_loss, x = meta.maml(lambda p, x, key: jnp.tanh(x @ p["w"]).sum(), 0.1), np.ones((tokens, 256))
    assert factored_leaves(task_loss, {"w": np.ones((256, 256))}, x, x, KEY) == factored


def test_a_weight_returned_as_aux_is_dense_and_adapted():
    task_loss = meta.maml(lambda p, x, key: (mlp(p, x, key), p["w"]), 0.2, method="factored", has_aux=True)
    assert factored_leaves(task_loss, mlp_params(), X, Q, KEY) == {"v"}
    _, info = task_loss(mlp_params(), X, Q, KEY)
    assert worst_error(info.query_aux, meta.adapt(mlp, mlp_params(), X, KEY, inner_lr=0.2)["w"]) < 1e-12


def test_a_leaf_is_decided_over_the_query_loss_too():
    task_loss = meta.maml(mlp, 0.2, method="factored", query_loss=lambda p, *a: mlp(p, *a) + (p["w"] ** 2).sum())
    assert meta.explain(task_loss, mlp_params(), X, Q, KEY)["['w']"] == ("dense", "is an input of integer_pow")


@pytest.mark.parametrize("method", ["auto", "factored"])
def test_the_program_does_not_grow_with_the_steps(method):
    def size(steps):
        return len(str(jax.make_jaxpr(jax.grad(meta.maml(mlp, 0.1, steps, method=method)))(mlp_params(), X, Q, KEY)))

    assert size(130) < 1.2 * size(10)


def test_past_the_budget_memory_grows_far_slower_than_the_steps():
    params, x = {"w": normal(5, 256), "b": normal(256), "v": normal(256, 3)}, normal(64, 5)

    def memory(steps):
        gradient = jax.jit(jax.grad(meta.maml(mlp, 0.1, steps, memory_budget=2**20)))
        return gradient.lower(params, x, x, KEY).compile().memory_analysis().temp_size_in_bytes

    assert memory(1000) < 2 * memory(10)


def test_a_small_step_survives_bfloat16_only_when_factored():
    def loss(w, x, key):
        return jnp.sin(jnp.dot(x.astype("bfloat16"), w.astype("bfloat16"), preferred_element_type="float32")).mean()

    # Weights that bfloat16 holds exactly, so that every one of them rounds back after the step.
    w, x = jnp.asarray(2 + normal(64, 64) / 4, "bfloat16").astype("float32"), normal(4, 64).astype("float32")

    def change(method):
        return meta.maml(loss, 1e-2, method=method)(w, x, x, KEY) - loss(w, x, KEY)

    expected = -1e-2 * (jax.grad(loss)(w, x, KEY) ** 2).sum()
    assert abs(change("factored") / expected - 1) < 0.05
    assert change("autodiff") == 0


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inner_lr": 0.1, "method": "fast"}, ValueError, "method must be one of"),
        ({"inner_lr": 0.1, "steps": -1}, ValueError, "steps must be"),
        ({}, ValueError, "either inner_lr or inner_optimizer"),
        ({"inner_lr": {"w": 0.1}}, ValueError, "prefix tree"),
        ({"inner_lr": optax.sgd(0.1)}, TypeError, "pass it as inner_optimizer"),
        ({"inner_lr": "0.1"}, TypeError, "inner_lr must give a number"),
        ({"inner_lr": {"w": 0.1, "b": None, "v": 0.1}}, TypeError, r"for params\['b'\]"),
        ({"inner_optimizer": optax.sgd(0.1), "momentum": 0.9}, ValueError, "chain them into inner_optimizer"),
        ({"inner_optimizer": optax.sgd(0.1), "weight_decay": 0.1}, ValueError, "chain them into inner_optimizer"),
        ({"inner_optimizer": optax.sgd(0.1), "clip_norm": 1.0}, ValueError, "chain them into inner_optimizer"),
        ({"inner_lr": 0.1, "momentum": np.ones(2)}, TypeError, "momentum must be one number"),
        ({"inner_lr": 0.1, "clip_norm": 0}, ValueError, "clip_norm must be above 0"),
        ({"inner_lr": 0.1, "memory_budget": -1}, ValueError, "memory_budget"),
        ({"inner_lr": 0.1, "mask": {"w": "frozen", "b": True, "v": True}}, TypeError, "mask must hold booleans"),
        ({"inner_lr": 0.1, "mask": object()}, TypeError, "mask must hold booleans"),
        ({"inner_lr": 0.1, "mask": 0.5}, TypeError, "mask must hold booleans"),
        ({"inner_lr": 0.1, "mask": np.array([True, False])}, TypeError, "mask needs one boolean"),
        ({"inner_lr": np.ones(4)}, ValueError, "does not fit"),
        ({"inner_lr": 0.1, "steps": 3, "per_step": True}, ValueError, "leading axis of steps=3"),
        ({"inner_lr": 0.1, "has_aux": True}, TypeError, "must return .scalar, aux."),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        meta.maml(mlp, **options)(mlp_params(), X, Q, KEY)
