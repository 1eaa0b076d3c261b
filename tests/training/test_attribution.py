"""`training.attribute`, against `jax.grad` through the whole run."""

import math
import shutil
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dam_jax import models, training
from dam_jax.errors import Diverged, InputError
from dam_jax.models import language
from dam_jax.training.recording import run, schedule, sweeps
from dam_jax.training.recording.step import Cotangents, Inputs, floats
from tests.meta.helpers import worst_error

pytestmark = pytest.mark.usefixtures("float64")

KEY, STORED = jax.random.key(3), Path(__file__).parent / "stored"
START = {"layers": np.sin(np.arange(32.0)).reshape(2, 4, 4), "bias": np.ones(4)}
ADAMW = optax.adamw(0.05, eps_root=1e-8)
BATCHES = [np.cos(np.arange(12.0) * (1 + number)).reshape(3, 4) for number in range(9)]


def losses(params, x, key):
    """One for each row and feature, as for each token."""
    for layer in params["layers"]:
        x = jnp.tanh(x @ layer + params["bias"])
    return (x - 0.1 * jax.random.normal(key, x.shape)) ** 2


def measures(params):
    return losses(params, np.eye(4)[:3], jax.random.key(0)).sum(1)


def measure(params):
    return measures(params)[0]


def attribute(batches=BATCHES, measure=measure, losses=losses, params=START, optimizer=ADAMW, **options):
    options = {"require_smooth": False} | options
    return training.attribute(losses, params, batches, measure, KEY, optimizer=optimizer, **options)


def by_definition(batches=BATCHES, measure=measure, optimizer=ADAMW, mask=None):
    @jax.jit
    def step(params, state, weights, batch, key):
        grads = jax.grad(lambda params: jnp.mean(weights * losses(params, batch, key)))(params)
        changes, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, jax.tree.map(jnp.multiply, changes, mask) if mask else changes), state

    def run(weights):
        params, state = START, optimizer.init(START)
        for number, batch in enumerate(batches):
            params, state = step(params, state, weights[number], batch, jax.random.fold_in(KEY, number))
        return measure(params), (measure(params), params)

    scores, (value, params) = jax.jacrev(run, has_aux=True)([jnp.ones(batch.shape) for batch in batches])
    return [np.moveaxis(own, 0, -1) if value.ndim else own for own in scores], value, params


def error(found, expected):
    return worst_error((list(found.scores), found.value, found.params), expected)


@pytest.mark.parametrize(
    ("optimizer", "checkpoints"),
    [
        (ADAMW, None),
        (optax.sgd(0.3, 0.9), 1),
        (optax.chain(optax.clip_by_global_norm(0.1), optax.adam(lambda n: 0.02 * n.clip(0, 5), eps_root=1e-9)), 2),
        (optax.MultiSteps(ADAMW, 2).gradient_transformation(), 100),
    ],
)
def test_it_equals_the_gradient_through_the_run(optimizer, checkpoints):
    found = attribute(optimizer=optimizer, checkpoints=checkpoints)
    assert found.scores.shape == (9, 3, 4) and error(found, by_definition(optimizer=optimizer)) < 1e-9


@pytest.mark.parametrize("at_once", [1, 2])
def test_so_it_does_for_a_vector_a_mask_and_batches_of_two_shapes(at_once):
    mask, batches = {"layers": np.array([False, True])[:, None, None], "bias": True}, [*BATCHES[:3], BATCHES[3][:2]]
    found = attribute(batches, measures, mask=mask, measures_at_once=at_once)
    assert found.scores[3].shape == (2, 4, 3) and error(found, by_definition(batches, measures, mask=mask)) < 1e-9


@pytest.mark.four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_stay_so(kind):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("model",), (kind,)), PartitionSpec("model"))
    found = attribute(params=START | {"bias": jax.device_put(START["bias"], sharding)}, losses=by_feature)
    assert found.params["bias"].sharding.is_equivalent_to(sharding, 1)
    assert worst_error(found.scores, attribute(losses=by_feature).scores) < 1e-9


def by_feature(params, x, key):
    return jnp.tanh(x @ params["layers"][0] + params["bias"]) ** 2


class Watched(list):
    """Batches that count their readings, and can stop the run at one."""

    def __init__(self, batches=BATCHES, on_reading=lambda count: None):
        super().__init__(batches)
        self.readings, self.on_reading = 0, on_reading

    def __getitem__(self, number):
        self.readings += 1
        self.on_reading(self.readings)
        return super().__getitem__(number)


def stopped(folder, at_reading, **options):
    def stop(count):
        if count == at_reading:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        attribute(Watched(on_reading=stop), folder=folder, **options)


def test_a_run_that_is_stopped_again_and_again_ends_with_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps, "_MAX_SAVING_SHARE", math.inf)
    whole, last = Watched(), Watched()
    expected = attribute(whole, measures, measures_at_once=1, checkpoints=3)
    for at_reading in (8, 18, 34):  # on the way forward, in the first backward sweep, and in a later one
        stopped(tmp_path, at_reading, measure=measures, measures_at_once=1, checkpoints=3)
    for path in sorted(tmp_path.glob("checkpoints/state-*"))[-1:]:
        path.write_bytes(path.read_bytes().replace(b"NUMPY", b"NUMPZ"))
    np.testing.assert_array_equal(attribute(last, measures, folder=tmp_path).scores, expected.scores)
    assert last.readings - len(last) < whole.readings - 10  # each batch is first read to check it
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == ["end.npz", "losses.npz", "sweep.npz"]


@pytest.mark.parametrize("name", ["attribute_1", "attribute_2", "attribute_3"])
def test_a_stored_folder_goes_on(tmp_path, name):
    batches = Watched()
    found = attribute(batches, folder=shutil.copytree(STORED / name, tmp_path / "run"))
    assert error(found, by_definition()) < 1e-9 and batches.readings < 3 * len(batches)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"measure": lambda params: measures(params)[1]}, "its measure"),
        ({"losses": lambda *given: 1.01 * losses(*given)}, "its first step"),
        ({"optimizer": optax.adamw(0.05, eps_root=1e-7)}, "its optimizer"),
        ({"batches": [*BATCHES[:8], -BATCHES[8]]}, "its batches"),
        ({"batches": [BATCHES[0], -BATCHES[1], *BATCHES[2:]]}, "has changed"),
    ],
)
def test_another_run_in_the_same_folder_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        attribute(folder=shutil.copytree(STORED / "attribute_1", tmp_path / "run"), **change)


def test_a_loader_that_shuffles_anew_is_refused():
    class Shuffling(Watched):
        def __getitem__(self, number):
            return super().__getitem__(self.readings % 7)

    with pytest.raises(InputError, match="has changed since it was first read"):
        attribute(Shuffling())


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.linear_schedule(0, 1e-3, 100)),
        optax.lion(1e-4),
        optax.MultiSteps(optax.adam(1e-3), 4),
        optax.adam(optax.linear_schedule(0, 1e-3, 2, transition_begin=5)),
    ],
)
def test_an_optimiser_that_would_give_noise_is_refused(optimizer):
    with pytest.raises(InputError, match="eps_root=1e-8"):
        attribute(optimizer=optimizer, require_smooth=True)


def logistic_map(w, x, key):
    """Under SGD with a rate of one, w becomes x w (1 - w), which is chaotic for x near 3.9."""
    return w**2 / 2 - x * (w**2 / 2 - w**3 / 3)


def test_the_scores_of_a_chaotic_run_are_refused_after_three_retrainings_at_most():
    def run_of(growth, **options):
        batches = Watched(growth + 0.02 * np.cos(np.arange(160.0)).reshape(40, 4))
        return training.attribute(logistic_map, 0.3, batches, lambda w: w, KEY, optimizer=optax.sgd(1.0), **options)

    with pytest.raises(InputError, match=r"the scores are noise.*eps_root"):
        run_of(3.7)
    assert np.abs(run_of(3.7, require_smooth=False).scores).max() > 100 > np.abs(run_of(2.5).scores).max()


def test_effects_below_the_rounding_are_not_taken_for_noise():
    def coarse(params):
        return 1000 + measure(params).astype(jnp.float32)

    assert attribute(measure=coarse, optimizer=optax.sgd(1e-6), require_smooth=True).scores.any()


def test_the_guides_recipe_takes_the_run_of_train_whatever_the_padding():
    model = models.load("llama-tiny", dtype=np.float64)
    loss, passage = language.loss(model), language.encode(model, ["soup"], 8)

    def batches(length):
        return [language.encode(model, own, length, prompts=["Say: "] * 2) for own in (["1234", "soup"], ["a", "tea"])]

    own = batches(12)
    trained = training.train(jax.value_and_grad(loss), model.params, lambda n: (own[n],), KEY, optimizer=ADAMW, steps=2)
    short, long = (
        attribute(batches(length), lambda p: loss(p, passage, KEY), language.loss_terms(model), model.params)
        for length in (12, 40)
    )
    assert worst_error((short.params, long.params), (trained, trained)) < 1e-9
    assert worst_error(long.scores[..., :12], short.scores) < 1e-9


def test_other_mistakes_get_one_line():
    with pytest.raises(InputError, match="an iterator cannot be read again"):
        attribute(iter(BATCHES))
    with pytest.raises(InputError, match="train them in float32"):
        attribute(params=jax.tree.map(jnp.bfloat16, START))
    with pytest.raises(Diverged, match=r"nan on batches\[1\]"):
        attribute([BATCHES[0], np.nan * BATCHES[1]])


def test_a_thousand_steps_hold_no_more_than_ten_copies_on_the_device():
    weights, held, before = {"w": np.full((96, 96), 0.01)}, [], {id(each): each for each in jax.live_arrays()}

    def losses(params, x, key):
        return jnp.tanh(x @ params["w"]).sum(1) ** 2

    def count(reading):
        if reading % 97 == 0:
            held.append(sum(each.nbytes for each in jax.live_arrays() if id(each) not in before))

    batches = Watched([np.cos(np.arange(96.0) * number)[None] for number in range(1000)], count)
    attribute(batches, lambda params: params["w"].sum(), losses, weights)
    assert batches.readings <= 2010 and max(held) < 6.5 * weights["w"].nbytes
    # The most is held within the transposed step.
    step = run.new_step(losses, weights, batches, KEY, ADAMW, None, True, 1)
    state = step.start(None)
    cotangents = Cotangents(jax.tree.map(lambda leaf: leaf[None], floats(state)), {})
    others, inputs = [None if leaf.ndim else leaf for leaf in state], Inputs(batches[0], np.ones(1), None, [])
    compiled = (
        step._vjps(("weights",), True).lower(cotangents, floats(state), others, inputs).compile().memory_analysis()
    )
    sizes = compiled.argument_size_in_bytes, compiled.temp_size_in_bytes, compiled.output_size_in_bytes
    assert sum(sizes) - compiled.alias_size_in_bytes <= 10 * weights["w"].nbytes


@given(st.integers(1, 150), st.integers(1, 20))
def test_the_schedule_keeps_to_its_places_and_repeats_no_more_than_it_must(count, places):
    kept, taken = [0], Counter()
    for wanted in range(count, -1, -1):
        kept = [each for each in kept if each <= wanted]
        taken.update(range(kept[-1], wanted))
        kept += schedule.checkpoints(kept[-1], wanted, places - len(kept))
        assert len(kept) <= places
    repeats = next(each for each in range(count + 1) if math.comb(places + each, each) > count)
    # Griewank and Walther's least total, for count + 1 states.
    assert taken.total() == repeats * (count + 1) - math.comb(places + repeats, places + 1)
    assert places < math.isqrt(2 * count) + 1 or max(taken.values()) <= 2
