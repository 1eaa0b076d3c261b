"""Real processes are signalled, killed and starved of disk. Each run must end as an undisturbed one does."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.cli.helpers import dam
from tests.kyc import toy as kyc_toy
from tests.style import toy

pytestmark = pytest.mark.slow

STEPS = 40
COMMANDS = {
    "style": "style train pets --strategy fine-tuning --model model --config config.toml",
    "kyc": "kyc train lm clients --model lstm-tiny --config kyc.toml",
}
STAGES = {"style": ("pretrain", "plain"), "kyc": ("trunk", "head")}


@pytest.fixture(scope="module", autouse=True)
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preempted")
    toy.write(folder)
    kyc_toy.write(folder, "lm")
    (folder / "config.toml").write_text(toy.CONFIG + "checkpoint_every = 10\ndropout = 0.1")
    small = kyc_toy.SMALL | {"folds": 0, "virtual_clients": 2, "checkpoint_every": 10}
    (folder / "kyc.toml").write_text("".join(f"{name} = {value}\n" for name, value in small.items()))
    with contextlib.chdir(folder):
        yield folder


@contextlib.contextmanager
def started(kind, out, steps=STEPS, file_size=resource.RLIM_INFINITY):
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "1",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", "dam_jax.cli", *COMMANDS[kind].split(), "--out", out, "--steps", str(steps)]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (file_size, file_size))
            yield process
        finally:
            process.kill()


def ended(process):
    said = process.communicate(timeout=300)[1]
    assert "Traceback" not in said, said[-2000:]
    return process.returncode, said


def run(*arguments, **options):
    with started(*arguments, **options) as process:
        return ended(process)


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def logged(out):
    text = (out / "metrics.jsonl").read_text() if (out / "metrics.jsonl").exists() else ""
    return [(e["stage"], e["step"], e["loss"]) for e in map(json.loads, text.split("\n")[:-1])]


def result(out):
    return logged(out), {path.relative_to(out): path.read_bytes() for path in out.rglob("*.safetensors")}


@pytest.fixture(scope="module")
def undisturbed(workspace):
    for kind in COMMANDS:
        status, said = run(kind, workspace / kind)
        assert status == 0 and "devices: cpu" in said
        assert [entry[:2] for entry in logged(workspace / kind)] == [
            (stage, step) for stage in STAGES[kind] for step in range(1, STEPS + 1)
        ]
    return {kind: result(workspace / kind) for kind in COMMANDS}


@pytest.mark.parametrize(("kind", "number"), [("style", signal.SIGTERM), ("kyc", signal.SIGINT)])
def test_a_signal_saves_and_a_kill_in_the_middle_of_a_save_loses_nothing(workspace, undisturbed, kind, number, capfd):
    out, (first, second) = workspace / f"{kind}_stopped", STAGES[kind]
    with started(kind, out) as process:
        wait_for(process, lambda: len(logged(out)) > 2)
        process.send_signal(signal.SIGSTOP)
        assert dam(f"{COMMANDS[kind]} --out {out} --steps {STEPS}") == 2
        assert "another process is writing" in capfd.readouterr().err
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        status, said = ended(process)
    last = logged(out)[-1][1]
    assert status == 128 + number and f"step {last} of {first} saved" in said
    assert (out / "checkpoints" / first / str(last)).is_dir()

    with started(kind, out) as process:
        wait_for(process, lambda: any((out / "checkpoints" / second).glob("[23]0.*tmp*")))
    status, said = run(kind, out)
    assert status == 0 and f"resuming {second}" in said and result(out) == undisturbed[kind]
    assert not list(out.rglob("*tmp*"))


def test_more_steps_continue_even_after_a_full_disk_and_on_other_devices(workspace, undisturbed, capfd):
    out = workspace / "longer"
    assert run("style", out, steps=15)[0] == 0
    before = (out / "metrics.jsonl").read_text().splitlines()[:15]

    status, said = run("style", out, file_size=20_000)
    assert (
        status == 2 and "cannot save step 20" in said.splitlines()[-1] and "the checkpoint of step 15 is kept" in said
    )
    elsewhere = shutil.copytree(out, workspace / "elsewhere")
    assert run("style", out)[0] == 0 and result(out) == undisturbed["style"]
    assert (out / "metrics.jsonl").read_text().splitlines()[:15] == before  # with their seconds: not taken again

    assert dam(f"{COMMANDS['style']} --out {elsewhere} --steps {STEPS}") == 0  # this process has four devices
    (*found, losses), (*expected, wanted) = zip(*logged(elsewhere)), zip(*logged(out))
    assert found == expected
    np.testing.assert_allclose(losses[:25], wanted[:25], rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("style", "--steps 39", "pretrain had 40 steps, now 39"),
        ("style", "--steps 40 --sentences --rename-label up=top", "data.sources.1 has changed"),
        ("kyc", "--steps 40 --hold-out a", "data.clients.a has changed"),
        ("kyc", "--steps 50 --head none", "settings.head was counts, now none"),
    ],
)
def test_another_run_is_refused_by_what_changed(workspace, undisturbed, capfd, kind, change, cause):
    assert dam(f"{COMMANDS[kind]} --out {kind} {change}") == 2
    assert cause in capfd.readouterr().err and result(workspace / kind) == undisturbed[kind]


def test_a_write_that_ends_after_its_event_loop_prints_nothing():
    """On a full disk this happens only now and then, so here it is arranged."""
    late = """
import asyncio, tensorstore
from dam_jax import cli

def run(_):
    promise, write = tensorstore.Promise.new()
    loop = asyncio.new_event_loop()
    loop.run_until_complete(asyncio.wait([asyncio.ensure_future(write, loop=loop)], timeout=0.01))
    loop.close()
    promise.set_result(None)
    return 2

cli.run = run
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", late], capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr
