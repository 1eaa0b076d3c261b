"""The commands, end to end, on a toy task."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.cli.helpers import assert_refused, dam
from tests.style import toy
from tests.style.test_stored_run import STORED

TRAIN = "style train pets cars --model model --config config.toml"


@pytest.fixture(scope="module", autouse=True)
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    toy.write(folder)
    shutil.copytree(STORED, folder / "stored")
    (folder / "one.jsonl").write_text('{"text": "a", "label": "up"}')
    (folder / "other.jsonl").write_text('{"text": "a", "label": "up"}\n{"text": "b", "label": "flat"}')
    (folder / "typo.toml").write_text("inner_rate = 1")
    (folder / "paper.toml").write_text('loss = "paper"')
    (folder / "gentle.toml").write_text("learning_rate = 1e-3\nbeams = 4")
    (folder / "gumbel.toml").write_text("gumbel = true")
    (folder / "short.toml").write_text("buckets = [8]")
    (folder / "latin1.txt").write_bytes(b"caf\xe9")
    with contextlib.chdir(folder):
        yield folder


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(workspace):
    assert dam(f"{TRAIN} --out sources") == 0
    return workspace / "sources"


def test_train_adapt_evaluate_and_transfer(workspace, trained, capfd):
    assert [entry["stage"] for entry in metrics(trained)] == ["pretrain"] * 150 + ["meta"] * 3
    assert dam("style adapt sources food --shots 8 --config gentle.toml --out adapted") == 0
    (workspace / "adapted").rename("moved")
    capfd.readouterr()
    assert dam("style evaluate moved food --json --outputs out.txt --judge tfidf --fluency-model none") == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["rows"], result["s_acc"], result["unchanged"], result["bleu_against"]) == (8, 100, 0, "input")
    assert "16 training rows" in result["s_acc_judge"] and result["d_acc"] >= 75
    expected = [f"{noun} is {word} !" for noun in toy.NOUNS["food"].split() for word in ("bad", "good")]
    assert (workspace / "out.txt").read_text().splitlines() == expected

    (workspace / "in.txt").write_bytes(b"\xef\xbb\xbfpie is good\r\n\r\na good egg")
    assert dam("style transfer moved in.txt --to down") == 0
    assert capfd.readouterr().out == "pie is bad\n\na bad egg\n"


def test_the_same_command_resumes_and_another_is_refused(workspace, trained, capfd):
    weights = (trained / "model/model.safetensors").read_bytes()
    copy = shutil.copytree(trained, workspace / "interrupted")
    shutil.rmtree(copy / "model")
    (copy / "run.json").write_text(json.dumps(json.loads((copy / "run.json").read_text()) | {"finished": False}))
    assert dam(f"{TRAIN} --out interrupted") == dam(f"{TRAIN} --out sources") == 0
    assert dam(f"{TRAIN} --out sources --seed 1") == 2
    assert "seed was 0, now 1" in capfd.readouterr().err
    assert metrics(copy) == metrics(trained)
    assert (
        (copy / "model/model.safetensors").read_bytes() == (trained / "model/model.safetensors").read_bytes() == weights
    )


def test_a_run_of_format_1_is_recognised_by_its_own_command(workspace, trained):
    path = shutil.copytree(trained, workspace / "older") / "run.json"
    record, known = json.loads(path.read_text()), json.loads((STORED / "run.json").read_text())["settings"]
    path.write_text(json.dumps(record | {"version": 1, "settings": {name: record["settings"][name] for name in known}}))
    assert dam(f"{TRAIN} --out older") == 0
    assert dam(f"{TRAIN} --out older --strategy maml") == 2


def test_zero_shots_keep_the_weights(workspace):
    assert dam("style adapt stored pets --shots 0 --out zero") == 0
    for name in ("model/model.safetensors", "markers.json"):
        assert (workspace / "zero" / name).read_bytes() == (STORED / name).read_bytes()


@pytest.mark.slow
def test_two_processes_train_as_four_devices_do(workspace, trained):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = f"{TRAIN} --out hosts --steps 2 --coordinator 127.0.0.1:{port} --processes 2 --process-id"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    processes = [
        subprocess.Popen([sys.executable, "-m", "dam_jax.cli", *command.split(), str(i)], env=environment)
        for i in (0, 1)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    logged = metrics(workspace / "hosts")
    assert [(entry["stage"], entry["step"]) for entry in logged] == [
        (s, n) for s in ("pretrain", "meta") for n in (1, 2)
    ]
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose([e[name] for e in logged[:2]], [e[name] for e in metrics(trained)[:2]], rtol=1e-3)


@pytest.mark.slow
def test_the_papers_loss_learns_to_copy(workspace, capfd):
    assert dam(f"{TRAIN} --loss paper --out paper") == 0
    losses = [entry["loss"] for entry in metrics(workspace / "paper")]
    assert losses[149] < losses[0] / 3
    capfd.readouterr()
    assert dam("style evaluate paper pets --json --limit 3 --judge tfidf --fluency-model none") == 0
    result = json.loads(capfd.readouterr().out)
    assert result["rows"] == 3 and "that the run has seen too" in result["s_acc_judge"]
    assert "24 target and 24 source rows" in result["d_acc_judge"]


def test_a_diverging_run_stops_with_one_line(workspace, capfd):
    (workspace / "wild.toml").write_text("learning_rate = 1e30\ncheckpoint_every = 1")
    assert dam("style adapt stored food --shots all --config wild.toml --out wild") == 1
    assert "the checkpoint of step 1 is kept" in capfd.readouterr().err.splitlines()[-1]
    assert (workspace / "wild/checkpoints/adapt/1").is_dir()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("style train pets nowhere --out new", "nowhere: no such file"),
        ("style train pets cars --model no/such-model --out new", "unknown model no/such-model"),
        ("style train pets --strategy daml --out new", "at least two source domains"),
        ("style train pets pets --out new", "same rows"),
        ("style train pets one.jsonl --out new", "only the label 'up'"),
        ("style train pets other.jsonl --out new", "has the labels flat, up"),
        ("style train pets cars --config typo.toml --out new", "inner_rate: no such setting"),
        ("style train pets cars --model model --config short.toml --out new", "longer buckets"),
        ("style train pets cars --steps many --out new", "--steps"),
        ("style train pets cars --processes 2 --out new", "go together"),
        ("style train pets cars --out food", "not a run"),
        ("style train pets cars --out one.jsonl", "not a run"),
        ("style adapt stored food --shots 25 --out new", "food has 24 training rows"),
        ("style adapt stored food --shots few --out new", "--shots"),
        ("style adapt stored other.jsonl --shots 2 --out new", "unknown label 'flat'"),
        ("style adapt stored food --shots 2 --config paper.toml --out new", "cannot change"),
        ("style adapt stored food --shots 2 --out stored", "holds another run"),
        ("style adapt food food --shots 2 --out new", "is not a run"),
        ("style transfer stored one.jsonl --to sideways", "unknown label 'sideways'"),
        ("style transfer stored nowhere --to up", "nowhere: No such file"),
        ("style transfer stored latin1.txt --to up", "line 1: not UTF-8"),
        ("style evaluate stored food --split dev", "has no dev.jsonl"),
        ("style evaluate stored food --outputs nowhere/out.txt", "cannot write"),
        ("style evaluate stored one.jsonl --outputs one.jsonl", "would overwrite"),
        ("style train pets cars --model bert-tiny --out new", "only t5 or bart"),
        ("style train pets cars --strategy best --out new", "strategy"),
        ("style train --strategy maml --out new", "needs a source"),
        ("style train pets --strategy joint --out new", "needs --target"),
        ("style train pets --strategy in-domain --target food --shots 4 --out new", "takes no source"),
        ("style train pets cars --target food --out new", "go together"),
        ("style train pets cars --config gumbel.toml --out new", 'needs loss = "paper"'),
        ("style score food one.jsonl", "1 lines for 8 rows"),
        ("style score food latin1.txt", "not UTF-8"),
        ("style score other.jsonl other.jsonl --judge no/such-model", "unknown model no/such-model"),
        ("style sheet other.jsonl other.jsonl --out one.jsonl", "exists"),
        ("style ratings one.jsonl other.jsonl", "not the key"),
        ("style train pets cars --rename-label up --out new", "OLD=NEW"),
        ("style train pets cars --text-column body --out new", 'line 1: needs a column "body"'),
        ("export stored food", "already holds something"),
        ("style train pets cars --system best --out new", "system"),
        ("style train pets cars --system crossalign --strategy daml --out new", "crossalign has no daml"),
        ("style train pets --system dast --out new", "joint needs --target"),
        ("export food new", "not a run"),
        ("report stored --out stored/run.json", "would overwrite"),
        ("bench --model t5-huge", "unknown model"),
        ("bench --method fast", "method"),
    ],
)
def test_a_mistake_exits_with_2_and_one_line_and_writes_nothing(workspace, capfd, command, cause):
    assert_refused(command, cause, workspace, capfd)


@pytest.mark.slow
def test_a_hub_that_is_down_gets_one_line_after_all_its_retries(tmp_path):
    impatient = "import time; time.sleep = lambda _: None; from dam_jax.cli import main; main()"
    with socket.socket() as hub:  # ours, and not listening
        hub.bind(("127.0.0.1", 0))
        online = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        online |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", impatient, "style", "train", "pets", "cars", "--out", "new"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        done = subprocess.run(command, env=inherited | online, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "the hub cannot be reached" in line
