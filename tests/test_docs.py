"""The manual's Python runs as written, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from dam_jax.cli import commands

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
EXAMPLES = {
    f"{path.name}:{number}": code
    for path, text in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not name.startswith("README")])
def test_an_example_runs_and_its_assertion_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in EXAMPLES[name]
    exec(EXAMPLES[name], {"__name__": __name__})  # a dataclass looks its module up


def test_the_readmes_example_learns(capsys):
    example = EXAMPLES["README.md:0"]
    exec(example, {})
    losses = [float(line) for line in capsys.readouterr().out.split()]
    assert losses[-1] < losses[0] / 5


def test_every_command_has_the_flags_that_the_pages_give_it():
    lines = [
        line for text in PAGES.values() for line in re.findall(r"(?:^|    |`|&& |\| )dam (\w[^`#&|\n]*)", text, re.M)
    ]
    assert len(lines) > 30
    for line in lines:
        command, words = typer.main.get_command(commands.app), shlex.split(line)
        while hasattr(command, "commands") and words and words[0].isalpha():
            command = command.commands[words.pop(0)]
        known = {flag for option in command.params for flag in option.opts}
        assert hasattr(command, "commands") or set(re.findall(r"--[a-z-]+", line)) <= known, line


def test_links_lead_to_a_file_and_a_heading():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
            target = (path.parent / file).resolve() if file else path
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert target.exists() and anchor in ("", *anchors), f"{path.name}: {file}#{anchor}"
