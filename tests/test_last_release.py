"""A program that follows the last release's user docs keeps working: their Python and their commands run here."""

import io
import json
import re
import shlex
import sys
from pathlib import Path

import openpyxl
import pytest
import typer

from dam_jax import cli
from dam_jax.cli import commands
from dam_jax.kyc.service.registry import Registry
from dam_jax.training import machine
from tests import manual, test_docs
from tests.experiments.helpers import write_style_data
from tests.kyc import toy as kyc_toy

RELEASED = json.loads(manual.LAST_RELEASE.read_text("utf-8"))
# test_docs.py runs those that the manual still has.
EXAMPLES = {name: code for name, code in RELEASED["python"].items() if code not in test_docs.EXAMPLES.values()}

# These need a download or a server, and so are only parsed.
ONLY_PARSED = re.compile(r"^demo|^kyc serve|tfds:|german")
# What the docs leave to their reader.
FILLED_IN = {
    r" \[(--limit N|--data \w+)\]|[\[\]]": "",
    r"\{ner,classify,lm\} CLIENTS --out RUN": "classify clients --out runs/again",
    r"SOURCE\.\.\. --out RUN": "data/amazon data/imdb --out runs/two",
    r"clients \.\.\. --db FILE": "clients list --db clients.db",
    r"(?<=^kyc )(\w+) RUN": r"\1 runs/sentiment",
    r"\bRUN\b": "runs/yelp",
    r"(?<=--outputs )FILE": "outputs.txt",
    r"(?<=TARGET )FILE(\.\.\.)?": "outputs.txt",
    r"\bFILE(\.\.\.)?": "new_client.txt",
    r"FILLED\.csv\.\.\.": "SHEET.csv",
    r"\bTARGET\b": "data/yelp",
    r"\bCLIENTS\b": "clients",
    r"\bLABEL\b": "positive",
    r"--shots (N|4440)": "--shots 4",
}
# Flags that make a command tiny. The last of two alike counts.
OFFLINE = "--judge tfidf --fluency-model none"
TINY = {
    "style train --system|style train .* --system": "--steps 0",
    "style train": "--model data/model --steps 0 --config style.toml",
    "style adapt": "--steps 0",
    "style (evaluate|score)": OFFLINE,
    "kyc train": "--model bert-tiny --steps 0 --config kyc.toml",
    "bench --model t5": "--model t5-tiny --tasks 1 --sentences 1 --tokens 4 --method first_order --repeats 1",
    "bench": "--tasks 1 --inner-steps 1 --repeats 1",
}


def test_its_readmes_example_gains_by_its_steps(capsys):
    tiny = EXAMPLES["README.md:0"].replace("HuggingFaceTB/SmolLM2-135M", "llama-tiny")
    exec(tiny.replace("slice(-8, -3)", "slice(-1, None)"), {})  # it has two layers
    after, before = map(float, capsys.readouterr().out.split())
    assert after < before


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not name.startswith("README")])
def test_its_python_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in EXAMPLES[name]
    exec(EXAMPLES[name], {"__name__": __name__})


def test_every_flag_that_it_mentions_is_still_there_or_has_an_upgrade_step():
    newest = test_docs.PAGES[manual.ROOT / "CHANGELOG.md"].split("\n## ")[1]
    gone = {flag for line in RELEASED["mentions"] for flag in manual.unknown_flags(line)}
    assert [flag for flag in gone if flag not in newest.partition("### Upgrading")[2]] == []


def write_what_the_docs_name():
    Path("data").mkdir()
    write_style_data(Path("data"))
    kyc_toy.write(Path(), "classify")
    Path("style.toml").write_text("buckets = [24]\nbeams = 1")
    Path("kyc.toml").write_text("window = 16\nfolds = 0\nvirtual_clients = 1")
    Path("new_client.txt").write_text("pie is bad\npie is bad\n")
    Path("my.csv").write_text("source,target\n" + "".join(f"u r {n} late,you are {n} late\n" for n in range(8)))
    Path("reviews.csv").write_text("text,label\npie is bad,negative\npie is good,positive\n")
    sheet = openpyxl.Workbook()
    for row in (["text"], ["pie is bad"]):
        sheet.active.append(row)
    sheet.save("reviews.xlsx")
    Registry(Path("clients.db"), create=True)


def parse(words):
    command = typer.main.get_command(commands.app)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context("dam", words)


@pytest.mark.slow
def test_its_commands_run_one_after_another(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "mesh", lambda: None)
    write_what_the_docs_name()
    assert len(RELEASED["commands"]) > 30
    for shown in RELEASED["commands"]:
        line = shown
        for pattern, filled in FILLED_IN.items():
            line = re.sub(pattern, filled, line)
        if ONLY_PARSED.search(line):
            parse(shlex.split(line))
            continue
        if line.startswith("style ratings"):  # a rater has filled the sheet in
            Path("SHEET.csv").write_text(Path("SHEET.csv").read_text("utf-8").replace(",,,", ",3,4,5"), "utf-8")
        tiny = next((flags for opening, flags in TINY.items() if re.match(opening, line)), "")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"pie is bad\n")))
        assert cli.run(shlex.split(f"{line} {tiny}")) == 0, (shown, capfd.readouterr().err[-500:])
