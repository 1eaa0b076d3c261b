"""Each example runs at its quick size, on the public interface alone."""

import ast
import importlib
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from docs import build_reference
from examples import (
    check_attributions,
    few_shot_images,
    learn_schedule_and_mixture,
    learn_while_reading,
    train_at_test_time,
    write_memory,
)
from experiments.speed import plain_learner
from experiments.speed.points import HAND_WRITTEN
from tests.examples import data
from tests.experiments.helpers import ROOT
from tests.meta.helpers import worst_error


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example, checks its plot, and returns the last number of each line by the text before the colon."""

    def running(example, *arguments):
        plot = tmp_path / "plot.png"
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments), "--quick", "--plot", str(plot)])
        example.main()
        assert plot.read_bytes().startswith(b"\x89PNG")
        return {name: float(value) for name, value in re.findall(r"(.*): .* (\S+)\n", capsys.readouterr().out)}

    return running


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_uses_only_the_public_interface(path):
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    ours = [node for node in imports if re.search("dam_|experiments|examples", ast.unparse(node))]
    modules = {alias.name: f"{node.module}.{alias.name}" for node in ours for alias in node.names}
    assert modules and set(modules.values()) <= set(build_reference.MODULES)
    for name, module in modules.items():
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == name}
        assert used and used <= set(importlib.import_module(module).__all__)


@pytest.mark.slow
def test_every_few_shot_arm_beats_chance(run, tmp_path):
    printed = run(few_shot_images, data.characters(tmp_path))
    assert list(printed) == ["nearest pixels", *few_shot_images.ARMS]
    assert min(printed.values()) > 25


def test_the_dev_alphabet_is_held_out_and_a_shared_one_counts_once(tmp_path):
    loaded = few_shot_images.load(data.characters(tmp_path), few_shot_images.QUICK)
    assert len(loaded["train"]) == 8 * (5 + 5)
    trained_on = {image.tobytes() for image in loaded["train"].reshape(-1, 28, 28)}
    assert not trained_on & {image.tobytes() for image in loaded["dev"].support.reshape(-1, 28, 28)}


@pytest.mark.slow
def test_exact_gradients_learn_to_write_a_memory(run):
    printed = run(write_memory)
    assert list(printed) == list(write_memory.ARMS)
    assert printed["exact"] > 25  # chance is 3


@pytest.mark.slow
def test_steps_while_reading_lower_the_perplexity(run, tmp_path):
    printed = run(learn_while_reading, data.posts(tmp_path))
    frozen = printed.pop("plain, frozen")
    assert len(printed) == 3 and max(printed.values()) < frozen


def printed_by(example, folder, monkeypatch, capsys, *flags):
    arguments = [str(data.posts(folder)), "--quick", "--model", "llama-tiny", *flags]
    monkeypatch.setattr(sys, "argv", ["example", *arguments])
    example.main()
    return capsys.readouterr().out


@pytest.mark.slow
def test_a_smooth_fine_tuning_predicts_its_retraining(tmp_path, monkeypatch, capsys):
    printed = printed_by(check_attributions, tmp_path, monkeypatch, capsys, "--eps-root", "1e-3")
    assert float(re.findall(r"LDS (\S+),", printed)[0]) > 0.8 and printed.count("helped") == 3


@pytest.mark.slow
def test_a_learned_schedule_and_mixture_lower_the_held_out_loss(tmp_path, monkeypatch, capsys):
    printed = printed_by(learn_schedule_and_mixture, tmp_path, monkeypatch, capsys)
    first, *_, last = map(float, re.findall(r"test loss (\S+);", printed))
    assert last < first


@pytest.mark.slow
def test_every_arm_of_test_time_training_beats_the_untrained_model(tmp_path, monkeypatch, capsys):
    printed = printed_by(train_at_test_time, tmp_path, monkeypatch, capsys)
    found = {name: float(value) for name, value in re.findall(r"(.*) steps: .* (\S+)\n", printed)}
    untrained = found.pop("pretrained, without")
    assert len(found) == 7 and max(found.values()) < untrained


def test_a_passage_predicts_each_word_once():
    example = learn_while_reading
    (passage,) = example.passages(np.arange(1000), np.array([7]))
    assert passage[:, example.CONTEXT :].ravel().tolist() == list(range(10, 10 + example.CHUNK * example.CHUNKS))


def test_a_folder_with_too_little_text_gets_one_line(tmp_path):
    with pytest.raises(SystemExit, match="are needed"):
        learn_while_reading.load(tmp_path, learn_while_reading.QUICK)


@pytest.mark.usefixtures("float64")
def test_the_plain_loop_that_is_timed_gives_our_gradient():
    rng, example = np.random.default_rng(0), learn_while_reading
    params = jax.tree.map(np.float64, example.init(example.QUICK, 0))
    passage = example.passages(rng.integers(0, 100, 400), np.array([0]))[0, :6]
    copies = (plain_learner.copy_of(example, way) for way in ("auto", *HAND_WRITTEN))
    ours, *theirs = (jax.jit(jax.grad(each.reading_loss))(params, passage, 0.1) for each in copies)
    assert max(worst_error(ours, each) for each in theirs) < 1e-9


@pytest.mark.parametrize("name", ["few_shot_images", "learn_while_reading", "write_memory"])
@pytest.mark.slow
def test_as_a_script_an_example_sets_its_devices_before_jax_starts(name):
    printed = subprocess.check_output([sys.executable, ROOT / f"examples/{name}.py", "--help"], text=True)
    assert f"python examples/{name}.py" in printed
