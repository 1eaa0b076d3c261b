"""The manual's Python runs as written, its commands parse, and its links lead somewhere."""

import re

import pytest

from tests import manual
from tests.manual import ROOT

PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
EXAMPLES = manual.python_in({path.relative_to(ROOT).as_posix(): text for path, text in PAGES.items()})


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not name.startswith("README")])
def test_an_example_runs_and_its_assertion_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in EXAMPLES[name]
    exec(EXAMPLES[name], {"__name__": __name__})  # a dataclass looks its module up


def test_the_readmes_example_gains_by_its_steps(capsys):
    tiny = EXAMPLES["README.md:0"].replace("HuggingFaceTB/SmolLM2-135M", "llama-tiny")
    exec(tiny.replace("slice(-8, -3)", "slice(-1, None)"), {})  # it has two layers
    after, before = map(float, capsys.readouterr().out.split())
    assert after < before


def test_every_command_has_the_flags_that_the_pages_give_it():
    lines = manual.mentions_in(PAGES)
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
