"""A system or a task is one module and one entry in a table. Nothing else asks which one it is."""

import ast
import json
from pathlib import Path

from dam_jax import kyc, style
from dam_jax.kyc import tasks
from dam_jax.style import systems
from tests.cli.helpers import dam
from tests.kyc import length_task
from tests.style import swap_system, toy

ROOT = Path(__file__).parents[1]


def test_a_new_style_system_works_in_every_command(tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(systems.SYSTEMS, "swap", swap_system.SYSTEM)
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path)
    Path("swap.toml").write_text('choices = ["good", "bad"]\nbatch_size = 4')
    Path("other.toml").write_text('choices = ["good", "poor"]')
    train = "style train pets --system swap --steps 3 --out sources --config"
    assert dam(f"{train} swap.toml") == dam("style adapt sources food --shots 4 --out food-run") == 0
    model = style.load("food-run")
    assert model.settings.choices == ("good", "bad")
    assert list(style.transfer(model, ["Good pie, good tea."], "down")) == ["Bad pie, bad tea."]
    capfd.readouterr()
    assert (
        dam("style evaluate food-run food --json --judge tfidf --fluency-model none") == 0
        and json.loads(capfd.readouterr().out)["s_acc"] == 100
    )
    assert dam("report food-run --training-text") == 0 and "Rewrites" in Path("report.html").read_text("utf-8")
    for command, cause in {
        f"{train} other.toml": "settings.choices was",
        "style adapt sources food --shots 4 --config other.toml --out new": "cannot change",
        "style train pets cars --system swap --strategy daml --out new": "swap has no daml",
        "export food-run new": "no class",
    }.items():
        assert dam(command) == 2 and cause in capfd.readouterr().err


def test_a_new_kyc_task_works_in_every_command(tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(tasks.TASKS, "length", length_task.TASK)
    monkeypatch.chdir(tmp_path)
    Path("clients").mkdir()
    nouns = " ".join(toy.NOUNS.values()).split()
    for name, long in {"terse": 3, "wordy": 12}.items():
        lines = [*nouns, "a pie and some tea", *(f"a {noun} and some jam" for noun in nouns[:long])]
        Path(f"clients/{name}.txt").write_text("\n".join(lines))
    assert dam("kyc train length clients --out run") == 0
    model = kyc.load("run")
    answers = kyc.predict(model, ["pie", "a pie and some tea"], kyc.sketch(["pie"]))
    assert list(answers) == [{"long": False}, {"long": True}] and model.weights["counts"]["slopes"].any()
    capfd.readouterr()
    assert dam("kyc evaluate run clients --json") == 0
    assert json.loads(capfd.readouterr().out)["clients"]["wordy"]["with_sketch"] == 100
    assert dam("report run --training-text") == 0 and "long text" in Path("report.html").read_text("utf-8")


def compared_names(source, names):
    """Those of `names` that stand in a comparison or a `match`."""
    tests = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare | ast.MatchValue)]
    return {node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)} & names


def test_no_code_compares_the_name_of_a_system_or_a_task():
    names = {*systems.SYSTEMS, *systems.names(), *tasks.TASKS}
    assert compared_names('if (task, head) == ("lm", 1) or system in ["t5"]: pass', names) == {"lm", "t5"}
    for path in (ROOT / "dam_jax").rglob("*.py"):
        assert not compared_names(path.read_text("utf-8"), names), path
