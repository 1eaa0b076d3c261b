"""`training.train`, against the loop that one would write by hand."""

import json
import os
import shutil
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dam_jax import meta, training
from dam_jax.errors import Diverged, InputError
from tests.meta.helpers import worst_error
from tests.training.test_hosts import two_hosts

KEY, STORED = jax.random.key(3), Path(__file__).parent / "stored"
START = {"layers": np.linspace(-1, 1, 48, dtype="float32").reshape(3, 4, 4), "bias": np.ones(4, "float32")}
ADAMW = optax.adamw(0.05, weight_decay=0.1)


def loss(params, x, key):
    for layer in params["layers"]:
        x = jnp.tanh(x @ layer + params["bias"])
    return jnp.mean((x - 0.1 * jax.random.normal(key, x.shape)) ** 2)


def batch_at(number):
    return (np.cos(np.arange(32, dtype="float32") * (1 + number)).reshape(4, 2, 4),)


def train(steps=6, params=START, batch_at=batch_at, gradient=None, key=KEY, optimizer=ADAMW, **options):
    gradient = gradient or jax.value_and_grad(loss)
    return training.train(gradient, params, batch_at, key, optimizer=optimizer, steps=steps, **options)


def by_hand(steps=6, mask=None):
    params, state, found = START, ADAMW.init(START), []
    for number in range(steps):
        value, grads = jax.jit(jax.value_and_grad(loss))(params, *batch_at(number), jax.random.fold_in(KEY, number))
        changes, state = ADAMW.update(grads, state, params)
        params = optax.apply_updates(params, jax.tree.map(jnp.multiply, changes, mask) if mask else changes)
        found.append((float(value), params))
    return found


def assert_same_bits(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_it_takes_the_steps_of_a_plain_loop_and_logs_each_once():
    logged, given, batches = {}, jax.device_put(START), [batch_at(number) for number in range(6)]
    found, expected = train(params=given, batch_at=batches.__getitem__, log=logged.__setitem__), by_hand()
    assert worst_error(found, expected[-1][1]) < 1e-5
    assert list(logged) == [1, 2, 3, 4, 5, 6] and set(logged[1]) == {"loss", "grad_norm", "seconds"}
    assert [each["loss"] for each in logged.values()] == pytest.approx([value for value, _ in expected], rel=1e-5)
    assert_same_bits(given, START)  # so it was not donated


def test_weights_outside_the_mask_do_not_even_decay():
    mask = {"layers": np.array([False, True, True])[:, None, None], "bias": False}
    found = train(mask=mask)
    assert worst_error(found, by_hand(mask=mask)[-1][1]) < 1e-5
    assert_same_bits((found["layers"][0], found["bias"]), (START["layers"][0], START["bias"]))


def test_the_hooks_get_the_average_and_the_aux():
    seen, logged, mean = {}, {}, START
    gradient = jax.value_and_grad(lambda *given: (loss(*given), {"two": jnp.array([1, 3])}), has_aux=True)

    def evaluate(step, params):
        seen[step] = params
        return {"dev": step / 2}

    found = train(5, gradient=gradient, evaluate=evaluate, evaluate_every=2, average=2, log=logged.__setitem__)
    for number, (_, params) in enumerate(by_hand(5)):
        mean = optax.incremental_update(params, mean, 2 / (number + 2))
        assert number + 1 not in seen or worst_error(seen[number + 1], mean) < 1e-5
    assert worst_error(found, mean) < 1e-5
    assert {step: each["dev"] for step, each in logged.items() if "dev" in each} == {2: 1, 4: 2, 5: 2.5}
    assert logged[1]["aux/two"] == 2


def test_an_early_stop_ends_as_the_last_step_would():
    seen = {}
    found = train(None, evaluate=seen.__setitem__, evaluate_every=3, stop_early=lambda: 3 in seen)
    assert list(seen) == [3, 4] and worst_error(found, by_hand(4)[-1][1]) < 1e-5


def test_after_sigterm_the_same_call_ends_with_the_same_bits(tmp_path):
    options = {"optimizer": optax.chain(optax.add_noise(0.01, 0.5, key=0), ADAMW), "mask": {"layers": True, "bias": 0}}
    with pytest.raises(SystemExit, match="143"):
        train(folder=tmp_path, log=lambda step, _: step == 2 and os.kill(os.getpid(), signal.SIGTERM), **options)
    logged = {}
    assert_same_bits(train(folder=tmp_path, log=logged.__setitem__, **options), train(**options))
    assert list(logged) == [4, 5, 6]
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").open()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("name", ["train_1", "train_2", "train_3"])
def test_a_stored_folder_goes_on_and_then_knows_its_loss_and_batches(tmp_path, name):
    folder, logged = shutil.copytree(STORED / name, tmp_path / "run"), {}
    assert worst_error(train(folder=folder, log=logged.__setitem__), by_hand()[-1][1]) < 1e-5
    assert list(logged) == [4, 5, 6]
    with pytest.raises(InputError, match="its gradient"):
        train(folder=folder, gradient=jax.value_and_grad(lambda *given: 1.001 * loss(*given)))
    with pytest.raises(InputError, match="its batches"):
        train(folder=folder, batch_at=lambda number: batch_at(number + (number == 1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": optax.adamw(0.04, weight_decay=0.1)}, "its optimizer"),
        ({"optimizer": optax.adamw(0.05, weight_decay=0.09)}, "its optimizer"),
        ({"optimizer": optax.adamw(lambda step: jnp.where(step < 500, 0.05, 0), weight_decay=0.1)}, "its optimizer"),
        ({"params": START | {"bias": START["bias"] + 1e-6}}, "its starting weights"),
        ({"mask": {"layers": True, "bias": False}}, "its shapes"),
        ({"key": jax.random.key(4)}, "its key"),
        ({"steps": 2}, "has taken 3 steps"),
    ],
)
def test_another_run_in_the_same_folder_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(folder=shutil.copytree(STORED / "train_1", tmp_path / "run"), **change)


def test_mistakes_get_one_line_and_lose_nothing(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(InputError, match="already holds something else"):
        train(folder=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(TypeError, match="must return a tuple"):
        train(batch_at=lambda number: batch_at(number)[0])
    with pytest.raises(Diverged, match="is nan at step 1 of train; this stage has no checkpoint"):
        train(folder=tmp_path / "new", batch_at=lambda number: (np.full(4, np.nan),))
    train(1, folder=tmp_path / "new", optimizer=optax.sgd(0.1))  # nothing was saved, so another rate is welcome


def on_tasks(mesh):
    step = meta.value_and_grad(meta.maml(loss, 0.1), mesh=mesh)
    return lambda params, x, key: step(params, x, -x, key)


@pytest.mark.four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_step_with_a_mesh_of_its_own_resumes_and_keeps_the_weights_sharded(tmp_path, kind, is_sharded):
    mesh = Mesh(np.array(jax.devices()[:4]), ("tasks",), (kind,))
    sharding = NamedSharding(mesh, PartitionSpec(None, None, "tasks"))
    params = START | ({"layers": jax.device_put(START["layers"], sharding)} if is_sharded else {})
    found = [train(steps, params, gradient=on_tasks(mesh), folder=tmp_path) for steps in (2, 4)][-1]
    assert_same_bits(found, train(4, params, gradient=on_tasks(mesh)))
    assert worst_error(jax.device_get(found), train(4, gradient=on_tasks(None))) < 1e-4
    assert found["layers"].sharding.is_equivalent_to(sharding, 3) == is_sharded


@pytest.mark.slow
def test_two_hosts_give_what_one_does_and_only_the_first_logs(tmp_path):
    program = f"""
import jax
jax.distributed.initialize("{{address}}", 2, {{host}})
from tests.training import test_train as own

gradient = own.on_tasks(jax.make_mesh((2,), ("mine",)))
for steps in (2, 4):
    found = own.train(steps, gradient=gradient, folder="{tmp_path}", log=lambda step, _: print("logged", step))
print(*found["bias"].tolist())
"""
    with two_hosts(["-c", program], [Path(__file__).parents[2]] * 2) as hosts:
        (first, said), (second, _) = (host.communicate(timeout=200) for host in hosts)
    assert first.count("logged") == 4 and "logged" not in second, said
    expected = train(4, gradient=on_tasks(None))["bias"].tolist()
    assert list(map(float, second.splitlines()[-1].split())) == pytest.approx(expected, rel=1e-4)
