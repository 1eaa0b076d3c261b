"""Finds the Python and the `dam` commands in a manual's pages.

python -m tests.manual COMMIT    # stores those of a release, for test_last_release.py
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import typer

from dam_jax.cli import commands

ROOT = Path(__file__).parents[1]
LAST_RELEASE = Path(__file__).with_name("last_release.json")
_NOT_FOR_USERS = ("architecture.md", "contributing.md", "CHANGELOG.md")


def python_in(pages):
    """By the page's name and a number."""
    return {
        f"{name}:{number}": code
        for name, text in pages.items()
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    }


def mentions_in(pages):
    """Every use of the command, in prose too."""
    found = re.findall(r"(?:^|    |`|&& |\| |=\d )dam (\w[^`#&|\n]*)", "\n".join(pages.values()), re.M)
    return list(dict.fromkeys(line.strip() for line in found))


def commands_in(pages):
    """Those that are shown whole: in a block of code, or as the first cell of a table's row."""
    text = "\n".join(pages.values())
    found = re.findall(r"(?:^ *|&& |\" \| |=\d )dam (\w[^#&|\n]*)|^\| `dam ([^`]*)` \|", text, re.M)
    return list(dict.fromkeys((in_code or in_table).strip() for in_code, in_table in found))


def unknown_flags(line):
    """A command that does not exist raises KeyError."""
    command, words = typer.main.get_command(commands.app), shlex.split(line)
    while hasattr(command, "commands") and words and words[0].isalpha():
        command = command.commands[words.pop(0)]
    known = {flag for option in command.params for flag in option.opts}
    return set() if hasattr(command, "commands") else set(re.findall(r"--[a-z-]+", line)) - known


def _store(commit):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", ROOT, *arguments], encoding="utf-8")

    every = git("ls-tree", "-r", "--name-only", commit).split()
    names = [name for name in every if re.fullmatch(r"(docs/.*|\w+)\.md", name) and not name.endswith(_NOT_FOR_USERS)]
    pages = {name: git("show", f"{commit}:{name}") for name in sorted(names, key=lambda name: name != "README.md")}
    found = {"python": python_in(pages), "commands": commands_in(pages), "mentions": mentions_in(pages)}
    LAST_RELEASE.write_text(json.dumps({"commit": commit} | found, indent=1) + "\n")


if __name__ == "__main__":
    _store(sys.argv[1])
