"""Two processes on this machine play the hosts of one run."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

from tests.style import toy

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def two_hosts(program, folders, **environment):
    """`program` is the arguments of Python, with {address} and {host} to fill in."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    own = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    own |= {"JAX_NUM_CPU_DEVICES": "1", "JAX_COORDINATOR_BIND_ADDRESS": address} | environment
    hosts = [
        subprocess.Popen(
            [sys.executable, *(word.replace("{address}", address).replace("{host}", str(host)) for word in program)],
            cwd=folder,
            env=own,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for host, folder in enumerate(folders)
    ]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def train(arguments, folders, **environment):
    command = f"-m dam_jax.cli style train {arguments} --coordinator {{address}} --processes 2 --process-id {{host}}"
    with two_hosts(command.split(), folders, **environment) as hosts:
        return [(host.communicate(timeout=400)[1], host.returncode) for host in hosts]


def test_hosts_that_read_other_data_are_refused(tmp_path):
    for name, styles in (("one", toy.STYLES), ("other", {"up": "nice", "down": "bad"})):
        (tmp_path / name).mkdir()
        toy.write(tmp_path / name, styles)
    ends = train(f"pets --model model --out {tmp_path / 'run'}", [tmp_path / "one", tmp_path / "other"])
    assert all(status == 2 and "differ in their data" in said for said, status in ends), ends
    assert not (tmp_path / "run").exists()


def test_sharded_hosts_train_on_the_pairs_of_the_first_and_keep_no_cache_of_their_own(tmp_path):
    toy.write(tmp_path)
    toy.write_teacher(tmp_path / "teacher")
    settings = 'loss = "made-pairs"\nteacher = "teacher"\nsharding = "fsdp"\npretrain_steps = 2\nmeta_steps = 0\n'
    settings += "buckets = [32]\nbeams = 1"
    (tmp_path / "small.toml").write_text(settings)
    arguments = "food --model model --config small.toml --out run"
    (first, status), (second, other_status) = train(arguments, [tmp_path] * 2, XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert (status, other_status) == (0, 0), first + second
    assert "drafts rewrites" in first and "drafts rewrites" not in second
    (count,) = {line for said in (first, second) for line in said.splitlines() if "pairs to train on" in line}
    assert int(count.split()[0]) == len((tmp_path / "run/training_text/pairs/sources.jsonl").read_text().splitlines())
    assert json.loads((tmp_path / "run/run.json").read_text())["finished"]
    assert not list(tmp_path.glob("cache/**/*-cache"))


def test_no_host_starts_a_step_while_another_compiles_and_a_failure_of_the_first_stops_all(tmp_path):
    program = """
import pathlib, time, jax
jax.distributed.initialize("{address}", 2, {host})
from dam_jax.runs import hosts

def slow_to_trace(x):
    if {host}:
        time.sleep(3)
        pathlib.Path("traced").touch()
    return x + 1

hosts.highest(0)
hosts.with_compile_barrier(jax.jit(slow_to_trace))(1.0)
print(pathlib.Path("traced").exists())
try:
    hosts.on_the_writer(lambda: 1 / 0, "divide")
except Exception as error:
    print(error)
"""
    with two_hosts(["-c", program], [tmp_path] * 2) as hosts:
        first, second = (host.communicate(timeout=200)[0].splitlines()[-2:] for host in hosts)
    assert first == ["True", "division by zero"]
    assert second == ["True", "process 0 could not divide; its own message says why"]


def test_two_hosts_record_sharded_weights_in_one_folder_and_open_it_again(tmp_path):
    program = """
import jax, jax.numpy as jnp, numpy as np, optax
jax.distributed.initialize("{address}", 2, {host})
from dam_jax import training
from dam_jax.models.weights import sharding

start, batches = np.sin(np.arange(16, dtype="float32")).reshape(4, 4), np.cos(np.arange(60.0)).reshape(5, 3, 4)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))
sharded = sharding.put(start, jax.NamedSharding(mesh, jax.P(None, "model")))

def losses(w, x, key, rate):
    return (jnp.tanh(x @ w) ** 2).sum(1)

def measure(w):
    return w.sum(0)[:2]

def found(w, folder):
    run = training.record(losses, w, batches, jax.random.key(0), optimizer=optax.adam, hyper=0.1, folder=folder)
    both = run.grad(measure, ("weights", "hyper", "params")), run.grad(measure, ("hyper",))
    return np.concatenate([*map(np.ravel, jax.tree.leaves(both)), run.verify(measure, 3).true.ravel()])

first, again, plain = found(sharded, "run"), found(sharded, "run"), found(start, None)
print((first == again).all(), np.allclose(first, plain, atol=1e-4))
"""
    with two_hosts(["-c", program], [tmp_path] * 2) as hosts:
        ends = [host.communicate(timeout=300) for host in hosts]
    assert [printed.splitlines()[-1:] for printed, _ in ends] == [["True True"]] * 2, ends
