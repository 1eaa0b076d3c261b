"""The manual's Python runs as written, its commands parse, and its links lead somewhere."""

import re

import numpy as np
import pytest

from experiments.meta import few_shot_guide
from tests import manual
from tests.manual import ROOT

PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
EXAMPLES = manual.python_in({path.relative_to(ROOT).as_posix(): text for path, text in PAGES.items()})


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not re.match("README|docs/guides/few-shot", name)])
def test_an_example_runs_and_its_assertion_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in EXAMPLES[name]
    exec(EXAMPLES[name], {"__name__": __name__})  # a dataclass looks its module up


def test_the_readmes_example_lowers_its_loss_by_its_gradient():
    found = {}
    exec(EXAMPLES["README.md:0"].replace("distilbert/distilgpt2", "llama-tiny"), found)
    arguments = found["model"].params, found["notes"], found["question"], found["key"]
    assert found["value"] < found["gradient"](*arguments, np.ones(3, "float32"))[0]


def test_the_few_shot_guide_is_one_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{letter * 6} {number},{letter}\n" for letter in "abcdefghijklm" for number in range(10))
    (tmp_path / "texts.csv").write_text("text,label\n" + "".join(rows))
    tiny = few_shot_guide.program().replace("sentence-transformers/all-MiniLM-L6-v2", "bert-tiny")
    exec(tiny.replace("= 100, 100", "= 2, 4").replace("= 5, 5, 32", "= 5, 2, 8"), found := {})
    assert not set(found["train_classes"]) & set(found["test_classes"]) and found["after"].mean() > 80
    assert not found["meta_trained"]["head"].any() and found["adapted"]["head"].any()


def test_every_command_has_the_flags_that_the_pages_give_it():
    # The first column of the changelog's tables says what a program used to do, so it may name flags that are gone.
    changelog = ROOT / "CHANGELOG.md"
    lines = manual.mentions_in(PAGES | {changelog: re.sub(r"(?m)^\| [^|]*", "", PAGES[changelog])})
    assert len(lines) > 30 and [line for line in lines if manual.unknown_flags(line)] == []


def test_every_script_and_page_that_is_named_exists():
    sources = [path.read_text("utf-8") for name in ("dam_jax", "experiments") for path in (ROOT / name).rglob("*.py")]
    text = "\n".join([*sources, *(text for path, text in PAGES.items() if path.name != "CHANGELOG.md")])
    scripts = {name.replace(".", "/") for name in re.findall(r"(?:-m |`)(experiments(?:\.[a-z_0-9]+)+)", text)}
    assert [name for name in scripts if not ((ROOT / name).is_dir() or (ROOT / f"{name}.py").exists())] == []
    assert [name for name in re.findall(r"docs/[\w/-]+\.md", text) if not (ROOT / name).exists()] == []


def test_links_lead_to_a_file_and_a_heading():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
            target = (path.parent / file).resolve() if file else path
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert target.exists() and anchor in ("", *anchors), f"{path.name}: {file}#{anchor}"
