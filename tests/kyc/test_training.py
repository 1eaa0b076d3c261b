"""Each task, from files to scores."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from dam_jax import kyc
from dam_jax.data.corpora import need_split
from dam_jax.errors import InputError
from dam_jax.kyc import backbones, clients, shrinkage, virtual
from dam_jax.models.weights import hashing
from tests.kyc import toy


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    done = {}

    def get(task):
        if task not in done:
            folder = tmp_path_factory.mktemp(task)
            toy.write(folder, task)
            done[task] = folder, toy.train(folder, task, hold_out=["f"])
        return done[task]

    return get


def changed(task, **changes):
    return dataclasses.replace(toy.SETTINGS[task], **changes)


def test_a_sketch_tells_the_classifier_a_new_clients_class_priors(trained):
    folder, model = trained("classify")
    result = kyc.evaluate(model, folder / "clients")
    new = result["clients"][toy.NEW]
    assert [name for name, own in result["clients"].items() if not own["seen"]] == ["f", toy.NEW]
    assert result["metric"] == "accuracy" and new["rows"] + new["trained_on"] == 400
    assert new["with_sketch"] > max(90, new["without_sketch"] + 5)


def test_a_sketch_tells_the_language_model_a_new_clients_words(trained):
    folder, model = trained("lm")
    new = kyc.evaluate(model, folder / "clients")["clients"][toy.NEW]
    assert 6 < new["with_sketch"] < 0.7 * new["without_sketch"]  # it draws evenly from 6 words


def test_a_language_models_probabilities_add_up(trained):
    model = trained("lm")[1]
    client, words = (
        kyc.register(model, kyc.sketch(toy.TOPICS[:3] * 50, min_count=1)),
        ["unheard", *model.vocabulary.words[1:]],
    )
    first, *longer = kyc.predict(model, ["bax", *(f"bax {word}" for word in words)], client)
    chances = np.exp([each["log_probability"] - first["log_probability"] for each in longer])
    assert chances.sum() == pytest.approx(1, abs=1e-3)


def test_a_share_of_the_clients_unigrams_is_mixed_in_and_not_learned(trained):
    folder, parent = trained("lm")
    sketch, options = kyc.sketch(["bax"] * 3000, min_count=1), {"model": str(folder / "run"), "hold_out": ["f"]}

    def chance_of_bax(out, **changes):
        model = toy.train(folder, "lm", out, changed("lm", **{"head_steps": 0, "folds": 0} | changes), **options)
        return model, np.exp(next(kyc.predict(model, ["bax"], sketch))["log_probability"])

    usual = parent.vocabulary.frequencies[parent.vocabulary.words.index("bax")]
    smoothed = (3000 + 2000 * usual) / 5000
    expected = 0.75 * chance_of_bax("unmixed")[1] + 0.25 * smoothed
    assert chance_of_bax("mixed", unigram_share=0.25)[1] == pytest.approx(expected, rel=2e-3)
    learned = chance_of_bax("mixed", unigram_share=0.25, head_steps=3)[0]
    assert learned.weights["counts"]["unigram_share"] == pytest.approx(0.25)
    with pytest.raises(InputError, match="unigram_share is only for an LSTM with the counts head"):
        chance_of_bax("refused", unigram_share=0.25, head="concat")


def test_the_fixed_correction_is_its_formula(trained):
    model, sketch = trained("lm")[1], kyc.sketch(["bax"] * 30_000, min_count=1)
    words, usual = ["unheard", *model.vocabulary.words[1:]], model.vocabulary.frequencies
    fixed = model.task_definition.adaptation.candidates({})["fixed"]
    model = shrinkage.with_factor(shrinkage.with_correction(model, fixed), 1)
    plain, found = (np.exp([p["log_probability"] for p in kyc.predict(model, words, own)]) for own in (None, sketch))
    counts = 30_000 * (np.array(words) == "bax")
    light, heavy = ((counts + prior * usual) / (30_000 + prior) for prior in (2e3, 2e4))
    ratios = heavy / usual
    lifted = plain * (ratios ** (1 / (1 + (plain / usual) ** 0.25)) * np.maximum(ratios / np.e**1.2, 1)) ** 0.8
    np.testing.assert_allclose(found, 0.967 * lifted / lifted.sum() + 0.033 * light, rtol=0.02)


def test_no_sketch_costs_a_text_more_than_log_two(trained):
    model, sketch = shrinkage.with_factor(trained("lm")[1], 1), kyc.sketch(["bax"] * 30_000, min_count=1)
    texts = ["bax " * 100, " ".join(toy.TOPICS * 4), "bex", ""]
    unmixed = {name: own for name, own in model.weights["counts"].items() if name != "mixes_with_plain"}
    plain, corrected, found = (
        np.array([each["log_probability"] for each in kyc.predict(own, texts, client)])
        for own, client in ((model, None), (shrinkage.with_correction(model, unmixed), sketch), (model, sketch))
    )
    assert corrected[0] > plain[0] + 5 and corrected[1] < plain[1] - 5
    np.testing.assert_allclose(found, np.logaddexp(plain, corrected) - np.log(2), atol=1e-3)


def test_the_tagger_gives_offsets_through_a_text_of_many_windows(trained):
    folder, model = trained("ner")
    assert kyc.evaluate(model, folder / "clients")["clients"]["a"]["with_sketch"] > 70
    text = "🍲 " + "bax Oslo dex " * 200
    long, empty = kyc.predict(model, [text, ""], kyc.sketch(["bax dex Oslo bix dix"]))
    found = [each for each in long["entities"] if text[each["start"] : each["end"]] == "Oslo"]
    assert found[0]["start"] < 100 and found[-1]["end"] > len(text) - 100 and empty == {"entities": []}


def test_the_plain_head_is_the_one_that_trains_alone(trained):
    folder, model = trained("classify")
    alone = toy.train(folder, "classify", "alone", changed("classify", head="none"), hold_out=["f"])
    np.testing.assert_allclose(*(each.weights["none"]["out"]["kernel"] for each in (alone, model)), atol=1e-4)


def test_features_are_computed_once_and_a_run_resumes(trained, monkeypatch):
    folder, model = trained("ner")
    copy = shutil.copytree(folder / "run", folder / "interrupted")
    shutil.rmtree(copy / "checkpoints/head")
    (copy / "run.json").write_text(json.dumps(json.loads((copy / "run.json").read_text()) | {"finished": False}))
    monkeypatch.setenv("DAM_FEATURE_CACHE_GB", "1")
    toy.train(folder, "ner", shutil.copytree(copy, folder / "cached").name, hold_out=["f"])
    monkeypatch.delattr(backbones, "features")
    assert toy.train(folder, "ner", "interrupted", hold_out=["f"]).fingerprint() == model.fingerprint()
    with pytest.raises(InputError, match="holds another run"):
        toy.train(folder, "ner")


@pytest.mark.parametrize(
    ("head", "sketch"), [("concat", "saliency"), ("deep", "tfidf"), ("decompose", "summary"), ("concat", "binary")]
)
@pytest.mark.slow
def test_the_papers_heads_learn_on_another_runs_backbone(trained, head, sketch):
    folder, parent = trained("lm")
    settings = changed("lm", head=head, sketch=sketch, virtual_clients=0, head_steps=60, head_rate=2e-2)
    model = toy.train(folder, "lm", sketch, settings, model=str(folder / "run"), hold_out=["f"])
    assert hashing.fingerprint(model.backbone.params) == hashing.fingerprint(parent.backbone.params)
    texts = [[row.text for row in clients.read(need_split(folder / "clients" / name, "test"), "lm")] for name in "ab"]
    own, other = (
        sum(each["log_probability"] for each in kyc.predict(model, texts[0][:40], virtual.sketch_for(model, sketched)))
        for sketched in texts
    )
    assert own > other


@pytest.mark.slow
def test_fine_tuning_moves_the_encoder(trained):
    folder, frozen = trained("classify")
    settings = changed("classify", head="moe", fine_tune=True, trunk_steps=60, trunk_rate=3e-3, head_steps=5)
    model = toy.train(folder, "classify", "tuned", settings)
    assert not np.allclose(model.backbone.params["embedding"], frozen.backbone.params["embedding"], atol=1e-3)
    assert [each["label"] for each in kyc.predict(model, ["bax is joy", "bax is woe"], kyc.sketch(["joy"]))] == [
        "up",
        "down",
    ]


@pytest.mark.slow
def test_beside_a_tuned_encoder_the_head_keeps_its_own_learning_rate(trained):
    folder, frozen = trained("classify")
    rates = {"trunk_rate": 1e-4, "head_rate": 1e-2, "warmup_steps": 0}
    settings = changed("classify", head="none", fine_tune=True, trunk_steps=1, head_steps=0, **rates)
    model = toy.train(folder, "classify", "one_step", settings)
    # Adam's first step is as long as its rate.
    assert np.abs(model.weights["none"]["out"]["bias"]) == pytest.approx(1e-2, rel=0.01)
    # The head starts from zeros, so the encoder gets its first gradient in the second step.
    model = toy.train(folder, "classify", "one_step", dataclasses.replace(settings, trunk_steps=2))
    assert 2e-5 < np.abs(model.backbone.params["embedding"] - frozen.backbone.params["embedding"]).max() < 1e-4


@pytest.mark.slow
def test_a_slowdown_changes_the_backbone_only_after_its_step(tmp_path):
    toy.write(tmp_path, "lm")

    def embedding(out, steps, slowdown):
        settings = changed("lm", head="none", head_steps=0, trunk_steps=steps, trunk_slowdown=slowdown)
        return toy.train(tmp_path, "lm", out, settings).backbone.params["embedding"]

    np.testing.assert_allclose(embedding("slowed", 2, 2), embedding("steady", 2, None), atol=1e-6)
    assert np.abs(embedding("slowed", 3, 2) - embedding("steady", 3, None)).max() > 1e-3


@pytest.mark.parametrize("task", ["classify", "ner", "lm"])
@pytest.mark.slow
def test_the_smallest_clients_train(tmp_path, task):
    rows = {"conll": "Ann\tB-PER\n\n!\tO\n", "jsonl": '{"text": "ok", "label": 0}\n{"text": "🍲", "label": 1}\n'}
    suffix = "conll" if task == "ner" else "jsonl"
    for name in "ab":
        (tmp_path / "clients" / name).mkdir(parents=True)
        (tmp_path / "clients" / name / f"train.{suffix}").write_text(rows[suffix], "utf-8")
    settings = changed(task, trunk_steps=1, head_steps=1)
    model = toy.train(tmp_path, task, settings=settings, model="lstm-tiny" if task == "lm" else "bert-tiny")
    huge = kyc.Sketch(texts=0, words=2**53, counts={"ok": 2**52, "Ann": 2**52})
    assert "NaN" not in json.dumps(list(kyc.predict(model, ["ok Ann"], huge)))


def test_a_virtual_client_is_not_scored_on_what_it_sketched(trained):
    model = trained("classify")[1]
    rows = [clients.Document(f"row{i}", ("up", "down")[i % 2]) for i in range(300)]
    drawn = virtual.training_set(model, [virtual.RowPool(0, rows, [])], 0).clients
    for each in drawn:
        assert not set(each.counts.cased) & {rows[i].text for i in each.rows}
    sketched, scored = [each.class_priors[1] for each in drawn], [np.mean(each.rows % 2 == 0) for each in drawn]
    assert np.ptp(sketched) > 0.5 and np.corrcoef(sketched, scored)[0, 1] > 0.8


def test_a_correction_needs_enough_clients_and_their_agreement():
    def factor(*gains):
        return shrinkage.choose({"only": shrinkage.Gains(gains, [])})[1:]

    rising = np.array([0, 1, 2, 3, 4.0])
    assert factor(rising, rising / 2, rising) == (1, 0)
    assert factor(rising, rising) == factor(rising, -rising / 2, rising / 9) == factor() == (0, 0)


def test_a_bolder_correction_is_chosen_for_new_clients_only_as_far_as_it_helps_known_ones():
    def choice(bold, slope_ratio):
        curves = {"bold": bold, "timid": [0, 1.0, 1.8, 2.3, 2.4]}
        return shrinkage.choose(
            {name: shrinkage.Gains([np.array(own)] * 3, []) for name, own in curves.items()}, slope_ratio
        )[:2]

    assert choice([0, 1.4, 2.1, 2.2, 1.6], slope_ratio=1) == ("timid", 1)
    assert choice([0, 1.4, 2.1, 2.2, 1.6], slope_ratio=3) == ("bold", 1)
    assert choice([0, 2.0, 2.5, 1.5, -1], slope_ratio=3) == ("bold", 0.75)


def test_at_a_factor_of_zero_a_tagger_ignores_even_a_sketch_that_has_lost_its_case(trained):
    model, sketch, texts = trained("ner")[1], kyc.sketch(["bax ann dex oslo"] * 99, min_count=1), ["bax ann dex"]
    plain = list(kyc.predict(model, texts))
    assert list(kyc.predict(shrinkage.with_factor(model, 0, recased_factor=0), texts, sketch)) == plain
    assert list(kyc.predict(shrinkage.with_factor(model, 0, recased_factor=1), texts, sketch)) != plain
