"""`training.record`, against `jax.grad` through the whole run."""

import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dam_jax import models, training
from dam_jax.errors import InputError
from dam_jax.models import language
from dam_jax.training.recording import sweeps, trajectory
from tests.meta.helpers import worst_error
from tests.training.test_attribution import KEY, START, STORED, Watched

pytestmark = pytest.mark.usefixtures("float64")

ALL, STEPS = ("weights", "hyper", "params", "batches"), 5
BATCHES = [
    {"x": np.cos(np.arange(16.0) * (1 + k)).reshape(4, 4), "topic": np.array([0, 1, k % 2, 1])} for k in range(5)
]
WEIGHTS = 1 + 0.5 * np.sin(np.arange(20.0)).reshape(STEPS, 4)
HYPER = {"rates": np.linspace(0.1, 0.02, STEPS), "decay": 0.3, "mixture": np.array([0.2, -0.1])}
MASK = {"layers": np.array([False, True])[:, None, None], "bias": True}


def outputs(params, x):
    for layer in params["layers"]:
        x = jnp.tanh(x @ layer + params["bias"])
    return x


def losses(params, batch, key, hyper):
    errors = outputs(params, batch["x"]) - 0.1 * jax.random.normal(key, batch["x"].shape)
    return jax.nn.softmax(hyper["mixture"])[batch["topic"]] * (errors**2).sum(1)


def optimizer(hyper):
    """Its first state holds the decay, so the gradient must pass through `init` too."""
    adamw = optax.inject_hyperparams(optax.adamw, static_args=("b1", "b2", "eps", "eps_root"))
    return adamw(lambda count: jnp.asarray(hyper["rates"])[count], eps_root=1e-6, weight_decay=hyper["decay"])


def measures(params):
    return outputs(params, np.eye(4)[:3]).sum(1)


def measure(params):
    return measures(params)[0]


def record(batches=BATCHES, params=START, losses=losses, **options):
    return training.record(losses, params, batches, KEY, **{"optimizer": optimizer, "hyper": HYPER} | options)


def trained(losses, optimizer, mask, weights, hyper, params, batches):
    own = optimizer(hyper)
    state = own.init(params)

    @jax.jit
    def step(params, state, weights, batch, key):
        grads = jax.grad(lambda params: jnp.mean(weights * losses(params, batch, key, hyper)))(params)
        changes, state = own.update(grads, state, params)
        return optax.apply_updates(params, jax.tree.map(jnp.multiply, changes, mask) if mask else changes), state

    for number, batch in enumerate(batches):
        params, state = step(params, state, weights[number], batch, jax.random.fold_in(KEY, number))
    return params


def by_definition(measure, losses=losses, mask=None, weights=WEIGHTS):
    def of(weights, hyper, params, xs):
        batches = [batch | {"x": x} for batch, x in zip(BATCHES, xs)]
        return measure(trained(losses, optimizer, mask, weights, hyper, params, batches))

    found = jax.jacrev(of, (0, 1, 2, 3))(weights, HYPER, START, [batch["x"] for batch in BATCHES])
    if jax.eval_shape(measure, START).ndim:
        found = jax.tree.map(lambda leaf: np.moveaxis(leaf, 0, -1), found)
    return dict(zip(ALL, found)) | {"batches": [{"x": x, "topic": None} for x in found[3]]}


@pytest.mark.parametrize(
    ("own", "mask", "at_once"), [(measure, None, None), (measures, MASK, None), (measures, None, 2)]
)
def test_each_of_the_four_gradients_is_that_through_the_run(own, mask, at_once):
    found = record(weights=WEIGHTS, mask=mask or True).grad(own, ALL, measures_at_once=at_once)
    expected = by_definition(own, mask=mask)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert max(worst_error(found[name], expected[name]) for name in ALL) < 1e-9


@pytest.mark.parametrize(("name", "part"), [("llama-tiny", "lora"), ("gpt2-tiny", None)])
@pytest.mark.slow
def test_so_it_is_for_a_decoder_that_reads_embeddings(name, part):
    model = language.with_lora(models.load(name, dtype=np.float64), 2, key=KEY)
    mask, terms = language.select(model, parts=part and (part,)), language.loss_terms(model)
    tokens = [language.encode(model, own, 6) for own in (["soup", "tea"], ["hot", "a"])]
    weights, hyper = np.ones((2, 2, 6)), {"rates": np.array([0.01, 0.02]), "decay": 0.1}

    def embedded(inputs):
        return [language.Embedded(own, *batch) for own, batch in zip(inputs, tokens)]

    def losses(params, batch, key, hyper):
        return terms(params, batch, key)

    def measure(params):
        return terms(params, tokens[0], KEY).mean()

    def of(weights, hyper, params, inputs):
        return measure(trained(losses, optimizer, mask, weights, hyper, params, embedded(inputs)))

    inputs = [language.embed(model.params, batch).embeddings for batch in tokens]
    assert worst_error(terms(model.params, embedded(inputs)[0], KEY), terms(model.params, tokens[0], KEY)) < 1e-12
    found = record(embedded(inputs), model.params, losses, hyper=hyper, mask=mask).grad(measure, ALL)
    found["batches"] = [batch.embeddings for batch in found["batches"]]
    expected = jax.jit(jax.grad(of, (0, 1, 2, 3)))(weights, hyper, model.params, inputs)
    for own, wanted in zip((found[name] for name in ALL), expected):
        assert (
            worst_error(*(np.concatenate(list(map(np.ravel, jax.tree.leaves(each)))) for each in (own, wanted))) < 1e-9
        )


def test_microbatches_give_the_gradient_of_their_joined_losses():
    def joined(params, batch, key, hyper):
        halves = [jax.tree.map(lambda leaf, i=i: leaf[2 * i : 2 * i + 2], batch) for i in range(2)]
        return jnp.concatenate([losses(params, own, jax.random.fold_in(key, i), hyper) for i, own in enumerate(halves)])

    found = record(weights=WEIGHTS, microbatches=2).grad(measures, ALL)
    assert worst_error(found, by_definition(measures, joined)) < 1e-9


def test_microbatches_hold_the_activations_of_one():
    def wide(w, x, key):
        return jnp.tanh(jnp.tanh(x[..., None] * w) ** 2).sum((1, 2))

    def held(count):
        run = training.record(wide, np.ones(500), [np.ones((64, 50))], KEY, microbatches=count)._trajectory
        compiled = run.step.forward.lower(run.start, run.inputs(0)).compile()
        return compiled.memory_analysis().temp_size_in_bytes, run.step.activation_bytes(run.inputs(0))

    assert all(few < whole / 4 for few, whole in zip(held(16), held(1)))


@pytest.mark.parametrize("at_once", [None, 3])
def test_forward_mode_serves_more_measures_than_hyperparameters_from_no_checkpoint(monkeypatch, at_once):
    def many(params):
        return outputs(params, np.eye(4)[:3]).ravel()

    run = record(weights=WEIGHTS)
    monkeypatch.delattr(trajectory.Trajectory, "state_before")
    found = run.grad(many, "hyper", measures_at_once=at_once)
    assert worst_error(found["hyper"], by_definition(many)["hyper"]) < 1e-9


def test_a_measure_that_has_no_forward_mode_goes_in_reverse():
    @jax.custom_vjp
    def doubled(x):
        return 2 * x

    doubled.defvjp(lambda x: (doubled(x), None), lambda _, cotangent: (2 * cotangent,))
    run = record(weights=WEIGHTS)
    found = run.grad(lambda params: doubled(params["layers"].ravel()[:9]), ("hyper",))
    assert worst_error(found, run.grad(lambda params: 2 * params["layers"].ravel()[:9], ("hyper",))) < 1e-9


def test_queries_give_what_a_vector_of_measures_gives():
    run = record()
    found = run.grad(lambda params, x: outputs(params, x).sum(), ("weights", "params"), queries=np.eye(4)[:3])
    assert worst_error(found, run.grad(measures, ("weights", "params"))) < 1e-12


def test_retraining_and_recording_again_follow_other_weights_and_hyperparameters():
    run, other = record(), HYPER | {"decay": 0}
    expected = trained(losses, optimizer, None, WEIGHTS, other | {"decay": 0.0}, START, BATCHES)
    assert worst_error((run.retrain(WEIGHTS, other), run.rerecord(WEIGHTS, other).params), (expected,) * 2) < 1e-12
    assert worst_error(run.retrain(), run.params) == 0
    assert worst_error(run.rerecord(WEIGHTS).grad(measure), {"weights": by_definition(measure)["weights"]}) < 1e-9


def test_verifying_tells_the_scores_from_others():
    batches = [{"x": x, "topic": np.zeros(8, int)} for x in np.random.default_rng(0).normal(size=(30, 8, 4))]
    run = record(batches, optimizer=optax.sgd(0.05))
    found, scores = run.verify(measures, 10), run.grad(measures)["weights"]
    assert found.lds > 0.95 and abs(found.scale - 1) < 0.1 and found.is_reliable
    dropped = found.removed[0].reshape(30, 8)
    assert (
        dropped.sum() == 12
        and worst_error(found.true[0], measures(run.retrain(1 - dropped)) - measures(run.params)) < 1e-9
    )
    assert abs(run.verify(measures, 10, scores=scores / 2).scale - 2 * found.scale) < 1e-9
    assert run.check(measures).is_reliable and not run.check(measures, scores=20 * scores).is_reliable
    assert run.verify(measures, 10, scores=scores[:, ::-1]).lds < 0.5
    by_place = run.verify(measures, 3, rows=[np.arange(8)] * 30)
    assert (
        by_place.removed.shape == (3, 8) and worst_error(by_place.predicted, -by_place.removed @ scores.sum(0)) < 1e-12
    )


def test_new_measures_take_no_step_again_and_a_later_process_only_some(tmp_path):
    run = record(first := Watched(BATCHES), folder=tmp_path)
    run.grad(measure)
    readings, expected = first.readings, run.grad(measures)
    assert first.readings - readings <= STEPS + 2

    opened = record(later := Watched(BATCHES), folder=tmp_path)
    assert later.readings <= STEPS + 2 and worst_error((opened.params, opened.losses), (run.params, run.losses)) == 0
    assert worst_error(opened.grad(measures), expected) == 0 and later.readings <= STEPS + 4
    assert worst_error(opened.grad(lambda params: 2 * measures(params))["weights"], 2 * expected["weights"]) < 1e-12


@pytest.mark.parametrize("wrt", [ALL, ("hyper",)])
def test_a_sweep_that_is_stopped_goes_on_to_the_same_bits(tmp_path, monkeypatch, wrt):
    def many(params):
        return params["layers"].ravel()[:9]

    def stop(count):
        if count == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(sweeps, "_MAX_SAVING_SHARE", math.inf)
    last, batches = None, Watched(BATCHES, stop)
    run, expected = record(batches, folder=tmp_path), record().grad(many, wrt, measures_at_once=5)
    for _ in range(2):
        last = batches.readings + 6
        with pytest.raises(KeyboardInterrupt):
            run.grad(many, wrt, measures_at_once=5)
    assert worst_error(record(folder=tmp_path).grad(many, wrt, measures_at_once=5), expected) == 0


def test_a_stored_folder_answers_a_new_measure(tmp_path):
    run = record(
        batches := Watched(BATCHES), weights=WEIGHTS, folder=shutil.copytree(STORED / "record_3", tmp_path / "a")
    )
    assert batches.readings <= STEPS + 2 and worst_error(run.grad(measures, ALL), by_definition(measures)) < 1e-9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hyper": HYPER | {"decay": 0.31}}, "hyperparameters"),
        ({"weights": None}, "their weights"),
        ({"microbatches": 2}, "first step"),
    ],
)
def test_a_folder_refuses_another_run(tmp_path, change, message):
    record(weights=WEIGHTS, folder=tmp_path)
    with pytest.raises(InputError, match=message):
        record(**{"weights": WEIGHTS, "folder": tmp_path} | change)


@pytest.mark.four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_give_the_same_gradients(kind, tmp_path):
    def by_feature(params, batch, key, hyper):
        return hyper["decay"] * jnp.tanh(batch["x"] @ params["layers"][0] + params["bias"]) ** 2

    def many(params):
        return (params["bias"] ** 2).sum() * jnp.arange(9.0)

    sharding = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("model",), (kind,)), PartitionSpec("model"))
    run = record(params=START | {"bias": jax.device_put(START["bias"], sharding)}, losses=by_feature, folder=tmp_path)
    plain = record(losses=by_feature)
    assert run.params["bias"].sharding.is_equivalent_to(sharding, 1)
    assert all(worst_error(run.grad(many, wrt), plain.grad(many, wrt)) < 1e-9 for wrt in (ALL, ("hyper",)))


@pytest.fixture(scope="module")
def long_run():
    with jax.enable_x64():
        return training.record(
            lambda w, x, key: (w * x - 1) ** 2, 0.0, [np.ones(2)], KEY, optimizer=optax.sgd(0.01, 0.5)
        )


@settings(max_examples=12)
@given(st.integers(1, 40), st.integers(1, 12), st.booleans())
def test_any_number_of_checkpoints_is_kept_to_and_changes_no_bit(long_run, tmp_path_factory, steps, slots, on_disk):
    def count(_):
        most.append(max(map(len, states._kept.values())))

    batches, most = list(np.cos(np.arange(2.0 * steps)).reshape(steps, 2)), []
    folder = tmp_path_factory.mktemp("run") if on_disk else None
    states = trajectory.Trajectory(long_run._trajectory.step, Watched(batches, count), None, None, folder, slots, False)
    run, expected = training.Run(states, {}), long_run.rerecord(batches=batches).grad(jnp.sin)
    assert worst_error((run.grad(jnp.sin), run.grad(jnp.sin, measures_at_once=2)), (expected,) * 2) == 0
    assert max(most) < slots or slots == 1 == 1 + max(most)


def test_a_folder_takes_the_checkpoints_that_memory_cannot(tmp_path, monkeypatch, long_run):
    batches = Watched(np.cos(np.arange(120.0)).reshape(60, 2))
    expected = long_run.rerecord(batches=list(batches)).grad(jnp.sin)
    monkeypatch.setattr("dam_jax.training.machine.host_memory", lambda: 1)
    assert worst_error(long_run.rerecord(batches=batches, folder=tmp_path).grad(jnp.sin), expected) == 0
    assert batches.readings <= 3 * 60 and len(list(tmp_path.glob("checkpoints/state-*"))) <= 11


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: record(weights=WEIGHTS[1:]), "an entry for each of the 5 batches"),
        (lambda: record(weights=WEIGHTS[:, :3]), r"weights\[0\] needs the shape of its losses, \(4,\)"),
        (lambda: record(microbatches=3), "microbatches=3 must divide"),
        (lambda: record().grad(measure, ("rates",)), "wrt takes some of"),
        (lambda: record().retrain(hyper={"decay": 0.1}), "hyper needs the structure"),
        (lambda: record().grad(outputs, queries=(np.ones(2), np.ones(3))), "share a leading axis"),
    ],
)
def test_a_mistake_gets_one_line(call, message):
    with pytest.raises(InputError, match=message):
        call()
