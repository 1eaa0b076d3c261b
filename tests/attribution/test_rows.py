"""From a file's rows to packed batches."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax import models
from dam_jax.attribution import batching, examples, tables
from dam_jax.attribution.settings import Settings
from dam_jax.data import Corpus, whole_rows
from dam_jax.errors import InputError
from dam_jax.models import language
from dam_jax.models.language import packing
from tests.meta.helpers import worst_error

SETTINGS, NO_NAMES = Settings("llama-tiny"), tables.ColumnNames()
TURNS = [("system", "Be brief."), ("user", "Soup?"), ("assistant", "Yes."), ("user", "Yes."), ("assistant", "Hot é")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]


@pytest.fixture(scope="module")
def model():
    return models.load("llama-tiny")


def read(path, records, names=NO_NAMES):
    whole_rows.write(records, path)
    return tables.read(Corpus(str(path)), "train", names)


def scored_text(model, rows, settings=SETTINGS):
    found = examples.of_rows(model, rows, settings)
    return [model.tokenizer.decode(own.tokens[own.scored].tolist(), skip_special_tokens=False) for own in found]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"id": 7, "text": "hot soup"}, "hot soup"),
        ({"prompt": "Say:", "completion": " soup"}, " soup</s>"),
        ({"Question": "Two?", "Answer": 2}, " 2</s>"),
        ({"instruction": "Say", "input": "it", "output": "soup", "text": "Say it soup"}, " soup</s>"),
        ({"messages": CHAT}, "Yes.</s>Hot é</s>"),
        ({"conversations": [{"from": "human", "value": "Soup?"}, {"from": "gpt", "value": "No."}]}, "No.</s>"),
        ({"prompt": CHAT[:4], "completion": CHAT[4:]}, "Hot é</s>"),
    ],
)
def test_each_kind_of_row_scores_what_the_model_is_to_say(model, tmp_path, suffix, record, expected):
    assert scored_text(model, read(tmp_path / f"rows{suffix}", [record] * 2)) == [expected] * 2


def test_columns_can_be_named_and_an_empty_row_keeps_its_place(model, tmp_path):
    records = [{"q": "Say:", "a": "tea"}, {"q": "Say:", "a": ""}, {"q": "", "a": "soup"}]
    rows = read(tmp_path / "rows.csv", records, tables.ColumnNames(["a"], ["q"]))
    assert scored_text(model, rows) == [" tea</s>", "", "soup"]


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [
        ("a.csv", "id,text\n1,a\n  \n\n2,b\n,\n", 2),
        ("a.csv", "id,text\n,\n2,b\n", 2),
        ("a.jsonl", '{"text": "a"}\n{"text": ""}\n\n', 2),
    ],
)
def test_blank_lines_are_no_rows_and_empty_texts_are(tmp_path, name, content, count):
    (tmp_path / name).write_text(content)
    assert len(tables.read(Corpus(str(tmp_path / name)), "train", NO_NAMES)) == count


def test_plain_text_has_a_row_on_each_line(model, tmp_path):
    (tmp_path / "rows.txt").write_text("hot, thin soup\n\ncold tea\n")
    found = scored_text(model, tables.read(Corpus(str(tmp_path / "rows.txt")), "train", NO_NAMES))
    assert found == ["hot, thin soup", "", "cold tea"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"words": "soup"}, "needs a column"),
        ({"completion": "soup"}, "line 1: has no prompt"),
        ({"prompt": "Say:", "text": "soup"}, "half of a pair"),
        ({"messages": "soup"}, "must be a list"),
        ({"messages": [{"content": "soup"}]}, "each message must be"),
        ({"text": {"a": 1}}, "is an object"),
        ({"text": "half \ud83d"}, "half of a character"),
        ({"text": "soup " * 300}, "line 1: has more than 1,024 tokens"),
    ],
)
def test_a_bad_row_is_named(model, tmp_path, record, message):
    (tmp_path / "rows.jsonl").write_text(json.dumps(record))
    with pytest.raises(InputError, match=message):
        scored_text(model, tables.read(Corpus(str(tmp_path / "rows.jsonl")), "train", NO_NAMES))


def test_a_long_row_is_cut_on_request(model):
    row = tables.Row("here", {}, "", "abcdefgh")
    assert scored_text(model, [row], Settings("llama-tiny", max_length=4, truncate=True)) == ["abc"]


def test_the_pieces_spell_the_text_and_keep_the_whole_score(model):
    (example,) = examples.of_rows(model, [tables.Row("here", {}, "Q:", "é 菜")], SETTINGS)
    token_texts = examples.token_texts(example, np.ones(len(example.scored)))
    assert "".join(text for text, _ in token_texts) == "Q: é 菜" and token_texts[0][1] is None
    assert sum(score or 0 for _, score in token_texts) == len(example.scored)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("name", "repeats"), [("llama-tiny", 1), ("gpt2-tiny", 1), ("llama-tiny", 45)])
def test_packed_rows_have_the_loss_and_the_gradient_of_padded_ones(name, repeats):
    model = models.load(name, dtype=np.float64)
    prompts, texts = ["Say: ", "A ", "Now, "] * repeats, ["soup", "long tea", "x"] * repeats
    settings = Settings(name, batch_size=len(texts), microbatches=2)
    own = examples.of_rows(model, [tables.Row("", {}, *pair) for pair in zip(prompts, texts)], settings)
    (packed,), padded = (
        batching.Batches(own, settings, 0),
        language.encode(model, texts, 14, prompts=prompts, add_end=True),
    )
    losses = packing.losses(model, 14, recompute=repeats > 1)
    found = jax.jit(jax.value_and_grad(lambda params: losses(params, packed).mean()))(model.params)
    expected = jax.jit(jax.value_and_grad(language.loss(model)))(model.params, padded)
    assert (
        worst_error(*(np.concatenate(list(map(np.ravel, jax.tree.leaves(each)))) for each in (found, expected))) < 1e-9
    )


def of_lengths(lengths):
    return [examples.Example("", np.arange(length), np.arange(1, length), np.arange(length)) for length in lengths]


@given(st.lists(st.sampled_from([0, 2, 3, 9, 40]), min_size=1).filter(any), *[st.integers(1, 3)] * 3, st.booleans())
def test_every_scored_token_has_one_slot_in_each_epoch(lengths, epochs, size, microbatches, shuffle):
    settings = Settings("", epochs=epochs, batch_size=size, microbatches=microbatches, shuffle=shuffle)
    batches = batching.Batches(of_lengths(lengths), settings, 50)
    rows = [batches.slot_rows(number) for number in range(len(batches))]
    counts = np.bincount(np.concatenate([own[own >= 0] for own in rows]), minlength=len(lengths))
    assert counts.tolist() == [epochs * max(length - 1, 0) for length in lengths]
    assert len(batches) == epochs * -(-np.count_nonzero(lengths) // size)
    assert all(
        ((batch.targets > 0) == (own >= 0)).all() and np.isclose(batch.loss_scales.mean(), 1)
        for batch, own in zip(batches, rows)
    )


def test_ragged_rows_are_hardly_padded_and_one_long_row_gets_a_shape_of_its_own():
    lengths = [*np.random.default_rng(0).integers(4, 60, 800), 1000]
    batches = batching.Batches(of_lengths(lengths), SETTINGS, 4000)
    assert len({batch.tokens.shape for batch in batches}) == 2
    assert sum(batch.tokens.size for batch in batches) < 1.07 * sum(lengths)
