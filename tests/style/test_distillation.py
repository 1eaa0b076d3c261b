"""Distilling pairs from labelled sentences. The teacher is tiny and random, or its drafts are already in the run."""

import contextlib
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax import models, style
from dam_jax.data import domains
from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.errors import InputError
from dam_jax.models.weights.model_files import CONFIG as MODEL_CONFIG
from dam_jax.runs import manifest
from dam_jax.style import resolution, training_data
from dam_jax.style.model import ModelSpec
from dam_jax.style.records import DraftKey, Example
from dam_jax.style.rewriter import decoding
from dam_jax.style.rewriter.decoding import Output
from dam_jax.style.rewriter.distillation import augmentation, drafting, filtering, selection, style_margins, teacher
from dam_jax.training import machine
from tests.cli.helpers import dam
from tests.style import toy
from tests.style.test_stored_run import STORED

RUN = STORED.with_name("format_8_teacher")  # what `trained` gives, without its checkpoints
BYTES = str(STORED / "model")
CONFIG = """
loss = "made-pairs"
teacher = "teacher"
pretrain_steps = 900
meta_steps = 0
batch_size = 16
learning_rate = 5e-3
buckets = [24]
beams = 3
"""
COMMAND = "style train food --model model --config made.toml --out run"
DOWN, UP = 0, 1
FOOD = [
    (frame.format(noun, word), label)
    for frame in ("{0} is {1}", "a {1} {0}", "{1} {0} !")
    for noun in toy.NOUNS["food"].split()
    for label, word in toy.STYLES.items()
]


class Cache(dict):
    add = dict.update


def flipped(text):
    return text.replace("good", "bad") if "good" in text else text.replace("bad", "good")


def right_drafts(attempts=range(-2, 4)):
    """What a teacher that is always right would have written."""
    texts = [(text.replace(" !", "!"), "down" if label == "up" else "up") for text, label in FOOD]
    return Cache({DraftKey(text, to, attempt): flipped(text) for text, to in texts for attempt in attempts})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The command stops for want of its teacher, and is repeated once the run has every draft."""
    folder = tmp_path_factory.mktemp("made")
    toy.write(folder)
    (folder / "teacher").mkdir()
    (folder / "made.toml").write_text(CONFIG)
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "mesh", lambda: None)
        assert dam(COMMAND) == 2
        (cache := folder / "run/training_text/drafts/sources").mkdir(parents=True)
        rows = [key._asdict() | {"draft": draft} for key, draft in right_drafts().items()]
        (cache / "00001.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        assert dam(COMMAND) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def random_teacher(tmp_path_factory):
    toy.write_teacher(folder := tmp_path_factory.mktemp("teacher"))
    return str(folder)


def untrained(rows=FOOD, **chosen):
    """A model with its classifier, and the examples."""
    settings = style.Settings(**{"loss": "made-pairs", "teacher": "unused", "drafts": 200} | chosen)
    rows = domains.read_split(rows, "train")
    examples = training_data.as_examples(spec := ModelSpec(domains.labels_of(domains.sides(rows)), settings), rows)
    return style_margins.init(spec, BYTES, [examples], 0), examples


@pytest.fixture(scope="module")
def model():
    return untrained()[0]


def pairs_in(file):
    return {(row["text"], row["to"], *row["references"]) for row in map(json.loads, file.read_text().splitlines())}


@pytest.mark.slow
def test_labelled_sentences_become_pairs_and_the_model_learns_to_write_them(trained):
    made = pairs_in(trained / "training_text/pairs/sources.jsonl")
    assert made == {(text, "down" if label == "up" else "up", flipped(text)) for text, label in FOOD}
    lines = ["Pie is good", "a good egg"]
    assert list(style.transfer(style.load(trained), lines, "down")) == ["Pie is bad", "a bad egg"]


@pytest.mark.slow
def test_a_resumed_run_reads_its_pairs_and_refuses_damaged_ones(trained, tmp_path, capfd):
    shutil.copytree(trained.parent, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "run/training_text/drafts")  # so the pairs cannot be made again
    (tmp_path / "made.toml").write_text(CONFIG.replace("900", "901"))
    with contextlib.chdir(tmp_path), pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "mesh", lambda: None)
        assert dam(COMMAND) == 0
        assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 901
        (tmp_path / "run/training_text/pairs/sources.jsonl").write_text('{"text": "pie')
        (tmp_path / "made.toml").write_text(CONFIG.replace("900", "902"))
        assert dam(COMMAND) == 2 and "delete it, and its pairs will be made again" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("student", [BYTES, "bart-tiny"], ids=["t5", "bart"])
def test_daml_trains_on_given_pairs_and_a_teacher_drafts_for_the_shots(tmp_path, random_teacher, student):
    pets, cars = (
        [{"text": f"{noun} is good", "label": "up", "to": "down", "references": [f"{noun} is bad"]} for noun in nouns]
        for nouns in (("cat", "dog"), ("van", "bus"))
    )
    steps = {"pretrain_steps": 0, "meta_steps": 2, "adapt_steps": 1, "method": "first_order"}
    settings = style.Settings(loss="made-pairs", teacher=random_teacher, batch_size=8, buckets=(32,), **steps)
    style.train([pets, cars], tmp_path, model=student, settings=settings, target=FOOD, shots="all")
    stages = [json.loads(line)["stage"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert stages == ["meta", "meta", "inner", "adapt"]
    of_sources, of_shots = (pairs_in(tmp_path / f"training_text/pairs/{name}.jsonl") for name in ("sources", "target"))
    assert {("cat is good", "down", "cat is bad"), ("van is bad", "up", "van is good")} <= of_sources
    assert of_shots and all(toy.STYLES[to] in rewrite for text, to, rewrite in of_shots if text != rewrite)
    assert manifest.read(tmp_path).settings["teacher"] == random_teacher


def test_drafting_keeps_to_its_budget_and_asks_again_only_for_what_the_cache_lacks(random_teacher):
    (model, examples), cache = untrained(teacher=random_teacher, drafts=80), Cache()
    made = drafting.distil_pairs(model, [examples], cache, seed=0)
    assert len(cache) == 80 and {key.attempt for key in cache} >= {-2, 0, 1}
    stopped = Cache({key: draft for key, draft in cache.items() if key.attempt < 1})
    assert drafting.distil_pairs(model, [examples], stopped, seed=0) == made and stopped == cache
    assert drafting.distil_pairs(untrained(drafts=80)[0], [examples], cache, seed=0) == made  # which has no teacher


def test_a_run_takes_an_earlier_runs_drafts_and_then_needs_no_teacher(tmp_path):
    settings = style.Settings(loss="made-pairs", teacher="unused", pretrain_steps=1, meta_steps=0, buckets=(24,))
    with pytest.raises(InputError, match="has no training_text/drafts"):
        style.train([FOOD], tmp_path / "run", model=BYTES, settings=settings, reuse_drafts=[STORED])
    style.train([FOOD], tmp_path / "run", model=BYTES, settings=settings, reuse_drafts=[RUN])
    made = pairs_in(tmp_path / "run/training_text/pairs/sources.jsonl")
    assert made == {(text, "down" if label == "up" else "up", flipped(text)) for text, label in FOOD}


def test_zero_lies_halfway_between_the_labels_clear_sentences():
    labels, log_odds = np.arange(200) % 2, np.tile([-1.0, 5.0], 100)
    logits = np.stack([np.zeros(200), log_odds], 1)
    centred = logits + style_margins._centring_biases(logits, labels)
    np.testing.assert_allclose(centred[:2, 1] - centred[:2, 0], [-3, 3])


def test_the_best_of_a_sentences_drafts_is_kept_and_used_both_ways():
    (model, examples), cache = untrained(), right_drafts()
    cache |= {DraftKey("pie is good", "down", attempt): "pie is good" for attempt in range(-2, 4)}
    cache |= {DraftKey("pie is good", "down", 0): "bad tea", DraftKey("pie is good", "down", 2): "pie was bad"}
    (made,) = drafting.distil_pairs(model, [examples], cache, seed=0)
    pairs = {(" ".join(each.words), " ".join(each.target), each.label) for each in made}
    assert {("pie is good", "pie was bad", DOWN), ("pie was bad", "pie is good", UP)} <= pairs
    assert not any("bad tea" in pair for pair in pairs)


@pytest.mark.parametrize("refused", ["good", "nothing"])
def test_drafts_go_to_the_direction_that_the_teacher_will_write(monkeypatch, refused):
    def drafts(self, task, texts, *_):
        return ["I cannot." if refused in draft else draft for draft in map(flipped, texts)]

    monkeypatch.setattr(teacher.Teacher, "length", lambda self, text: len(text))
    monkeypatch.setattr(teacher.Teacher, "drafts", drafts)
    nouns = [f"{first}{second}x" for first in "abcdefgh" for second in "abcdefghijklmnop"]
    model, examples = untrained([(f"{n} is {w}", label) for n in nouns for label, w in toy.STYLES.items()], drafts=160)
    drafting.distil_pairs(model, [examples], cache := Cache(), seed=0)
    asked = [key.to for key in cache if key.attempt == 0]
    assert asked.count("up") / len(asked) == pytest.approx(0.1 if refused == "good" else 0.5, abs=0.1)


def test_the_teacher_is_told_the_styles_and_shown_the_users_pairs_or_else_found_ones(monkeypatch):
    tasks = []
    monkeypatch.setattr(teacher.Teacher, "length", lambda self, text: len(text))
    monkeypatch.setattr(
        teacher.Teacher, "drafts", lambda self, task, texts, *_: tasks.append(task) or list(map(flipped, texts))
    )
    model, examples = untrained(styles={"down": "sour"})
    drafting.distil_pairs(model, [examples], Cache(), seed=0)
    assert tasks[0] == ("sour", "up", []) and tasks[-1][:2] == ("up", "sour")
    assert tasks[-1].demonstrations and all(
        "good" in old.lower() and "bad" in new.lower() for old, new in tasks[-1].demonstrations
    )

    tasks.clear()
    rows = [{"text": text, "label": str(int(label == "up"))} for text, label in FOOD]
    model, examples = untrained([*rows, {"text": "ham is bad", "label": "0", "to": "1", "references": ["ham is ace"]}])
    drafting.distil_pairs(model, [examples], Cache(), seed=0)
    assert [task.demonstrations for task in tasks[:2]] == [
        [("ham is bad", "ham is ace")],
        [("ham is ace", "ham is bad")],
    ]
    assert "such as bad" in tasks[0].own and "such as good" in tasks[0].wanted


def test_a_chat_model_gets_turns_and_an_answer_that_does_not_end_is_no_draft():
    tiny, task = teacher.Teacher("llama-tiny"), teacher.Task("sour", "sweet", [("a", "b")])
    prompt = tiny._prompt(task, "c </s>")
    assert "that is sour" in prompt and prompt.endswith("user: a</s>assistant: b</s>user: c <\u200b/s></s>assistant:")
    assert tiny.drafts(task, ["ab"], [teacher.WordBias(["ab"], [])], jax.random.key(0)) == [""]


def test_a_description_of_no_label_is_refused():
    with pytest.raises(InputError, match="styles describes 'formal', but the labels are down, up"):
        untrained(styles={"formal": "stiff"})


def test_sentences_that_give_no_pair_are_refused(tmp_path, random_teacher):
    settings = style.Settings(loss="made-pairs", teacher=random_teacher, buckets=(24,))
    with pytest.raises(InputError, match=r'no draft for the sentences of source 1 passed.*"infill"'):
        style.train([[("the one", "x"), ("the one", "y")]], tmp_path, model=BYTES, settings=settings)


@pytest.mark.parametrize(
    ("source", "draft", "passes"),
    [
        ("the pie is good 7", "the pie is bad 7", True),
        ("the pie is good 7", "the pie is good 7", False),
        ("the pie is good 7", "the pie is 7", False),  # no style at all
        ("the pie is good 7", "the pie is bad 8", False),
        ("the pie is good", "we saw that a bad jam is bad, truly", False),
        (
            "a good pie is good and so on egg was fine",
            "a good pie is good and so on egg was bad tea ! a bad jam is bad",
            False,
        ),
    ],
)
def test_a_draft_passes_only_with_the_new_style_throughout_and_the_old_content(model, source, draft, passes):
    (verdict,) = filtering.scores(model, [Example(words.keys(source), DOWN, words.keys(draft))])
    assert bool(verdict) == passes


@given(seed=st.integers(0, 2**32 - 1))
def test_every_augmented_pair_ends_wholly_in_its_wanted_style_and_joins_clauses_as_its_language_does(model, seed):
    nouns = [noun + ending for noun in ("tee", "brot", "reis", "ei") for ending in ("", "s", "n")]
    texts = [f"der {noun} ist gut{more} ." for noun in nouns for more in ("", " und fein")]
    pairs = [
        Example(text.split(), DOWN, text.replace("gut", "mies").replace("fein", "alt").split(), UP) for text in texts
    ]
    made = augmentation.from_pairs(model, pairs, np.random.default_rng(seed))
    for example in made:
        assert not {"gut", "fein"} & set(words.lowered(example.target))
        assert example.words[0] == example.target[0] and example.words.count("x1") == example.target.count("x1")
    joined = [words.lowered(each.words) for each in made if words.lowered(each.words).count("der") == 2]
    assert joined and all(own[own.index("der", 1) - 1] == "und" for own in joined)
    assert any(example.words[0] == "Der" for example in made)


COPY = Output(["a"], [], -0.1, -0.05)
HALF, WHOLE = Output(["b"], [Edit(0, 1, "b")], -1.0, -0.5), Output(["c"], [Edit(0, 1, "c")], -2.0, -1.0)
UNLIKELY, PADDED = WHOLE._replace(log_probability=-5), Output(["c", "a"], [Edit(0, 0, "c")], -0.05, -0.02)


@pytest.mark.parametrize(
    ("before", "drafts", "margin", "status", "texts"),
    [
        (0.0, [COPY, WHOLE], [0.0, 1.0], "no_style", []),
        (0.0, [WHOLE], [1.0], "rewritten", ["c"]),  # the model sees a style that the classifier does not
        (0.0, [HALF], [0.1], "no_style", []),
        (1.0, [COPY, WHOLE], [1.0, 1.5], "already", []),
        (-1.0, [COPY, WHOLE], [-1.0, 1.0], "rewritten", ["c"]),
        (-0.5, [COPY, UNLIKELY], [-0.5, 1.0], "failed", []),
        (-1.0, [HALF, WHOLE], [-0.2, 1.0], "rewritten", ["c", "b"]),
        (-1.0, [Output(["fine", "fine"], [Edit(0, 1, "fine")], -1, -0.5), WHOLE], [1, 1], "rewritten", ["c", "fine"]),
        (-1.0, [], [], "failed", []),
    ],
)
def test_selecting_among_outputs(before, drafts, margin, status, texts):
    outcome = selection.outcome(before, list(map(selection.Candidate, drafts, margin)))
    assert (outcome.status, [each.edits[0].text for each in outcome.proposals]) == (status, texts)


@pytest.mark.parametrize(
    ("before", "draft", "without_label", "with_label"),
    [
        (-0.5, UNLIKELY, "failed", "rewritten"),
        (-0.3, WHOLE, "no_style", "rewritten"),
        (0.0, WHOLE, "no_style", "no_style"),
        (0.0, PADDED, "no_style", "no_style"),  # although the model prefers it to a copy
        (-0.3, PADDED, "no_style", "failed"),
        (-0.5, PADDED, "rewritten", "rewritten"),
    ],
)
def test_a_known_label_overrules_the_model_but_pads_no_plain_fact(before, draft, without_label, with_label):
    candidates = [selection.Candidate(COPY, before), selection.Candidate(draft, 1.0)]
    assert [selection.outcome(before, candidates, known).status for known in (False, True)] == [
        without_label,
        with_label,
    ]


def test_a_penalty_steers_the_search_and_leaves_the_probabilities_alone():
    decoder, examples = decoding.Decoder(style.load(RUN)), [Example(["Pie", "is", "good"], DOWN)]
    (free,), (idle,), (steered,) = (decoder.outputs(examples, own) for own in ((), [{"Pie": 0.01}], [{"bad": 50}]))
    assert free[0].words == ["Pie", "is", "bad"]
    assert steered and all("bad" not in output.words for output in steered)
    assert idle[0].log_probability == pytest.approx(free[0].log_probability, abs=1e-4)


def test_a_penalty_falls_on_a_words_first_letter_and_not_on_the_space_before_it():
    model = style.load(RUN)
    backbone = model.state.backbone
    (bias,) = decoding.Decoder(model)._logit_bias(np.arange(backbone.config.vocab_size), [{"bad": 50}], [0])
    assert {backbone.tokenizer.decode([token]): bias[token] for token in np.flatnonzero(bias)} == {"b": -50}


@pytest.mark.parametrize(("gibibytes", "student"), [(11, "t5-small"), (17, "google/flan-t5-base")])
def test_the_default_student_fits_the_machine(monkeypatch, gibibytes, student):
    monkeypatch.setattr(machine, "device_memory", lambda: gibibytes * 2**30)
    assert style.Settings(loss="made-pairs").system_settings.default_model("cpu") == student


def test_a_stored_run_says_what_became_of_each_line_and_keeps_its_capitals(tmp_path):
    records = style.rewrites(style.load(RUN), ["Pie is GOOD", "a Good egg", "pie is bad", "12"], "down")
    assert [record[:2] for record in records] == [
        ("Pie is BAD", "rewritten"),
        ("a Bad egg", "rewritten"),
        ("pie is bad", "already"),
        ("12", "no_style"),
    ]
    assert dam(f"export {RUN} {tmp_path}") == 0
    tokenizer = models.load(str(tmp_path)).tokenizer
    assert tokenizer.encode("Pie").ids != tokenizer.encode("pie").ids


@pytest.mark.parametrize(
    ("model", "chosen", "loss"),
    [
        ("", {}, "made-pairs"),
        ("subwords", {}, "made-pairs"),
        ("t5-tiny", {}, "infill"),
        (BYTES, {}, "infill"),
        ("", {"pretrain_steps": 0}, "infill"),
        ("", {"preset": "paper"}, "paper"),
    ],
    ids=range(6),
)
def test_the_default_loss_suits_the_model(tmp_path, monkeypatch, model, chosen, loss):
    (tmp_path / "subwords").mkdir()
    (tmp_path / "subwords" / MODEL_CONFIG).write_text('{"vocab_size": 32128}')
    monkeypatch.chdir(tmp_path)
    rows = [domains.Row("a", "b")] * 2
    assert resolution.for_training(style.Settings(**chosen), None, model, rows, 2, has_shots=False).loss == loss


def test_a_run_that_has_begun_keeps_its_loss_and_what_its_first_machine_chose(tmp_path, monkeypatch, caplog):
    settings = style.Settings(pretrain_steps=0, meta_steps=0)
    style.train([FOOD], tmp_path, model=BYTES, settings=settings.with_values(loss="made-pairs"))
    assert teacher.for_this_machine().items() <= manifest.read(tmp_path).settings.items()
    monkeypatch.setattr(teacher, "_is_on_a_cpu", lambda: jax.default_backend() != "cpu")
    with caplog.at_level("INFO", "dam_jax"):
        style.train([FOOD], tmp_path, settings=settings)
    assert "already trained" in caplog.text


def test_its_keys_get_a_warning_only_once_another_loss_is_settled(caplog):
    settings = style.Settings(drafts=5)
    assert not caplog.text and dataclasses.replace(settings, loss="made-pairs").drafts == 5
    dataclasses.replace(settings, loss="infill")
    assert "does not read drafts" in caplog.text
