"""Words in any script, and models and sketches of either word rule together."""

import dataclasses
import json
import shutil
import string
import unicodedata

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from dam_jax import kyc
from dam_jax.data import counting
from dam_jax.data.text import word_rules
from dam_jax.kyc import vocabulary
from dam_jax.kyc.tasks import ner, subwords
from dam_jax.kyc.tasks.bert import load_backbone
from tests.kyc import toy
from tests.kyc.test_stored import SKETCH, STORED

HINDI = ["यह खाना अच्छा है", "खाना ठंडा था"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("यह खाना अच्छा है।", "यह खाना अच्छा है"),
        ("菜很好，iPhone15也好", "菜 很 好 iPhone15 也 好"),
        ("コーヒーを飲む", "コ ー ヒ ー を 飲 む"),
        ("น้ำดี ๒๕", "น้ ำ ดี ๒๕"),
        ("서울에 간다", "서울에 간다"),
        ("می\u200cخواهم، كَتَبَ\u200c", "می\u200cخواهم كَتَبَ"),
        ("தமிழ் நாடு", "தமிழ் நாடு"),
        ("Zoe\u0308's ❤\ufe0f a_b \u0301", "Zoë s a_b"),
    ],
)
def test_words(text, expected):
    assert word_rules.words(text) == unicodedata.normalize("NFC", expected).split(" ")


@given(st.text(string.printable + "éßØλЖ²½—€"))
def test_the_rules_agree_where_words_have_spaces_and_no_marks(text):
    assert word_rules.words(text, 1) == word_rules.words(text, 2)


@given(st.text("a1 खाै菜のー\u0e19\u0e49\u200c\u0301.🍲"))
def test_a_word_is_cut_no_further_and_spans_cover_all_that_is_visible(text):
    words = word_rules.words(text)
    assert word_rules.words(" ".join(words)) == words
    assert "".join(text[start:end] for start, end in word_rules.spans(text, 2)) == text.replace(" ", "")


def test_a_model_of_the_first_rule_counts_a_new_sketch_as_it_did_the_old():
    old, new = kyc.sketch(HINDI * 2, min_count=1, version=1), kyc.sketch(HINDI * 2, min_count=1)
    known = vocabulary.build([HINDI * 2], 99, rule=1, min_rows=1)
    assert "खाना" in new.counts and "खाना" not in old.counts and json.loads(new.to_json())["version"] == 2
    assert known.count(new).cased == known.count(old).cased and known.count(new).sketch.words == old.words


def test_a_model_of_the_second_rule_takes_an_old_sketch_with_a_warning(caplog):
    model, new = kyc.load(STORED / "lm_7"), counting.read(STORED / "sketch_2.json")
    fitted = list(kyc.predict(model, ["bax dex"], new))
    assert not caplog.text
    assert list(kyc.predict(model, ["bax dex"], new.model_copy(update={"version": 1}))) == fitted
    assert "format 1" in caplog.text and "format 1" in kyc.coverage(model, counting.read(SKETCH))["warning"]
    assert model.vocabulary.count(kyc.sketch(["菜很好"], min_count=1, version=1)).cased == {"菜": 1, "很": 1, "好": 1}


def test_a_run_that_began_under_the_first_rule_resumes_under_it(tmp_path):
    clients = {"a": HINDI * 9, "b": HINDI * 9}
    brief = dataclasses.replace(toy.SETTINGS["lm"], trunk_steps=0, head_steps=0, folds=0, virtual_clients=1)
    kyc.train("lm", clients, tmp_path / "new", model="lstm-tiny", settings=brief)
    record = json.loads((shutil.copytree(tmp_path / "new", tmp_path / "old") / "run.json").read_text())
    del record["data"]["word_rule"]
    (tmp_path / "old/run.json").write_text(json.dumps(record | {"finished": False, "version": 2}))
    kyc.train("lm", clients, tmp_path / "old", model="lstm-tiny", settings=brief)
    assert ["खाना" in kyc.load(tmp_path / name).vocabulary.words for name in ("new", "old")] == [True, False]


@pytest.fixture(scope="module")
def unigram():
    """As XLM-RoBERTa's: a piece may hold several words, or only a space."""
    known = ["<unk>", "▁", "北京", "我", "在", "▁is", "▁big", "ger", ".", "🍲"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in known], 0))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    return load_backbone("bert-tiny", False, 32)._replace(tokenizer=tokenizer)


def test_words_that_share_a_token_are_one_unit_with_offsets_in_the_text(unigram):
    text = "我在北京\n is  bigger🍲."
    cut = ner.tokenize(unigram, vocabulary.build([[]], 9, rule=2, min_rows=1), text)
    assert [text[start:end] for start, end in cut.spans] == cut.words == ["我", "在", "北京", "is", "bigger", "🍲", "."]
    (window,) = cut.windows
    assert window.tokens == unigram.tokenizer.encode("我在北京 is bigger 🍲 .").ids
    firsts = [unigram.tokenizer.id_to_token(window.tokens[place]) for place in window.unit_positions]
    assert firsts == ["我", "在", "北京", "▁is", "▁big", "🍲", "."]


def test_text_that_spells_a_special_token_stays_text():
    backbone, text = load_backbone("bert-tiny", False, 32), "a </s> b"
    cut = subwords.align(backbone, text, list(word_rules.spans(text, 2)), 2)
    assert backbone.tokenizer.token_to_id("</s>") not in [piece for own in cut.by_word for piece in own]
