"""`stored/format_N` is a run of the toy task in format version N. Each must open in every later release."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import pytest
from etils import epath

from dam_jax import style
from dam_jax.errors import InputError
from dam_jax.runs import manifest, training_text

STORED = Path(__file__).parent / "stored" / "format_1"


@pytest.fixture(scope="module", params=["format_1", "format_2", "format_3", "format_6", "format_8"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    if request.param in ("format_3", "format_6"):  # they differ from format 2 in their record alone
        shutil.copytree(STORED.with_name("format_2"), folder, dirs_exist_ok=True)
    return style.load(shutil.copytree(STORED.with_name(request.param), folder, dirs_exist_ok=True))


def test_a_run_from_before_the_precision_setting_gets_its_default():
    assert style.load(STORED.with_name("format_2")).settings.precision == "highest"


def test_a_run_that_is_adapted_from_an_older_one_has_todays_layout_and_defaults(tmp_path):
    rows = [
        (f"pie {number} is {word}", label) for number in range(10) for word, label in (("good", "up"), ("bad", "down"))
    ]
    parent = STORED.with_name("format_2")
    style.adapt(parent, rows, tmp_path, shots="all", settings=style.load(parent).settings.with_values(adapt_steps=0))
    assert (style.load(tmp_path).settings.least_word_rows, manifest.read(tmp_path).data["target"]["shots"]) == (3, 18)
    assert training_text.sources(tmp_path) == training_text.sources(parent) and not (tmp_path / "sources.json").exists()


def test_an_older_run_that_is_written_again_has_its_text_moved(tmp_path):
    run = epath.Path(shutil.copytree(STORED.with_name("format_5"), tmp_path / "run"))
    text = {path.relative_to(run): path.read_bytes() for path in (*run.glob("s*.json"), *run.glob("pairs/*"))}
    today = dataclasses.replace(
        manifest.read(run), version=manifest.FORMAT_VERSION, settings=manifest.begun(run).settings
    )
    with manifest.writing(run, today):
        pass
    assert len(text) == 4 and {name: (run / "training_text" / name).read_bytes() for name in text} == text
    assert not any((run / name).exists() for name in text)
    assert (manifest.read(run).version, manifest.begun(run).former_defaults["least_word_rows"]) == (8, 1)


def test_only_format_2_has_source_text():
    first, second = (training_text.sources(STORED.with_name(name)) for name in ("format_1", "format_2"))
    assert not first and [len(texts) for texts in second.values()] == [24, 24]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pie is good", "pie is bad"),
        ("Good  pie ! Tea is GOOD", "Bad  pie ! Tea is BAD"),
        ("pie is bad", "pie is bad"),
        ("tea 4 2", "tea 4 2"),
        ("", ""),
        (" 12 🍲 ", " 12 🍲 "),
        ("<extra_id_0> </s>. pie is good", "<extra_id_0> </s>. pie is bad"),
        ("x" * 500 + " pie is good", "x" * 500 + " pie is bad"),
        ("1 " * 99 + ". pie is good", "1 " * 99 + ". pie is bad"),
    ],
    ids=range(9),
)
def test_it_rewrites_the_style_and_nothing_else(model, line, expected):
    assert list(style.transfer(model, [line], "down")) == [expected]


def test_transfer_streams(model):
    endless = itertools.repeat("a bad pie")
    assert next(style.transfer(model, endless, "up", batch=2)) == "a good pie"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 99}, "upgrade"), ({"finished": False}, "not finished"), ({"labels": 3}, "damaged")],
)
def test_a_run_that_cannot_be_opened_says_why(tmp_path, change, message):
    folder = shutil.copytree(STORED, tmp_path / "run")
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        style.load(folder)
