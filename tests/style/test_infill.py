"""How the infill system chooses blanks, fills them and ranks the results, on a run that learned good against bad."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax import models, style
from dam_jax.data.text.words import Edit
from dam_jax.style import seq2seq
from dam_jax.style.baselines.infill import blanks, lexicon, ranking, refill
from dam_jax.style.baselines.infill.ranking import Candidate
from dam_jax.style.classifiers import markers, reranker
from dam_jax.style.classifiers.embeddings import Encoder
from dam_jax.style.records import Example
from tests.style.test_stored_run import STORED

DOWN, UP = 0, 1
SENTENCES = {
    DOWN: ["pie is bad", "a bad egg", "tea is awful", "jam is not good", "awful pie", "bad tea"],
    UP: ["pie is good", "a good egg", "tea is fine", "jam is good", "fine pie", "good tea"],
}
WORDS = [sentence.split() for label in SENTENCES for sentence in SENTENCES[label]] * 5
LABELS = [label for label in SENTENCES for _ in SENTENCES[label]] * 5


@pytest.fixture(scope="module")
def model():
    stored = style.load(STORED)
    return stored.with_state(dataclasses.replace(stored.state, markers=markers.fit(WORDS, LABELS, markers.empty(2))))


@pytest.fixture(scope="module")
def words(model):
    return lexicon.Lexicon(model, model.state.markers)


def wanting(label, text):
    return Example(text.split(), label)


def test_the_lexicon_is_on_one_scale_however_strong_the_markers_are(model, words):
    louder = model.state.markers._replace(weights=50 * model.state.markers.weights)
    rescaled = lexicon.Lexicon(model, louder)
    vocabulary = sorted({word for sentence in WORDS for word in sentence})
    np.testing.assert_allclose(rescaled.markers.of(vocabulary), words.markers.of(vocabulary), atol=1e-4)
    assert np.ptp(words.markers.of(vocabulary), axis=1).max() == pytest.approx(lexicon.STRONGEST)


def test_a_word_speaks_against_one_style_and_for_the_other(words):
    against_up, against_down = (words.unwanted_strengths(wanting(label, "pie is bad !")) for label in (UP, DOWN))
    assert against_up.argmax() == 2 and against_up[2] == -against_down[2] > 1
    assert against_up[3] == against_down[3] == -np.inf  # no edit may touch punctuation


def test_a_fill_may_have_letters_but_no_capital_digit_or_mark(model, words):
    backbone = model.state.backbone
    penalties = dict(zip(words.shortlist.tokens.tolist(), words.penalties))
    allowed = {text: penalties[backbone.tokenizer.token_to_id(text)] == 0 for text in "a'-A7!,"}
    assert allowed == {text: text in "a'-" for text in allowed}
    assert all(penalties[token] == 0 for token in blanks.sentinels(backbone))


def test_the_lexicon_knows_what_stood_between_two_words(words):
    assert words.words_between("is", "good") == ["not"] and words.words_between("a", "egg") == ["bad", "good"]
    assert words.words_between("egg", "a") == []


@given(st.lists(st.integers(0, 4), min_size=1, unique=True))
def test_fills_put_back_what_the_blanks_took(model, positions):
    sentence = ["a", "b", "c", "d", "e"]
    spans = blanks.spans_over(model, sentence, positions, room=99)
    assert sorted(positions) == [position for first, end in spans for position in range(first, end)]
    _, *written, _ = blanks.fills(model, sentence, spans)
    assert blanks.read_fills(model, written, len(spans)) == [" ".join(sentence[first:end]) for first, end in spans]
    assert blanks.read_fills(model, written, len(spans) + 1) is None


def ranked(words, text, *candidates):
    return ranking.by_markers(words, wanting(UP, text), [Candidate(list(edits), -1.0) for edits in candidates])


def test_a_flip_beats_a_half_flip_and_that_beats_another_complaint(words):
    found = ranked(words, "bad pie awful tea", [Edit(0, 1, "good"), Edit(2, 3, "fine")], [Edit(0, 1, "awful")])
    texts = [" ".join(each.words) for each in found]
    assert texts[0] == "good pie fine tea" and texts[-1] == "awful pie awful tea"
    assert set(texts[1:3]) == {"good pie awful tea", "bad pie fine tea"}  # each part of a candidate is one too
    assert found[0].terms.leftover_style == 0 < found[1].terms.leftover_style


def test_losing_content_or_stuttering_costs_a_rewrite_its_place(words):
    clean, *others = ranked(
        words, "pie is bad", [Edit(0, 3, "tea is good")], [Edit(2, 3, "good good")], [Edit(2, 3, "good")]
    )
    terms = {" ".join(each.words): each.terms for each in others}
    assert clean.words == ["pie", "is", "good"] and (clean.terms.changed_words, clean.terms.content_changes) == (1, 0)
    assert (terms["tea is good"].changed_words, terms["tea is good"].content_changes) == (2, 1)
    assert terms["pie is good good"].repeated_words == 2


def test_of_one_wording_the_likelier_fill_stays_and_a_copy_or_nothing_is_no_rewrite(words):
    candidates = [
        Candidate([Edit(0, 1, text)], log_p) for text, log_p in [("good", -9), ("good", -1), ("bad", 0), ("", 0)]
    ]
    (only,) = ranking.by_markers(words, wanting(UP, "bad !"), candidates)
    assert (only.words, only.terms.fluency) == (["good", "!"], -1)


def test_the_reranker_can_overrule_the_markers(words):
    first, second = ranked(words, "pie is bad", [Edit(2, 3, "good")], [Edit(2, 3, "fine")])
    untrained = reranker.Reranker(Encoder(models.load("bert-tiny")), {})
    for liked, disliked in ((first, second), (second, first)):
        judge = reranker.fit(untrained, [liked.words, disliked.words] * 200, [UP, DOWN] * 200, 2)
        assert max(ranking.reranked(judge, [first, second], [UP, UP])).words == liked.words


@pytest.mark.parametrize(("text", "needed"), [("pie is bad", True), ("pie is good", False), ("zzz 12", False)])
def test_only_a_sentence_of_another_style_is_rewritten(words, text, needed):
    assert refill.needs_rewriting(words, wanting(UP, text)) == needed


def test_the_second_round_blanks_every_marker_a_wider_span_and_a_gap(model, words):
    roomy = model.with_settings(style.Settings(buckets=(64,)))
    example = wanting(UP, "pie bad egg awful")
    ((first, end),) = next(refill.strongest_marker(roomy, words, example))
    every, wider, *_ = refill.wider_blanks(roomy, words, example)
    assert every == [(1, 2), (3, 4)] and (first, end) in every and any(a <= first - 1 and end <= b for a, b in wider)
    assert [(2, 2)] in refill.wider_blanks(roomy, words, wanting(DOWN, "jam is good"))  # room for "not"


def test_only_a_sentence_that_is_not_yet_flipped_gets_a_second_round(model, monkeypatch):
    rounds, decode = [], seq2seq.decode

    def counting(model, requests, **options):
        rounds.append(len(requests))
        return decode(model, requests, **options)

    monkeypatch.setattr(seq2seq, "decode", counting)
    rewrite = model.system.proposer(model.with_settings(style.Settings(buckets=(64,))))
    flipped, already = rewrite([wanting(UP, "pie is bad"), wanting(UP, "good tea")])
    assert flipped.proposals[0].edits == [Edit(2, 3, "good")] and not already.proposals
    assert rounds == [1, 0]
    rewrite([wanting(UP, "bad pie bad tea")])
    assert rounds[2] == 1 and rounds[3] > 0
