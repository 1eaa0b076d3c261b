"""A finished run whose files were harmed afterwards is refused in one line, and its own command mends it."""

import json
import shutil

import pytest

from dam_jax import kyc, style
from dam_jax.errors import InputError
from dam_jax.training import machine
from tests.style.test_stored_run import STORED

ROWS = [("cold soup", "neg"), ("hot soup", "pos")]


def train(kind, out):
    if kind is style:
        settings = style.Settings(system="fgim", pretrain_steps=1, meta_steps=0, batch_size=4, hidden=4, layers=1)
        style.train([ROWS], out, settings=settings)
    else:
        settings = kyc.Settings(head="none", head_steps=1, window=16)
        kyc.train("classify", {"a": ROWS}, out, model="bert-tiny", settings=settings)


def flip_a_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [(style, "model/weights.safetensors"), (kyc, "heads.safetensors")])
def test_training_again_mends_it_without_a_step(tmp_path, caplog, monkeypatch, kind, name):
    monkeypatch.setattr(machine, "mesh", lambda: None)
    train(kind, tmp_path)
    whole, steps = (tmp_path / name).read_bytes(), (tmp_path / "metrics.jsonl").read_bytes()
    for harm, cause in ((flip_a_byte, "is not as it was written"), (lambda path: path.unlink(), "is missing")):
        harm(tmp_path / name)
        with pytest.raises(InputError, match=f"is damaged: {name} {cause}"):
            kind.load(tmp_path)
        train(kind, tmp_path)
        assert (tmp_path / name).read_bytes() == whole and (tmp_path / "metrics.jsonl").read_bytes() == steps
    assert caplog.text.count("going on from its checkpoints") == 2


@pytest.mark.parametrize("content", ["", "5", "[1]", '{"clear": "a", "b": null}', "[" * 10**5], ids=range(5))
@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("format_2", "markers.json"),
        ("format_2", "model/config.json"),
        ("format_2", "model/tokenizer.json"),
        ("format_4", "pairs.json"),
        ("format_5", "margins.json"),
        ("controlgen_2", "model/vocabulary.json"),
    ],
)
def test_a_run_from_before_the_checksums_is_refused_too(tmp_path, run, name, content):
    folder = shutil.copytree(STORED.with_name(run), tmp_path / "run")
    assert "checksums" not in json.loads((folder / "run.json").read_text())
    (folder / name).write_text(content)
    with pytest.raises(InputError, match="is damaged"):
        style.load(folder)
