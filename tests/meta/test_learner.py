"""The learner against a loop written by hand with Optax, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from dam_jax import meta
from dam_kernels.scans import budgeted
from tests.meta.cases import CASES
from tests.meta.helpers import KEY, factored_leaves, mlp, mlp_params, normal, other_mlp, worst_error

pytestmark = pytest.mark.usefixtures("float64")
QUERY = normal(3, 5, seed=2)
OPTIONS = {"momentum": 0.7, "weight_decay": 0.1, "clip_norm": 0.9}


def scaled_mlp(params, x, key, gain):
    return mlp(params, gain * x, key)


def optax_chain(inner_lr, momentum=None, weight_decay=0.0, clip_norm=None):
    clip = optax.identity() if clip_norm is None else optax.clip_by_global_norm(clip_norm)
    return optax.chain(clip, optax.add_decayed_weights(weight_decay), optax.sgd(inner_lr, momentum))


def optax_loop(loss, optimizer, params, batches, *extra):
    """The last parameters, and the loss before each step."""

    def step(carry, numbered):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, numbered[1], jax.random.fold_in(KEY, numbered[0]), *extra)
        changes, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, changes), state), value

    (params, _), values = lax.scan(step, (params, optimizer.init(params)), (np.arange(len(batches)), batches))
    return params, values


def compare(names, steps, method, forward=False, **more):
    """In the parameters, the data, the extra argument, each step's rate and each of the named options."""

    def ours(params, batches, gain, rates, options):
        learner = meta.learner(scaled_mlp, lambda step: rates[step], method=method, **options, **more)
        fit, info = learner.run(learner.init(params), batches, KEY, gain)
        return learner.evaluate(fit, QUERY, KEY, gain) + info.inner_losses.mean() + learner.params(fit)["w"].mean()

    def theirs(params, batches, gain, rates, options):
        params, values = optax_loop(scaled_mlp, optax_chain(lambda step: rates[step], **options), params, batches, gain)
        return scaled_mlp(params, QUERY, jax.random.fold_in(KEY, steps), gain) + values.mean() + params["w"].mean()

    def derivative(function):
        if forward:
            return jax.jit(lambda *point: jax.jvp(function, point, point))(*arguments)
        return jax.jit(jax.value_and_grad(function, range(5)))(*arguments)

    arguments = mlp_params(), normal(steps, 4, 5), 1.3, 0.3 + normal(steps) / 9, {name: OPTIONS[name] for name in names}
    assert factored_leaves(ours, *jax.tree.map(jnp.asarray, arguments)) == (
        {"w", "v"} if method == "factored" else set()
    )
    assert worst_error(derivative(ours), derivative(theirs)) < 1e-9


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        *((list(OPTIONS), steps) for steps in (1, 3, 9)),
        *(([name], steps) for name, steps in zip(OPTIONS, (9, 3, 3))),
        *(([other for other in OPTIONS if other != name], steps) for name, steps in zip(OPTIONS, (1, 9, 3))),
        ([], 9),
    ],
)
def test_factored_steps_are_optaxs(names, steps):
    compare(names, steps, "factored")


def test_the_reference_is_optaxs():
    compare(OPTIONS, 3, "autodiff")


@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize(("steps", "budget"), [(9, None), (9, 60_000), (9, 0), (23, 0)])
@pytest.mark.slow
def test_every_way_to_keep_or_rematerialise_steps(steps, budget, forward):
    compare(OPTIONS, steps, "factored", forward, memory_budget=budget)


def test_clipping_is_both_active_and_idle_in_these_tests():
    batches = normal(9, 4, 5)
    norms = [optax.tree.norm(jax.grad(scaled_mlp)(mlp_params(), x, KEY, 1.3)) for x in batches]
    learner = meta.learner(scaled_mlp, 0.3, **OPTIONS)
    adapted = learner.params(learner.run(learner.init(mlp_params()), batches, KEY, 1.3)[0])
    later = [optax.tree.norm(jax.grad(scaled_mlp)(adapted, x, KEY, 1.3)) for x in batches]
    assert min(later) < OPTIONS["clip_norm"] < norms[0]


@pytest.mark.parametrize(
    "name", ["tied_with_repeated_ids", "ids_filled", "ids_unchecked", "einsums", "reshapes", "layers_within_time"]
)
@pytest.mark.slow
def test_norms_decay_and_materialising_for_every_kind_of_use(name):
    case, options = CASES[name], OPTIONS | {"clip_norm": 0.02}

    def gradient(method):
        def value(params):
            learner = meta.learner(case.loss, 3.0, method=method, **options)
            fit, _ = learner.run(learner.init(params), case.support, KEY, steps=2)
            folded = learner.fold(fit)
            total = sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves((learner.params(folded), folded.opt_states)))
            return learner.evaluate(fit, case.query, KEY) + total

        assert factored_leaves(value, case.params) == (case.factored if method == "factored" else set())
        return jax.jit(jax.value_and_grad(value))(case.params)

    assert worst_error(gradient("factored"), gradient("autodiff")) < 1e-9


@pytest.mark.parametrize("steps", [1, 3, 9])
def test_adam_keeps_its_state_and_is_differentiated(steps):
    def ours(params, batches, gain, rate, beta):
        learner = meta.learner(scaled_mlp, inner_optimizer=optax.adam(rate, beta))
        fit, _ = learner.run(learner.init(params), batches[:1], KEY, gain)
        return learner.evaluate(learner.run(fit, batches[1:], KEY, gain)[0], QUERY, KEY, gain)

    def theirs(params, batches, gain, rate, beta):
        params, _ = optax_loop(scaled_mlp, optax.adam(rate, beta), params, batches, gain)
        return scaled_mlp(params, QUERY, jax.random.fold_in(KEY, steps), gain)

    arguments = mlp_params(), normal(steps, 8, 5), 1.3, 0.05, 0.8
    assert worst_error(*(jax.jit(jax.value_and_grad(f, range(5)))(*arguments) for f in (ours, theirs))) < 1e-9


@pytest.mark.parametrize("optimizer", [optax.polyak_sgd(), optax.lbfgs()], ids=["polyak", "lbfgs"])
def test_an_optimiser_may_ask_for_the_loss(optimizer):
    def loss(w, target, key):
        return ((w - target) ** 2).sum()

    adapted = meta.adapt(loss, np.zeros(3), normal(3), KEY, inner_optimizer=optimizer, steps=20)
    np.testing.assert_allclose(adapted, normal(3), atol=1e-5)


@pytest.mark.parametrize("between", ["nothing", "jit", "fold"])
def test_a_second_run_goes_on_as_one_longer_run(between):
    learner = meta.learner(mlp, lambda step: 0.3 / (1.0 + step.astype(float)), method="factored", **OPTIONS)
    pause = {"nothing": lambda fit: fit, "jit": jax.jit(lambda fit: fit), "fold": learner.fold}[between]

    def value(params, batches, cuts):
        fit = learner.init(params)
        for part in jnp.split(batches, cuts):
            fit, _ = learner.run(pause(fit), part, KEY)
        return learner.evaluate(fit, QUERY, KEY), fit.count

    gradient = jax.jit(jax.value_and_grad(value, (0, 1), has_aux=True), static_argnums=2)
    actual, expected = (gradient(mlp_params(), normal(7, 4, 5), cuts) for cuts in ((2,), ()))
    assert worst_error(actual, expected) < 1e-9 and actual[0][1] == 7
    assert factored_leaves(lambda *a: value(*a, (2,)), mlp_params(), normal(7, 4, 5), loop=1) == {"w", "v"}


@pytest.mark.parametrize(
    "way", [OPTIONS | {"inner_lr": 0.2}, {"inner_optimizer": optax.adam(0.05)}], ids=["sgd", "adam"]
)
def test_a_truncated_unroll_runs_in_a_scan_and_compiles_once(way):
    learner, traces = meta.learner(lambda p, *a: p["gain"] * mlp(p, *a), method="factored", **way), []
    params, chunks = mlp_params() | {"gain": 1.0}, normal(3, 2, 4, 5)

    @jax.jit
    def chunk(fit, batches):
        traces.append(None)
        fit, info = learner.run(lax.stop_gradient(fit), batches, KEY)
        return learner.fold(fit), info.inner_losses

    fit = learner.init(params)
    for batches in chunks:
        fit, _ = chunk(fit, batches)
    assert len(traces) == 1
    scanned, values = lax.scan(chunk, learner.init(params), chunks)
    whole, info = jax.jit(lambda: learner.run(learner.init(params), chunks.reshape(6, 4, 5), KEY))()
    expected = learner.params(whole)
    assert (
        worst_error((learner.params(fit), learner.params(scanned), values.ravel()), (expected, expected, info[0]))
        < 1e-9
    )


def stateful(params, state, x, key):
    mean = 0.5 * state["mean"] + 0.5 * (x @ params["w"]).mean(0)
    return mlp(params | {"b": params["b"] - mean}, x, key), ({"mean": mean}, x.sum())


@pytest.mark.parametrize(("steps", "start"), [(3, normal(6)), (6, normal(6)), (6, 0.5)], ids=["short", "long", "grows"])
@pytest.mark.slow
def test_state_aux_and_the_query_after_each_step(steps, start):
    def ours(params, state, batches):
        learner = meta.learner(stateful, 0.2, method="factored", has_state=True, has_aux=True)
        fit, info = learner.run(learner.init(params, state), batches, KEY, query=QUERY)
        value, aux = learner.evaluate(fit, QUERY, KEY)
        return value + info.query_losses.sum(), (fit.state, aux, *info)

    def theirs(params, state, batches):
        reports = []
        for k, x in enumerate(batches):
            (value, (state, aux)), grads = jax.value_and_grad(stateful, has_aux=True)(
                params, state, x, jax.random.fold_in(KEY, k)
            )
            params = jax.tree.map(lambda leaf, grad: leaf - 0.2 * grad, params, grads)
            reports.append([value, aux, stateful(params, state, QUERY, jax.random.fold_in(KEY, k + 1))[0]])
        values, aux, queries = jnp.array(reports).T
        return queries[-1] + queries.sum(), (state, QUERY.sum(), values, aux, queries)

    arguments = mlp_params(), {"mean": start}, normal(steps, 4, 5)
    assert factored_leaves(ours, *arguments) == {"w", "v"}
    actual, expected = (jax.jit(jax.value_and_grad(f, range(3), has_aux=True))(*arguments) for f in (ours, theirs))
    assert worst_error(actual, expected) < 1e-9


def test_evaluate_forms_a_leaf_that_another_loss_cannot_use_as_factors():
    def penalised(params, x, key):
        return mlp(params, x, key) + (params["w"] ** 2).sum()

    def gradient(method):
        def value(params):
            learner = meta.learner(mlp, 0.2, method=method, momentum=0.5)
            return learner.evaluate(
                learner.run(learner.init(params), normal(2, 4, 5), KEY)[0], QUERY, KEY, loss=penalised
            )

        return jax.jit(jax.value_and_grad(value))(mlp_params())

    assert worst_error(gradient("factored"), gradient("autodiff")) < 1e-9


@pytest.mark.parametrize(("steps", "names"), [(2, list(OPTIONS)), (6, list(OPTIONS)), (3, ["weight_decay"])])
def test_damls_losses_clip_and_gather_momentum_apart_and_decay_once(steps, names):
    options = {name: OPTIONS[name] for name in names}
    losses = (lambda p, x, key: mlp(p, x[0], key)), (lambda p, x, key: 3 * mlp(p, x[1], key))

    def theirs(new, supports, query, key):
        first, second = optax_chain(0.2, **options), optax_chain(0.2, **options | {"weight_decay": 0.0})
        states = first.init(new), second.init(new)
        for k, x in enumerate(supports):
            grads = [jax.grad(loss)(new, x, jax.random.fold_in(key, k)) for loss in losses]
            changes, states = zip(first.update(grads[0], states[0], new), second.update(grads[1], states[1], new))
            old = optax.apply_updates(new, changes[0])
            new = optax.apply_updates(old, changes[1])
        return sum(loss(at, query, jax.random.fold_in(key, steps)) for loss, at in zip(losses, (old, new)))

    ours = meta.daml(*losses, 0.2, steps, method="factored", per_step=True, **options)
    arguments = mlp_params(), normal(steps, 2, 4, 5), normal(2, 3, 5), KEY
    assert worst_error(*(jax.jit(jax.value_and_grad(f, (0, 1)))(*arguments) for f in (ours, theirs))) < 1e-9


def test_no_steps_change_nothing():
    learner = meta.learner(mlp, 0.2)
    fit, info = learner.run(learner.init(mlp_params()), np.zeros((0, 4, 5)), KEY, query=QUERY)
    assert worst_error(learner.params(fit), mlp_params()) == 0
    assert info.inner_losses.shape == info.query_losses.shape == (0,)
    assert learner.evaluate(fit, QUERY, KEY, loss=other_mlp) == other_mlp(
        mlp_params(), QUERY, jax.random.fold_in(KEY, 0)
    )


@settings(max_examples=200)
@given(st.integers(2, 10**6), st.integers(0, 2000))
def test_past_the_budget_the_carries_kept_grow_with_the_logarithm(steps, budget):
    lengths = budgeted.levels(steps, 1, budget)
    assert steps <= np.prod(lengths) <= 2 * steps
    assert sum(lengths) <= max(budget, 5 * np.ceil(np.log(steps) / np.log(4)))


@pytest.mark.falls_back
def test_mistakes_are_named():
    learner = meta.learner(mlp, 0.2)
    with pytest.raises(TypeError, match="has_state"):
        learner.init(mlp_params(), {})
    with pytest.raises(TypeError, match="has_state"):
        meta.learner(mlp, 0.2, has_state=True).init(mlp_params())
    with pytest.raises(TypeError, match="expected a fit"):
        learner.run(mlp_params(), normal(2, 4, 5), KEY)
    with pytest.raises(ValueError, match="one leading axis of steps"):
        learner.run(learner.init(mlp_params()), (normal(2, 4), normal(3, 4)), KEY)
    forgetful = meta.learner(lambda p, state, *a: mlp(p, *a), 0.2, has_state=True)
    with pytest.raises(TypeError, match=r"must return \(scalar, state\)"):
        forgetful.run(forgetful.init(mlp_params(), 0.0), normal(2, 4, 5), KEY)
