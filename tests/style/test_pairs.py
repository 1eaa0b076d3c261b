"""Learning from pairs, on a toy style that reorders and deletes: "bah , pie is ok" becomes "ok is pie"."""

import contextlib
import dataclasses
import json
from pathlib import Path

import pytest

from dam_jax import models, style
from dam_jax.data import Columns, Corpus, domains
from dam_jax.data.text import words
from dam_jax.errors import InputError
from dam_jax.style import training_data
from dam_jax.style.model import ModelSpec
from dam_jax.style.records import Example
from dam_jax.style.rewriter import decoding, given_pairs, repeated_marks
from dam_jax.style.seq2seq import Hypothesis, tokens
from dam_jax.training import machine
from tests.cli.helpers import dam
from tests.style import toy
from tests.style.test_stored_run import STORED

RUN = STORED.with_name("format_4")  # what `trained` gives, without its checkpoints
PAIRS = [(f"bah , {noun} is ok", f"ok is {noun}") for noun in ("cat", "dog", "van", "bus", "pie", "jam")]
CONFIG = "pretrain_steps = 600\nmeta_steps = 0\nbatch_size = 16\nlearning_rate = 1e-2\nbuckets = [32]\nbeams = 3"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    toy.write(folder)
    (folder / "my.csv").write_text("source,target\n" + "".join(f'"{a}",{b}\n' for a, b in PAIRS))
    (folder / "pairs.toml").write_text(CONFIG)
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "mesh", lambda: None)
        assert dam("style train my.csv --model model --config pairs.toml --out run") == 0
    return folder / "run"


@pytest.mark.slow
def test_one_file_of_pairs_trains_a_model_that_reorders_and_deletes(trained):
    model = style.load(trained)
    assert (model.labels, model.settings.loss, model.settings.strategy) == (
        ["source", "target"],
        "pairs",
        "fine-tuning",
    )
    assert list(style.transfer(model, [source for source, _ in PAIRS])) == [target for _, target in PAIRS]
    assert list(style.transfer(model, ["Bah, pie is ok 🍲"])) == ["Ok is pie 🍲"]


def test_a_stored_run_of_pairs_says_what_became_of_each_line(tmp_path, capfd, caplog):
    (tmp_path / "in.txt").write_text("bah , pie is ok\nok is pie\n12\n")

    def transfer(flags):
        assert dam(f"style transfer {RUN} {tmp_path}/in.txt {flags}") == 0
        return [json.loads(line) for line in capfd.readouterr().out.splitlines()]

    rewritten, already, plain = transfer("--json")
    assert (rewritten["text"], rewritten["status"]) == ("ok is pie", "rewritten") and 0.5 < rewritten["score"] < 1
    assert already == {"text": "ok is pie", "status": "already", "score": None} and plain["status"] == "no_style"
    assert "no good rewrite" not in caplog.text

    others = transfer("--alternatives 2")[0]["alternatives"]
    assert others and all(other["text"] != "ok is pie" and other["score"] < rewritten["score"] for other in others)

    refused, *_ = transfer("--min-score 1 --alternatives 1")
    assert (refused["text"], refused["status"], refused["score"]) == ("bah , pie is ok", "failed", rewritten["score"])
    assert refused["alternatives"][0]["text"] == "ok is pie" and "1 of 3 lines had no good rewrite" in caplog.text


def test_only_a_label_that_pairs_led_to_can_be_asked_for():
    with pytest.raises(InputError, match="it has learned to write target"):
        style.transfer(style.load(RUN), ["ok is pie"], "source")
    with pytest.raises(InputError, match="one of down, up"):
        style.transfer(style.load(STORED), ["pie is good"])


def test_evaluate_rewrites_each_pair_to_its_own_label():
    rows = [{"source": source, "target": target} for source, target in PAIRS]
    figures, outputs = style.evaluate(RUN, {"train": rows}, split="train", limit=3, judge="tfidf", fluency_model="none")
    assert outputs == [target for _, target in PAIRS[:3]] and figures["bleu_against"] == "references"
    with pytest.raises(InputError, match="trained on every row"):
        style.evaluate(RUN, {"train": rows, "test": rows[:3]}, judge="tfidf", fluency_model="none")


@pytest.mark.parametrize(
    ("written", "status"),
    [
        (["ok is 7 pie"], "rewritten"),
        (["ok is 8 pie", "ok is pie", "7 ."], "failed"),
        (["bah , 7 pie is ok"], "failed"),
    ],
)
def test_a_changed_number_or_a_copy_is_no_rewrite(written, status):
    model, example = style.load(RUN), Example(["bah", ",", "7", "pie", "is", "ok"], 1)
    hypotheses = [Hypothesis(tokens(model, text.split()), -1.0) for text in written]
    outputs = decoding._outputs(model, example.words, range(6), hypotheses)
    assert given_pairs._outcome(model, example, outputs).status == status


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("ok.. is pie!!", "ok... is pie!!!!!"),
        ("ok....... is pie!!!!!!!!!!!!", "ok... is pie!!!!!"),
        ("ok, is pie!", "ok, is pie!"),
        ("ok. is is pie??", "ok. is is pie??"),
    ],
)
def test_a_run_of_marks_keeps_its_length_unless_the_model_makes_it_something_else(written, expected):
    model, source = style.load(RUN), words.keys("bah... pie is ok!!!!!")
    hypotheses = [Hypothesis(tokens(model, words.keys(written)), -1.0)]
    (output,) = decoding._outputs(model, source, range(len(source)), hypotheses)
    assert output.words == words.keys(expected)


def test_the_model_is_shown_short_runs_of_marks_but_every_word():
    assert repeated_marks.shortened(words.keys("no no no!!!!!?... ok")) == words.keys("no no no!!?.. ok")


def test_an_export_has_what_generate_needs(tmp_path):
    assert dam(f"export {RUN} {tmp_path}") == 0
    tokenizer = models.load(str(tmp_path)).tokenizer
    assert tokenizer.encode("Pie Isn’t").ids == tokenizer.encode("pie isn't").ids
    assert json.loads((tmp_path / "generation_config.json").read_text())["max_new_tokens"] > 32


@pytest.mark.parametrize(
    ("name", "content", "columns", "labels"),
    [
        ("a.csv", "Source;Target\nu r late;You are late.\n;\n", {}, ("source", "target")),
        ("a.tsv", "id\tinput_text\toutput_text\n1\tu r late\tYou are late.\n", {}, ("input_text", "output_text")),
        (
            "a.csv",
            "casual,formal\nu r late,You are late.\n",
            {"text": ["casual"], "target": ["formal"]},
            ("casual", "formal"),
        ),
        ("a.tsv", "u r late\tYou are late.\n", {"text": ["1"], "target": ["2"]}, ("source", "target")),
        ("a.csv", "src,tgt,label,to\nu r late,You are late.,chat,mail\n", {}, ("chat", "mail")),
        ("a.jsonl", '{"text": "u r late", "label": 0, "to": 1, "references": ["You are late."]}', {}, ("0", "1")),
    ],
)
def test_pairs_as_people_save_them(tmp_path, name, content, columns, labels):
    (tmp_path / name).write_text(content)
    (row,) = domains.read_split(Corpus(str(tmp_path / name), Columns(**columns)), "train")
    assert (*row, row.to) == ("u r late", labels[0], ("You are late.",), labels[1])


def test_a_text_with_a_source_and_a_target_class_is_no_pair_and_half_a_pair_is_refused():
    assert domains.read_split([{"text": "fine", "source": "web", "target": 1}], "train") == [("fine", "1", ())]
    with pytest.raises(InputError, match="'u r late' has an empty side"):
        domains.read_split([{"source": "u r late", "target": " "}], "train")
    with pytest.raises(InputError, match='needs a column "formal"'):
        domains.read_split(Corpus(str(STORED / "metrics.jsonl"), Columns(text=["stage"], target=["formal"])), "train")


def test_another_system_takes_a_pairs_sides_as_labelled_sentences():
    rows = domains.read_split([{"source": "bad", "target": "good"}], "train")
    examples = training_data.as_examples(ModelSpec(["source", "target"], style.Settings(loss="infill")), rows)
    assert examples == [Example(["bad"], 0, text="bad"), Example(["good"], 1, text="good")]


def test_the_pair_loss_needs_pairs(tmp_path):
    with pytest.raises(InputError, match="needs pairs"):
        style.train([[("a", "x"), ("b", "y")]], tmp_path, model="t5-tiny", settings=style.Settings(loss="pairs"))


@pytest.mark.slow
def test_daml_trains_on_pairs_from_two_domains_and_adapts_to_a_third(tmp_path):
    pets, cars, food = ([{"source": a, "target": b} for a, b in PAIRS[first : first + 2]] for first in (0, 2, 4))
    settings = style.Settings(pretrain_steps=0, meta_steps=3, adapt_steps=1, batch_size=8, buckets=(32,))
    style.train([pets, cars], tmp_path, model=str(RUN / "model"), settings=settings, target=food, shots=2)
    stages = [json.loads(line)["stage"] for line in Path(tmp_path, "metrics.jsonl").read_text().splitlines()]
    assert stages == ["meta"] * 3 + ["inner", "adapt"]
    assert list(style.transfer(style.load(tmp_path), ["bah , pie is ok"])) == ["ok is pie"]


@pytest.mark.parametrize(("words_lost", "status"), [(None, "failed"), (1, "failed"), (9, "rewritten")])
def test_a_rewrite_may_lose_about_as_much_as_the_training_pairs_did(words_lost, status):
    model, example = style.load(RUN), Example(words.keys("bah , pie is ok and so is the tea we had"), 1)
    model = model.with_state(dataclasses.replace(model.state, seen=model.state.seen._replace(words_lost=words_lost)))
    outputs = decoding._outputs(model, example.words, range(12), [Hypothesis(tokens(model, ["ok", "is", "pie"]), -1.0)])
    assert given_pairs._outcome(model, example, outputs).status == status


def test_no_row_is_too_long_to_learn_from(tmp_path, caplog):
    caplog.set_level("INFO", "dam_jax")
    settings = style.Settings(pretrain_steps=0, meta_steps=0, buckets=[32])
    pairs = [{"source": source, "target": target} for source, target in [*PAIRS, ("pie is ok " * 9, "ok " * 9)]]
    style.train([pairs], tmp_path / "pairs", model="t5-tiny", settings=settings)
    assert style.load(tmp_path / "pairs").buckets == [32, 64, 104] and "using 7 of 7" in caplog.text
    style.train(
        [[("pie is ok . " * 9, "up"), ("pie is bad", "down")]], tmp_path / "rows", model="t5-tiny", settings=settings
    )
    assert "using 6 of 6 examples, after cutting up 1 rows" in caplog.text
    with pytest.raises(InputError, match="the limit is 512"):
        style.train(
            [[*pairs, {"source": "pie " * 200, "target": "a b"}]], tmp_path / "no", model="t5-tiny", settings=settings
        )
